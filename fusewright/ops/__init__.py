"""The fused ops, for direct use. Each is also `torch.ops.fusewright.<name>`.

An op is a chain of stages with a name. Its stages' PyTorch code is both the fallback and the oracle that kernels are
tested against. Ops compute in at least float32 and round once.

The collectives take a process group, and their torch ops its name. `Staging` is the dual all-reduce's peer memory.
"""

from fusewright.distributed.staging import Staging
from fusewright.ops.collectives.all_to_all import all_to_all
from fusewright.ops.collectives.dual_all_reduce import dual_all_reduce
from fusewright.ops.released.attention import attention
from fusewright.ops.released.gates import glu, residual_gate
from fusewright.ops.released.int8 import adaln_int8, glu_int8, quantize, residual_adaln_int8
from fusewright.ops.released.matmuls import a8w8, linear_gelu, linear_glu, linears
from fusewright.ops.released.norms import adaln, residual_adaln
from fusewright.ops.released.qk_rope import qk_rope
from fusewright.ops.released.rope import rope
from fusewright.ops.released.rotary_embedding import rotary_embedding

__all__ = [
    "Staging",
    "a8w8",
    "adaln",
    "adaln_int8",
    "all_to_all",
    "attention",
    "dual_all_reduce",
    "glu",
    "glu_int8",
    "linear_gelu",
    "linear_glu",
    "linears",
    "qk_rope",
    "quantize",
    "residual_adaln",
    "residual_adaln_int8",
    "residual_gate",
    "rope",
    "rotary_embedding",
]
