"""RoPE as an inference server runs it: on Q and K inside a packed QKV, with a cache indexed by position."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.options import Options
from benchmarks.workloads import Builder, Contender, Inputs, Workload, liger
from benchmarks.workloads.tensors import DTYPE, HEAD_SIZE, randn, rotations
from fusewright import ops

MAX_POSITION = 32768


def serving_rope(options: Options, tensor_parallel: int, tokens: int, compiled_at: int | None = None) -> Workload:
    tokens, query_heads, kv_heads = options.tokens(tokens), 32 // tensor_parallel, 8 // tensor_parallel
    widths = [heads * HEAD_SIZE for heads in (query_heads, kv_heads, kv_heads)]
    turns = rotations(options, MAX_POSITION, HEAD_SIZE // 2)
    shared_cache = torch.cat((turns.real, turns.imag), dim=-1).to(DTYPE)

    def native(positions: Tensor, qkv: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        query, key, _ = qkv.split(widths, dim=-1)
        cos, sin = cache.index_select(0, positions).chunk(2, dim=-1)
        return _rotate_neox(query, cos, sin), _rotate_neox(key, cos, sin)

    def in_place(positions: Tensor, qkv: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        query, key, _ = qkv.split(widths, dim=-1)
        ops.rotary_embedding(positions, query, key, cache, HEAD_SIZE, True)
        return query, key

    # Liger can neither gather nor read a packed QKV. Both are done for it, untimed, so that its one kernel is the bar.
    def unpack(positions: Tensor, qkv: Tensor, cache: Tensor) -> Inputs:
        query, key, _ = (part.contiguous().view(1, tokens, -1, HEAD_SIZE) for part in qkv.split(widths, dim=-1))
        return query, key, *(table.tile(2) for table in cache[positions].chunk(2, dim=-1))

    def with_liger(*unpacked: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.transpose(1, 2).view(tokens, -1) for x in liger.rope(*unpacked))

    def inputs(tokens: int = tokens) -> Inputs:
        positions = torch.randint(MAX_POSITION, (tokens,), device=options.device)
        return positions, randn(options, tokens, sum(widths)), shared_cache

    return Workload(
        f"{tokens}, {query_heads}+{kv_heads}",
        native,
        inputs,
        rivals={"op": Contender(in_place), **liger.rival(options, with_liger, prepare=unpack)},
        bytes_read=tokens * (query_heads + kv_heads + 1) * HEAD_SIZE * DTYPE.itemsize,
        first_inputs=partial(inputs, options.tokens(compiled_at)) if compiled_at else None,
    )


def _rotate_neox(flat: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The steps of vLLM's native form, which splits off a tail even where the whole head rotates."""
    heads = flat.view(flat.shape[0], -1, HEAD_SIZE)
    rotated, tail = heads[..., :HEAD_SIZE], heads[..., HEAD_SIZE:]
    cos, sin = cos.unsqueeze(-2).to(flat.dtype), sin.unsqueeze(-2).to(flat.dtype)
    first, second = rotated.chunk(2, dim=-1)
    rotated = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)
    return torch.cat((rotated, tail), dim=-1).reshape(flat.shape)


SERVING: dict[str, Builder] = {
    f"tp{tensor_parallel}-{tokens}": partial(serving_rope, tensor_parallel=tensor_parallel, tokens=tokens)
    for tensor_parallel in (1, 2, 4, 8)
    for tokens in (1, 4, 16, 64, 512, 8192)
}
# A dynamic graph keeps the verdict and the tiles of the length that compiled it.
SERVING |= {
    f"tp{shards}-{tokens}-after-{first}": partial(
        serving_rope, tensor_parallel=shards, tokens=tokens, compiled_at=first
    )
    for shards in (1, 8)
    for tokens, first in ((4, 8192), (64, 8192), (8192, 4))
}
