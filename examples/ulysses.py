"""A MiniMax-H3-style block with Ulysses sequence parallelism, compiled so that its all-to-alls keep their fast path.

torchrun --standalone --nproc-per-node 2 examples/ulysses.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import fusewright

HEADS, HEAD_SIZE, ROTATED, TABLE_ROWS = 8, 16, 12, 3
WIDTH = HEADS * HEAD_SIZE


class Block(nn.Module):
    """A rank holds a share of the tokens. For attention, it trades that for a share of the heads."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, eps=1e-6), nn.RMSNorm(WIDTH, eps=1e-6)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_SIZE, eps=1e-6), nn.RMSNorm(HEAD_SIZE, eps=1e-6)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, condition: Tensor, index: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`index` picks each token's row of the `condition`."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=-1)
        x = x + gate[index] * self.attention(self.norm1(x) * (1 + scale[index]) + shift[index], cos, sin)
        value, switch = self.up(self.norm2(x) * (1 + mlp_scale[index]) + mlp_shift[index]).chunk(2, dim=-1)
        return x + mlp_gate[index] * self.down(value * functional.silu(switch))

    def attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ranks, tokens = dist.get_world_size(), x.shape[0]
        q, k, v = self.qkv(x).view(tokens, 3, HEADS, HEAD_SIZE).unbind(1)
        qkv = torch.stack([rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin), v], dim=1)

        qkv = exchange(qkv.view(tokens, 3, ranks, HEADS // ranks, HEAD_SIZE).permute(2, 0, 1, 3, 4))
        q, k, v = qkv.flatten(0, 1).permute(1, 2, 0, 3).unsqueeze(1)  # all tokens, this rank's heads
        attended = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
        attended = exchange(attended.unflatten(0, (ranks, tokens)))
        return self.out(attended.transpose(0, 1).reshape(tokens, WIDTH))


def exchange(by_rank: Tensor) -> Tensor:
    by_rank = by_rank.contiguous()
    received = torch.empty_like(by_rank)
    dist.all_to_all_single(received, by_rank)
    return received


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, rest = x[..., :ROTATED], x[..., ROTATED:]
    low, high = rotated.chunk(2, dim=-1)
    return torch.cat([rotated * cos + torch.cat([-high, low], dim=-1) * sin, rest], dim=-1)


def inputs(tokens: int, device: str = "cpu") -> tuple[Tensor, ...]:
    """This rank's `tokens` of one sequence."""
    torch.manual_seed(tokens)
    condition = torch.randn(TABLE_ROWS, WIDTH)
    torch.manual_seed(tokens + 1 + dist.get_rank())
    x, index, angles = torch.randn(tokens, WIDTH), torch.randint(TABLE_ROWS, [tokens]), torch.randn(tokens, 1, ROTATED)
    return tuple(tensor.to(device) for tensor in (x, condition, index, angles.cos(), angles.sin()))


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = Block().to(device)

    def check(title: str, **settings: object) -> None:
        settings["policy"] = "always"  # at this toy size, the default policy would keep most of the arithmetic
        report = fusewright.explain(model, **settings)(*inputs(7, device))
        torch.testing.assert_close(report.output, model(*inputs(7, device)))
        compiled = torch.compile(model, backend=fusewright.backend(**settings), dynamic=True)
        for tokens in (5, 17):
            torch.testing.assert_close(compiled(*inputs(tokens, device)), model(*inputs(tokens, device)))
        if dist.get_rank() == 0:
            print(title, report, "\nThe results match eager's, with static and with dynamic shapes.\n", sep="\n")

    check("In the graph, with equal_splits=True:", equal_splits=True)
    with fusewright.keep_eager("all_to_all_single"):
        check("Outside the graph, with keep_eager:")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
