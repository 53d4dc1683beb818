"""Mixtures as people write them by hand. Each takes `x[T, K]`, `chosen[T, k]`, `shares[T, k]`, `up` and `down`."""

import torch
import torch.nn.functional as F

from tests.support import DEVICE, randn

EXPERTS, WIDTH, INNER = 6, 32, 48


def operands(tokens=3, choices=2, dtype=torch.float32):
    chosen = torch.rand(tokens, EXPERTS).argsort()[:, :choices].contiguous().to(DEVICE)
    up, down = randn(EXPERTS, 2 * INNER, WIDTH, dtype=dtype) / 4, randn(EXPERTS, WIDTH, INNER, dtype=dtype) / 4
    return [randn(tokens, WIDTH, dtype=dtype), chosen, randn(tokens, choices, dtype=dtype), up, down]


def swiglu(packed):
    gate, up = packed.chunk(2, -1)
    return F.silu(gate) * up


def times(weights, x):
    return (weights @ x.unsqueeze(-1)).squeeze(-1)


def broadcast_matmul(x, chosen, shares, up, down):
    return (times(down[chosen], swiglu(times(up[chosen], x[:, None]))) * shares[..., None]).sum(1)


def einsum(x, chosen, shares, up, down):
    gate, value = (torch.einsum("ti,taoi->tao", x, half[chosen]) for half in up.chunk(2, 1))
    return torch.einsum("tai,ta->ti", torch.einsum("tao,taio->tai", F.silu(gate) * value, down[chosen]), shares)


def no_gate(x, chosen, shares, up, down):
    flat, rows = chosen.flatten(), x.repeat_interleave(chosen.shape[1], 0)
    inner = times(up[:, :INNER].index_select(0, flat), rows).relu().square()
    return (shares.reshape(-1, 1) * times(down.index_select(0, flat), inner)).view(*chosen.shape, -1).sum(-2)


def weighted_first(x, chosen, shares, up, down):
    return times(down[chosen], swiglu(times(up[chosen], x[:, None] * shares[..., None]))).sum(1)


def weighted_between(x, chosen, shares, up, down):
    return times(down[chosen], swiglu(times(up[chosen], x[:, None])) * shares[..., None]).sum(1)


def pairs_of_columns(x, chosen, shares, up, down):
    gate, value = times(up[chosen], x[:, None]).unflatten(-1, (-1, 2)).unbind(-1)
    return (times(down[chosen], F.gelu(gate) * value) * shares[..., None]).sum(1)


def transposed_with_biases(x, chosen, shares, up, down):
    packed = (x[:, None, None] @ up.mT[chosen]).squeeze(2) + up[..., 0][chosen]
    inner = packed[..., ::2].sigmoid() * (packed[..., 1::2] + 1)
    return (((inner[:, :, None] @ down.mT[chosen]).squeeze(2) + down[..., 0][chosen]) * shares[..., None]).sum(1)


def grouped_mm(rows, weights, ends):
    return F.grouped_mm(rows, weights.mT, offs=ends)


def sorted_pairs(chosen):
    numbers, order = chosen.flatten().sort()
    ends = numbers.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    return numbers, order, ends


def sorted_and_added(x, chosen, shares, up, down):
    _, order, ends = sorted_pairs(chosen)
    tokens = order // chosen.shape[1]
    each = grouped_mm(swiglu(grouped_mm(x[tokens], up, ends)), down, ends) * shares.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, tokens, each)


def sorted_and_scattered(x, chosen, shares, up, down):
    flat = chosen.flatten()
    order = flat.argsort(stable=True)
    ends = flat.new_zeros(EXPERTS).scatter_add(0, flat, torch.ones_like(flat)).cumsum(0).int()
    tokens = torch.arange(x.shape[0], device=x.device).repeat_interleave(chosen.shape[1])[order]
    rows = x[tokens] * shares.flatten()[order].unsqueeze(-1)
    each = grouped_mm(swiglu(grouped_mm(rows, up, ends)), down, ends)
    return x.scatter_add(0, tokens[:, None].expand_as(each), each)


def sorted_and_sorted_back(x, chosen, shares, up, down):
    """A number past the end is another rank's expert."""
    numbers, order, ends = sorted_pairs(chosen)
    is_absent, bias = (numbers >= EXPERTS)[:, None], down[..., 0][numbers.clamp(max=EXPERTS - 1)]
    rows = x.repeat_interleave(chosen.shape[1], 0)[order].masked_fill(is_absent, 0)
    inner = swiglu(grouped_mm(rows, up, ends).masked_fill(is_absent, 0))
    each = (grouped_mm(inner, down, ends) + bias).masked_fill(is_absent, 0)
    return (each[order.argsort()].view(*chosen.shape, -1) * shares[..., None]).sum(1)


def sorted_with_offsets(ends_of):
    def mixture(x, chosen, shares, up, down):
        numbers, order, _ = sorted_pairs(chosen)
        ends, tokens = ends_of(numbers).int(), (order // chosen.shape[1])[:, None].expand(-1, WIDTH)
        each = grouped_mm(swiglu(grouped_mm(x.gather(0, tokens), up, ends)), down, ends)
        return torch.zeros_like(x).scatter_add(0, tokens, each)

    return mixture


searched = sorted_with_offsets(lambda n: torch.searchsorted(n, torch.arange(EXPERTS, device=n.device), right=True))
compared = sorted_with_offsets(lambda n: (n[:, None] == torch.arange(EXPERTS, device=n.device)).sum(0).cumsum(0))

GATHERED = broadcast_matmul, einsum, no_gate, weighted_first, weighted_between, pairs_of_columns, transposed_with_biases
SORTED = sorted_and_added, sorted_and_scattered, sorted_and_sorted_back, searched, compared
