"""Puts a planned Triton launch into Inductor's wrapper, beside Inductor's own kernels.

The plan is made from the layouts that Inductor chose, so no operand is copied to suit the kernel.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusewright.common import private_torch
from fusewright.common.errors import UnsupportedError
from fusewright.common.sizes import hint
from fusewright.kernels.launch import Counters, Launch
from fusewright.kernels.source import entry_point
from fusewright.lowerings.inductor import in_place
from fusewright.lowerings.inductor.counters import zeros_for
from fusewright.lowerings.inductor.stand_ins import StandIns, as_number, empty
from fusewright.ops.definition.definition import Call
from fusewright.ops.stages.store import Store

_ALIGN_IN_PYTHON = "if {x}.data_ptr() % 16: {x} = torch._inductor.utils.clone_preserve_strides({x})"
_ALIGN_IN_CPP = (
    "if (reinterpret_cast<std::uintptr_t>({x}.data_ptr()) % 16) {{ AtenTensorHandle aligned; "
    "AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone_preserve_strides({x}, &aligned)); "
    "{x} = RAIIAtenTensorHandle(aligned); }}"
)


def lower(call: Call, plan: Callable[[Call, Sequence[Tensor | None], bool], list[Launch]]) -> Any:
    """Emits the launches for a call on Inductor's IR, and returns its outputs."""
    graph, stand_ins = private_torch.V.graph, StandIns()
    node = graph.current_node
    for operand in filter(_is_tensor_node, node.all_input_nodes):
        _lay_out(graph.env.get(operand), operand.meta["val"])
    faked = stand_ins.of_call(call)
    for x in faked.tensors:
        if x.device != faked.device and not graph.is_unspec_arg(stand_ins.box_of(x).get_name()):
            raise UnsupportedError("Inductor passes a scalar on the host by value only if it is an input")

    examples = private_torch.pytree.tree_leaves(node.meta["val"])
    targets = [_target(faked, place, examples, stand_ins) for place in range(len(faked.chain.outputs))]
    is_split = bool(node.users) and all(user.target is operator.getitem for user in node.users)
    used = {user.args[1] for user in node.users} if is_split else range(len(targets))
    outputs = [out if place in used else None for place, (out, _) in enumerate(targets)]
    launches = plan(faked, outputs, any(is_read for _, is_read in targets))
    for emit in [_prepared(launch, stand_ins) for launch in launches]:  # all or none
        emit()
    return call.packed([stand_ins.box_of(out) for out, _ in targets])


def _lay_out(box: Any, like: Tensor) -> None:
    """Left to itself, Inductor would store a transposed tensor's copy transposed, and the kernel would crawl."""
    ir = private_torch.ir
    if isinstance(box, ir.TensorBox) and isinstance(box.data, ir.StorageBox) and like.ndim > 1:
        box.realize()
        if isinstance(getattr(box.data.data, "layout", None), ir.FlexibleLayout):
            ir.as_storage_and_layout(box, stride_order=ir.get_stride_order(list(map(hint, like.stride()))))


def _target(call: Call, place: int, examples: Sequence[Tensor], stand_ins: StandIns) -> tuple[Tensor, bool]:
    """Where an output goes, and whether the kernel reads there too."""
    store: Store = call.chain.outputs[place]
    if store.mutates:
        return store.into, True
    if store.into is not None and store.into.is_contiguous():
        node = private_torch.V.graph.current_node
        given = [arg for arg in private_torch.pytree.tree_leaves(node.args) if _is_tensor_node(arg)]
        base = next(own for own, x in zip(given, call.tensors, strict=True) if x is store.into)
        is_read = in_place.overlaps(call.chain, store, stand_ins)
        if is_read is not None and in_place.take_over(node, base, place, stand_ins.box_of(store.into)):
            return store.into, is_read
    if not store.keeps_some:
        return stand_ins.of(empty(examples[place].shape, examples[place].stride(), examples[place])), False
    copy = private_torch.lowering.clone(stand_ins.box_of(store.into))
    return stand_ins.of(private_torch.ir.ExternKernel.require_contiguous(copy)), False


