"""Mathematics that Triton has only in libdevice, which its interpreter and some targets lack."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0))  # avoids cancellation near zero
    return tl.where(tl.abs(x) < 0.1, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)


@triton.jit
def expm1(x):
    series = x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x):
    rounded = 1.0 + x
    corrected = tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))
    return tl.where(tl.abs(x) < 0.5, corrected, tl.log(rounded))


@triton.jit
def normal_cdf(x):
    """Within float32's rounding of 1, in half the work of `erf`: a minimax fit of the tail's logarithm."""
    far = tl.abs(x)
    high = -0.000107371598 + far * (2.13721487e-5 - far * 1.23952304e-6)
    high = 0.00725829601 + far * (-0.000307969283 + far * high)
    tail = tl.exp2(far * (-1.15110767 + far * (-0.459178537 + far * (-0.0526093915 + far * high))) - 1.0)
    return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def neighbours_turned(x):
    """Each pair of lanes `(a, b)` as `(-b, a)`."""
    a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.interleave(b * -1.0, a)


@triton.jit
def negative_zero():
    return tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def to_ordinal(x):
    """An integer that orders as the float does, with NaN last."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF))


@triton.jit
def from_ordinal(ordinal):
    return (ordinal ^ (ordinal >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
