"""Triton kernels: device code only.

Kernels take strides (`x0` to `x2` for the outer axes, `x3` along a row), widen to float32 on loading, and round
once on storing. An operand that is None compiles away. Floats are compile-time constants, because Inductor would
pass them as float64.
"""
