"""Random inputs and weights with the layouts and dtypes that real models use."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from benchmarks.options import Options

DTYPE = torch.bfloat16
HEAD_SIZE = 128
MINIMAX_ROTARY_DIM = 96
MINIMAX_MODALITIES = 3


def randn(options: Options, *shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=options.device)


def rotations(options: Options, *shape: int) -> Tensor:
    """Complex numbers of modulus 1, so that rotating in place again and again does not overflow."""
    angles = torch.rand(shape, device=options.device) * (2 * torch.pi)
    return torch.polar(torch.ones_like(angles), angles)


def half_tables(options: Options, *shape: int, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """cos and sin for rotate-half: the second half of each row repeats the first."""
    turns = rotations(options, *shape[:-1], shape[-1] // 2)
    return turns.real.tile(2).to(dtype), turns.imag.tile(2).to(dtype)


def interleaved_tables(options: Options, *shape: int) -> tuple[Tensor, Tensor]:
    """cos and sin for rotating neighbours: each value appears twice running."""
    turns = rotations(options, *shape[:-1], shape[-1] // 2)
    return turns.real.repeat_interleave(2, dim=-1), turns.imag.repeat_interleave(2, dim=-1)


def modality_indices(options: Options, tokens: int) -> Tensor:
    """MiniMax-H3's table row for each token. Tokens of one modality lie together."""
    return torch.arange(tokens, device=options.device) * MINIMAX_MODALITIES // tokens


def build(options: Options, make: Callable[[], nn.Module], keep_fp32: Iterable[str] = ()) -> nn.Module:
    """The module in bf16 on the device, for inference. `keep_fp32` is what `from_pretrained` would not cast."""
    with torch.device(options.device):
        module = make().eval().requires_grad_(False)
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.normal_(1, 0.1)  # a norm's weight of all ones would hide a kernel that ignores it
        if set(name.split(".")).isdisjoint(keep_fp32):
            parameter.data = parameter.to(DTYPE)
    return module
