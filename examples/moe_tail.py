"""The end of a tensor-parallel MoE layer, whose routed and shared outputs go through one all-reduce.

torchrun --standalone --nproc-per-node 2 examples/moe_tail.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import fusewright

HIDDEN, LATENT, INNER, EXPERTS, ACTIVE = 128, 64, 32, 4, 2


class MoeTail(nn.Module):
    """The routed experts work in a narrow latent space, and the shared one at full width.

    A rank holds `INNER` of each expert's inner channels, so both outputs are partial sums.
    """

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)  # what every rank holds whole
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.to_latent, self.from_latent = nn.Linear(HIDDEN, LATENT), nn.Linear(LATENT, HIDDEN)
        self.latent_norm = nn.RMSNorm(LATENT)
        torch.manual_seed(1 + dist.get_rank())  # this rank's shards
        self.routed_up, self.routed_down = _sharded_mlp(LATENT, EXPERTS * INNER)
        self.shared_up, self.shared_down = _sharded_mlp(HIDDEN, INNER)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x)
        best = scores.topk(ACTIVE)
        weights = torch.zeros_like(scores).scatter(-1, best.indices, best.values.softmax(-1))
        inner = functional.silu(self.routed_up(self.to_latent(x))).unflatten(-1, (EXPERTS, -1))
        routed = self.routed_down((inner * weights.unsqueeze(-1)).flatten(-2))
        shared = self.shared_down(functional.silu(self.shared_up(x)))

        joined = torch.cat([routed, shared], dim=-1)
        dist.all_reduce(joined)
        routed, shared = joined.split([routed.shape[-1], shared.shape[-1]], dim=-1)

        return x + self.from_latent(self.latent_norm(routed)) + shared


def _sharded_mlp(width: int, inner: int) -> tuple[nn.Linear, nn.Linear]:
    return nn.Linear(width, inner, bias=False), nn.Linear(inner, width, bias=False)


def inputs(tokens: int, device: str = "cpu") -> tuple[Tensor]:
    """The same on every rank."""
    return (torch.randn(tokens, HIDDEN, generator=torch.Generator().manual_seed(tokens)).to(device),)


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    if device == "cuda":
        fusewright.ops.Staging()  # on every rank, before compiling
    # The CPU has no kernel, so there the default policy would keep the site.
    settings = {} if device == "cuda" else {"policy": "always", "only": "dual_all_reduce"}

    model = MoeTail().to(device)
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
