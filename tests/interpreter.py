"""Makes Triton's interpreter quicker, and more like a GPU."""

import dataclasses
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter


def patch_the_language_once_a_launch():
    """The interpreter scans and patches `triton.language` anew at each call of a device function."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_and_remember(*args, **kwargs):
        patched = {}

        def patch_once(function):
            module = id(function.__globals__)  # whose imports decide what is patched
            if module not in patched:
                patched[module] = patch(function)
            return patched[module]

        with mock.patch.object(interpreter, "_patch_lang", patch_once):
            return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_and_remember


def skip_overflow_checks():
    """As our launches do. They would make each sum or product of integers five ops."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def round_like_a_gpu():
    """The interpreter truncates float32 to bfloat16, misreads a subnormal bfloat16, and rounds an fma twice."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, target):
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(bits, target.scalar)
        if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
            return interpreter.TensorHandle((source.data.astype("uint32") << 16).view("float32"), target.scalar)
        return cast(builder, source, target)

    def fused(builder, x, y, z):
        return interpreter.TensorHandle(
            (x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    interpreter.InterpreterBuilder.cast_impl, interpreter.InterpreterBuilder.create_fma = rounding_cast, fused
