"""A tensor-parallel layer of routed and shared experts, from the attention's output projection on.

torchrun --standalone --nproc-per-node 2 examples/moe_tail.py

It has two all-reduces. Each becomes one kernel with the residual sum and the norm that follow it.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import fusewright

HIDDEN, LATENT, EXPERTS, ACTIVE = 128, 64, 8, 2
HEAD, INNER = 32, 32  # a rank's share of the attention's channels, and of each expert's inner ones


class RoutedExperts(nn.Module):
    """Each token goes through `ACTIVE` gated MLPs, whose weights are stacked."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, LATENT) * LATENT**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, LATENT, INNER) * INNER**-0.5)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, rows = chosen.flatten(), x.repeat_interleave(ACTIVE, dim=0)
        gate, up = torch.bmm(self.gate_up[experts], rows.unsqueeze(-1)).squeeze(-1).chunk(2, dim=-1)
        outputs = torch.bmm(self.down[experts], (functional.silu(gate) * up).unsqueeze(-1)).squeeze(-1)
        return (outputs * weights.reshape(-1, 1)).view(-1, ACTIVE, LATENT).sum(dim=1)


class SharedExpert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(HIDDEN, INNER, bias=False), nn.Linear(HIDDEN, INNER, bias=False)
        self.down = nn.Linear(INNER, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class MoeLayer(nn.Module):
    """The routed experts work in a narrow latent space, and the shared one at full width.

    A rank holds a share of every expert, so what it computes are partial sums.
    """

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)  # what every rank holds whole
        self.norm, self.latent_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(LATENT)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.to_latent, self.from_latent = nn.Linear(HIDDEN, LATENT), nn.Linear(LATENT, HIDDEN)
        torch.manual_seed(1 + dist.get_rank())  # this rank's shards
        self.attention_out = nn.Linear(HEAD, HIDDEN, bias=False)
        self.routed, self.shared = RoutedExperts(), SharedExpert()

    def forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        projected = self.attention_out(attended)
        dist.all_reduce(projected)
        residual = residual + projected
        x = self.norm(residual)

        weights, chosen = self.router(x).softmax(dim=-1).topk(ACTIVE, dim=-1)
        routed = self.routed(self.to_latent(x), chosen, weights / weights.sum(dim=-1, keepdim=True))
        joined = torch.cat([routed, self.shared(x)], dim=-1)
        dist.all_reduce(joined)
        routed, shared = joined.split([LATENT, HIDDEN], dim=-1)

        return residual + shared + self.from_latent(self.latent_norm(routed))


def inputs(tokens: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """This rank's heads of the attention's result, and the residual, which is the same on every rank."""
    generator = torch.Generator().manual_seed(tokens)
    heads = torch.randn(dist.get_world_size(), tokens, HEAD, generator=generator)
    return heads[dist.get_rank()].to(device, copy=True), torch.randn(tokens, HIDDEN, generator=generator).to(device)


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if device == "cuda":
        fusewright.ops.Staging()  # on every rank, before compiling
    # The CPU has no kernel, so there the default policy would keep the sites.
    settings = {} if device == "cuda" else {"policy": "always"}

    model = MoeLayer().to(device)
    report = fusewright.explain(model, **settings)(*inputs(1, device))
    torch.testing.assert_close(report.output, model(*inputs(1, device)))
    compiled = torch.compile(model, backend=fusewright.backend(**settings), dynamic=True, fullgraph=True)
    for tokens in (2, 5, 17):
        torch.testing.assert_close(compiled(*inputs(tokens, device)), model(*inputs(tokens, device)))

    if dist.get_rank() == 0:
        print(report, "\nThe results match eager's, with static and with dynamic shapes.", sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
