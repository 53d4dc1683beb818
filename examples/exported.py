"""Rewrites a program from torch.export, with a dynamic length, and runs it with no compiler."""

import torch
import torch.nn.functional as F

import fusewright

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 64


class FeedForward(torch.nn.Module):
    """The second half of a diffusion transformer's block."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate = self.modulation(condition).chunk(3, dim=-1)
        first, second = self.up(F.layer_norm(x, [WIDTH]) * (1 + scale) + shift).chunk(2, dim=-1)
        return x + gate * self.down(F.silu(first) * second)


def inputs(length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(2, length, WIDTH, device=DEVICE), torch.randn(2, 1, WIDTH, device=DEVICE)


@torch.no_grad()
def main() -> None:
    model = FeedForward().to(DEVICE)
    program = torch.export.export(model, inputs(16), dynamic_shapes=({1: torch.export.Dim.DYNAMIC}, None))

    module = program.run_decompositions().module()
    fusewright.FusionPass(policy="always")(module.graph)  # the default policy weighs a site against Inductor's code

    fused = [node.target for node in module.graph.nodes if getattr(node.target, "namespace", None) == "fusewright"]
    print("The graph now calls", ", ".join(map(str, fused)))
    longer = inputs(40)
    torch.testing.assert_close(module(*longer), model(*longer))
    print("The result matches eager's.")


if __name__ == "__main__":
    main()
