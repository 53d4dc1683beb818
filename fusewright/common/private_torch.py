"""Every private torch name that the package uses, so that a new torch release is met in one file.

Names resolve on first use: importing Inductor takes seconds and imports Triton.
"""

import contextlib
import functools
import importlib
import sys
from typing import Any
from unittest import mock

from torch.autograd import forward_ad
from torch.fx import GraphModule
from torch.nn import attention

_HOMES = {
    "BackendWrapper": "torch:_TorchCompileWrapper",
    "CompileContext": "torch._guards:CompileContext",
    "CompileOptions": "torch:_TorchCompileInductorWrapper",
    "CompiledModule": "torch._dynamo.eval_frame:OptimizedModule",
    "ConstantFolder": "torch._inductor.fx_passes.joint_graph:UniformValueConstantFolder",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "DeletedGuards": "torch._dynamo.guards:DeletedGuardManagerWrapper",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "KernelCallLine": "torch._inductor.codegen.wrapper:KernelCallLine",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "NeedsValue": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "NeedsValuesForShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "PointwiseSubgraph": "torch._inductor.subgraph_lowering:PointwiseSubgraphLowering",
    "Tracer": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "TracingContext": "torch._guards:TracingContext",
    "V": "torch._inductor.virtualized:V",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "aot_config": "torch._functorch.config",
    "autograd": "torch._library.autograd",
    "cache_entries": "torch._C:_dynamo:eval_frame:_debug_get_cache_entry_list",
    "cached_backends": "torch._dynamo.eval_frame:cached_backends",
    "compile_fx_module": "torch._inductor.compile_fx",
    "compile_kernel": "torch.cuda:_compile_kernel",
    "compiler_config": "torch.compiler.config",
    "convert_frame": "torch._dynamo.convert_frame",
    "copy_each": "torch:_foreach_copy_",
    "current_backward_pass": "torch._C:_current_graph_task_id",
    "custom_graph_pass": "torch._inductor.custom_graph_pass",
    "dependencies": "torch._inductor.dependencies",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dynamo": "torch._dynamo",
    "dynamo_rules": "torch._dynamo.trace_rules:get_torch_obj_rule_map",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "eval_frame": "torch._C:_dynamo:eval_frame",
    "flex_options": "torch.nn.attention.flex_attention:_apply_kernel_options",
    "fma": "torch._inductor.inductor_prims:fma:overloadpacket",
    "force_stride_order": "torch._inductor.inductor_prims:force_stride_order",
    "functional_collectives": "torch.distributed._functional_collectives",
    "gpu_utils": "torch.cuda._utils",
    "inductor_config": "torch._inductor.config",
    "inductor_decompositions": "torch._inductor.decomposition:select_decomp_table",
    "inductor_utils": "torch._inductor.utils",
    "ir": "torch._inductor.ir",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "joint_graph": "torch._inductor.fx_passes.joint_graph",
    "keep_the_gpu_busy": "torch.cuda:_sleep",
    "lowering": "torch._inductor.lowering",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "never_traced": "torch:_disable_dynamo",
    "pgo": "torch._dynamo.pgo",
    "proxy_tensor": "torch.fx.experimental.proxy_tensor",
    "pytree": "torch.utils._pytree",
    "register_work": "torch._C._distributed_c10d:_register_work",
    "reset_cudagraph_trees": "torch._inductor.cudagraph_trees:reset_cudagraph_trees",
    "resolve_process_group": "torch._C._distributed_c10d:_resolve_process_group",
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "scoped_library": "torch.library:_scoped_library",
    "sdpa_priorities": "torch._C:_get_sdp_priority_order",
    "symmetric_memory": "torch.distributed._symmetric_memory",
    "sympy_functions": "torch.utils._sympy.functions",
    "trace_structured": "torch._logging:trace_structured",
    "tracing_state": "torch._dynamo.symbolic_convert:tls",
    "triton_kernel_wrap": "torch._higher_order_ops.triton_kernel_wrap",
    "view_to_reshape": "torch._inductor.fx_passes.post_grad:view_to_reshape",
    "without_autocast": "torch._C:_DisableAutocast",
}
DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # an array in libc10, by device type


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    module, *attributes = _HOMES[name].split(":")
    globals()[name] = functools.reduce(getattr, attributes, importlib.import_module(module))
    return globals()[name]


def is_packaging() -> bool:
    """Whether AOTInductor is compiling. It does not import Inductor to find out."""
    return "torch._inductor.compile_fx" in sys.modules and bool(__getattr__("V").aot_compilation)


def enters_sdpa_kernel() -> bool:
    """Whether the code that is being compiled enters `sdpa_kernel`. Only Dynamo's graph still shows that."""
    tracer = getattr(__getattr__("tracing_state"), "current_tx", None)
    output = getattr(tracer, "output", None)
    if output is None:
        return False
    graphs = [output.graph, *(own.graph for own in (output.nn_modules or {}).values() if isinstance(own, GraphModule))]
    return any(graph.find_nodes(op="call_function", target=attention._sdpa_kernel) for graph in graphs)


def in_forward_ad() -> bool:
    return bool(forward_ad._current_level >= 0)


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those that an op's schema declares it to write."""
    declared = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


def run_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an op's decomposition in C++, whatever is registered in Python."""
    return op._op_dk(__getattr__("DispatchKey").CompositeImplicitAutograd, *args, **kwargs)


def forget_dispatch(op: Any) -> None:
    """The Python dispatcher remembers which kernel each key led to."""
    op._dispatch_cache.clear()


def as_backward_pass(identity: int) -> contextlib.AbstractContextManager[Any]:
    return mock.patch("torch._C._current_graph_task_id", lambda: identity)


def invalidate(entry: Any, tombstone: Any) -> None:
    """Frees one compilation of a frame in Dynamo's cache, and puts guards that never pass in its place."""
    guards, frames = entry.guard_manager, __getattr__("eval_frame")
    if hasattr(frames, "_invalidate_cache_entry"):
        frames._invalidate_cache_entry(guards, tombstone)
    else:  # torch 2.11
        guards.extra_state.invalidate(entry, tombstone)
