"""Compiles a planned Triton launch as Inductor would embed it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from fusewright.commands.aot import usage
from fusewright.commands.aot.usage import BuildError, Usage
from fusewright.common.errors import UnsupportedError
from fusewright.kernels.launch import Counters, Launch
from fusewright.kernels.source import entry_point
from fusewright.kernels.targets import Target, check_assembler, triton_version

_ALIGNMENT = 16  # the one divisor that a launch tells Triton about
_INDUCTOR_OPTIONS = {"num_stages": 1, "sanitize_overflow": False, "enable_fp_fusion": True}
_INTEL_GPU = {"sub_group_sizes": [16, 32], "has_subgroup_matrix_multiply_accumulate": True}


def require(target: Target) -> None:
    """Raises `UnsupportedError` unless the installed Triton can compile for the target."""
    if not target.runs_triton:
        raise UnsupportedError(f"there is nothing to build for {target}, which runs its vendor's kernels")
    try:
        import triton
    except ImportError:
        raise UnsupportedError("Triton is not installed") from None
    if target.vendor not in triton.backends.backends:
        raise UnsupportedError(f"Triton {triton.__version__} as installed has no backend for {target}")
    if not isinstance(triton.jit(require), triton.JITFunction):
        raise UnsupportedError("interpreted kernels cannot be compiled; unset TRITON_INTERPRET")
    check_assembler(target)


def build(launch: Launch, target: Target) -> Usage:
    kernel = compiled(launch, target)
    code, shared = kernel.asm, kernel.metadata.shared  # asked for at the launch, so the code does not say
    if target.vendor == "nvidia":
        return dataclasses.replace(usage.of_cubin(code["cubin"], code["ptx"]), shared_bytes=shared)
    if target.vendor == "amd":
        return dataclasses.replace(usage.of_amdgcn(code["amdgcn"]), shared_bytes=shared)
    return Usage(None, None, shared, usage.matrix_instruction(code["llir"]))


def compiled(launch: Launch, target: Target) -> Any:
    """Without the hints on alignment that a real launch has, every access would be scalar and registers would spill."""
    import triton

    kernel, arguments, _ = entry_point(launch, literal_sizes=True)
    arguments = {name: x.tensor if isinstance(x, Counters) else x for name, x in arguments.items()}
    signature = {name: _type_of(arguments[name]) for name in kernel.arg_names}
    aligned = [(place,) for place, name in enumerate(kernel.arg_names) if _is_aligned(arguments[name])]
    hints = {place: [["tt.divisibility", _ALIGNMENT]] for place in aligned}
    # Inductor keeps the asserts on gathered rows, except on AMD before Triton 3.7.
    has_asserts = target.vendor != "amd" or triton_version() >= (3, 7)
    options = {"num_warps": launch.num_warps, "debug": has_asserts, **launch.options}
    source = triton.compiler.ASTSource(kernel, signature, {}, hints)
    try:
        return triton.compile(source, _gpu_target(target), _INDUCTOR_OPTIONS | options)
    except (triton.TritonError, RuntimeError) as error:
        raise BuildError(str(_first_cause(error)).strip()) from error


def _gpu_target(target: Target) -> Any:
    from triton.backends.compiler import GPUTarget

    if target.vendor == "nvidia":
        return GPUTarget("cuda", int(target.architecture.removeprefix("sm_")), target.family.warp_size)
    if target.vendor == "amd":
        return GPUTarget("hip", target.architecture, target.family.warp_size)
    return GPUTarget("xpu", _INTEL_GPU, target.family.warp_size)


def _type_of(value: Any) -> str:
    from triton.runtime.jit import mangle_type

    return mangle_type(value)


def _is_aligned(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        value = value.storage_offset() * value.element_size()
    return value % _ALIGNMENT == 0


def _first_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each device function that it passes through."""
    return _first_cause(error.__cause__) if error.__cause__ else error