def _is_tensor_node(value: Any) -> bool:
    return isinstance(value, torch.fx.Node) and isinstance(value.meta.get("val"), Tensor)


def _prepared(launch: Launch, stand_ins: StandIns) -> Callable[[], None]:
    kernel, given, written = entry_point(launch, literal_sizes=True, known=lambda size: as_number(size, launch))
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    pointers = {name: stand_ins.pointer_to(x, launch, name in written) for name, x in tensors.items()}
    pointers |= {name: zeros_for(x.tensor) for name, x in given.items() if isinstance(x, Counters)}
    return functools.partial(_emit, launch, kernel, given | pointers, written)


def _emit(launch: Launch, kernel: Any, arguments: dict[str, Any], written: list[str]) -> None:
    node_type, wrap = private_torch.ir.UserDefinedTritonKernel, private_torch.triton_kernel_wrap
    newer = {"launch_kwargs": ()} if "launch_kwargs" in inspect.signature(node_type.__init__).parameters else {}
    programs = as_number(launch.programs)
    with _declared_writes(written, arguments):
        node = node_type(
            kernel_idx=wrap.kernel_side_table.add_kernel(_configured(kernel, launch.num_warps, **launch.options)),
            grid=[(programs, 1, 1)],
            tma_descriptor_metadata={},
            kernel_args=arguments,
            **newer,
        )
    if launch.is_optional:
        node.codegen = functools.partial(_write_unless_empty, node.codegen, programs)
    read = (value.get_name() for value in arguments.values() if isinstance(value, private_torch.ir.IRNode))
    node.codegen = functools.partial(_write_after_aligning, node.codegen, list(dict.fromkeys(read)))


def _write_after_aligning(write: Callable[[Any], None], names: list[str], wrapper: Any) -> None:
    """Inductor takes a parameter that was aligned once to stay so. A vendor's matmul checks; our kernel would fault."""
    graph = private_torch.V.graph
    inputs = [name for name in names if name in graph.graph_inputs and not graph.is_unspec_arg(name)]
    for name in () if graph.aot_mode or graph.fx_wrapper else inputs:
        if name not in graph.unaligned_buffers and name not in graph.mutated_inputs:
            wrapper.writeline((_ALIGN_IN_CPP if graph.cpp_wrapper else _ALIGN_IN_PYTHON).format(x=name))
    write(wrapper)


def _write_unless_empty(write: Callable[[Any], None], programs: Any, wrapper: Any) -> None:
    """Puts the launch under an `if`. Inductor skips an empty one too, but only after microseconds of Python."""
    write(wrapper)
    call = wrapper.lines[-1]
    if private_torch.V.graph.cpp_wrapper or not isinstance(call, private_torch.KernelCallLine):
        return
    write_call = call.codegen

    def write_under_if(code: Any) -> None:
        code.writeline(f"if {wrapper.codegen_python_sizevar(programs)}:")
        with code.indent():
            write_call(code)

    call.codegen = write_under_if


@functools.cache
def _configured(kernel: Any, num_warps: int, num_stages: int = 1, **options: int) -> Any:
    """Inductor reads launch options only from an autotuner. With one configuration, nothing is tuned."""
    import triton

    return triton.autotune([triton.Config(options, num_warps=num_warps, num_stages=num_stages)], key=[])(kernel)


def _declared_writes(written: list[str], arguments: dict[str, Any]) -> Any:
    """Tells Inductor what the kernel writes. It would otherwise compile the kernel at every site to find out."""
    wrap, dependencies = private_torch.triton_kernel_wrap, private_torch.dependencies
    if not hasattr(wrap, "identify_accessed_tensors"):
        return mock.patch.object(wrap, "identify_mutated_tensors", return_value=written)
    read = [
        name for name, value in arguments.items() if isinstance(value, private_torch.ir.IRNode) and name not in written
    ]
    sets = (dependencies.OrderedSet(map(dependencies.StarDep, names)) for names in (read, written, []))
    accesses = wrap.TensorAccesses(dependencies.ReadWrites(*sets), can_fuse_epilogue=False)
    return mock.patch.object(wrap, "identify_accessed_tensors", return_value=accesses)
