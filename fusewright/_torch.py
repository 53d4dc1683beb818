"""Every private torch name that the package uses, so that a new torch release is met in one file.

Names resolve on first use: importing Inductor takes seconds and imports Triton.
"""

import functools
import importlib
from typing import Any

_HOMES = {
    "CompileOptions": "torch:_TorchCompileInductorWrapper",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "TracingContext": "torch._guards:TracingContext",
    "V": "torch._inductor.virtualized:V",
    "aot_config": "torch._functorch.config",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_kernel": "torch.cuda:_compile_kernel",
    "custom_graph_pass": "torch._inductor.custom_graph_pass",
    "dependencies": "torch._inductor.dependencies",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dynamo": "torch._dynamo",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "eval_frame": "torch._C:_dynamo:eval_frame",
    "fma": "torch._inductor.inductor_prims:fma:overloadpacket",
    "functional_collectives": "torch.distributed._functional_collectives",
    "gpu_utils": "torch.cuda._utils",
    "inductor_config": "torch._inductor.config",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "inductor_utils": "torch._inductor.utils",
    "ir": "torch._inductor.ir",
    "lowering": "torch._inductor.lowering",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "pytree": "torch.utils._pytree",
    "register_work": "torch._C._distributed_c10d:_register_work",
    "reset_cudagraph_trees": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    "resolve_process_group": "torch._C._distributed_c10d:_resolve_process_group",
    "symmetric_memory": "torch.distributed._symmetric_memory",
    "sympy_functions": "torch.utils._sympy.functions",
    "triton_kernel_wrap": "torch._higher_order_ops.triton_kernel_wrap",
    "view_to_reshape": "torch._inductor.fx_passes.post_grad:view_to_reshape",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    module, *attributes = _HOMES[name].split(":")
    globals()[name] = functools.reduce(getattr, attributes, importlib.import_module(module))
    return globals()[name]
