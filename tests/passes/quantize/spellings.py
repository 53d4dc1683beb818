"""The plain ways to quantise each row."""

import torch

E4M3 = torch.float8_e4m3fn


def largest(x):
    return x.abs().amax(-1, keepdim=True)


def by(scale, x):
    return (x / scale).round().clamp(-128, 127).char(), scale


def plain(x):
    return by(largest(x) / 127, x)


def saturated(x, dtype=E4M3):
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def in_float8(x, dtype=E4M3):
    """As torchao does it: the scale is rounded to the input's dtype, and has no epsilon."""
    scale = (largest(x) / torch.finfo(dtype).max).float()
    return saturated(x.float() / scale, dtype), scale
