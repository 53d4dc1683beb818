"""Device functions that give eager's very bits, for a float8 result and its scale."""

import triton
import triton.language as tl


@triton.jit
def divided(x, y):
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def quotient(x, y, inverse):
    """One step of Newton's method, which costs less than `div_rn` and has no branch."""
    rough = x * inverse
    refined = tl.fma(tl.fma(rough, y, x * -1.0), inverse * -1.0, rough)
    return tl.where(refined == refined, refined, rough)


@triton.jit
def unfused(x):
    """Keeps the compiler from joining a product with the sum after it."""
    return tl.where(x < 0.0, tl.abs(x) * -1.0, tl.abs(x))


@triton.jit
def nearest_whole(x):
    lift = tl.where(x < 0.0, -(2.0**23), 2.0**23)  # which leaves no fraction
    return tl.where(tl.abs(x) < 2.0**23, unfused(x) + lift - lift, x)


@triton.jit
def whole_log2(x):
    """Also of a subnormal, which a GPU's own takes for zero."""
    return tl.where(x < 2.0**-126, tl.log2(x * 2.0**64) - 64.0, tl.log2(x))


@triton.jit
def whole_exp2(x):
    return tl.where(x < -126.0, tl.exp2(x + 64.0) * 2.0**-64, tl.exp2(x))


# fmt: off
@triton.jit
def float8_bits(
    x, FRACTION: tl.constexpr, BIAS: tl.constexpr,
    LARGEST: tl.constexpr, BEYOND: tl.constexpr, INFINITE: tl.constexpr, NAN: tl.constexpr,
):
    # fmt: on
    """Rounds to the nearest, with ties to even. The last four are the codes of such values."""
    DROPPED: tl.constexpr = 23 - FRACTION
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)
    normal = ((size + (size >> DROPPED & 1) + ((1 << (DROPPED - 1)) - 1)) >> DROPPED) - ((127 - BIAS) << FRACTION)
    # Beside this number, float32's last place is worth as much as a subnormal's.
    LIFT: tl.constexpr = 2.0 ** (DROPPED + 1 - BIAS)
    subnormal = (tl.abs(x) + LIFT).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(tl.abs(x) < 2.0 ** (1 - BIAS), subnormal, normal)
    code = tl.where(code > LARGEST, tl.where(size == 0x7F800000, INFINITE, BEYOND), code)
    is_negative = (bits < 0) & ((code != 0) | (NAN != 0x80))  # that code would be -0
    return tl.where(x == x, tl.where(is_negative, code | 0x80, code), NAN).to(tl.uint8)
