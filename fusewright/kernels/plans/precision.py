"""How a kernel multiplies matrices."""

import torch

from fusewright.kernels import targets


def precision_for(dtype: torch.dtype, device: torch.device) -> str | None:
    """Float32 is multiplied in TF32 only where torch's own matmuls may. None is for narrower operands."""
    if not dtype.is_floating_point or (dtype != torch.float32 and device.type != "cpu"):
        return None  # the interpreter cannot multiply bfloat16
    is_allowed = targets.target_of(device).vendor == "nvidia" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if is_allowed else "ieee"
