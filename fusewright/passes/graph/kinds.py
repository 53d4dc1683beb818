"""Kinds of ATen op, whether or not Inductor has decomposed them."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.passes.graph import memo
from fusewright.passes.graph.values import aten, dtype, named_arguments, op_of, prims, source

# detach is no copy and no view here: a graph that still has one may yet be differentiated.
COPIES = {aten.clone, aten.alias, aten.contiguous, aten.lift_fresh_copy}
CASTS = {prims.convert_element_type, aten._to_copy, aten.to, aten.type_as}
EXPANDS = {aten.expand, aten.expand_as, aten.broadcast_to}
RESHAPES = {aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.flatten, aten.unflatten}
RESHAPES |= {aten.view_as, aten.reshape_as}
PERMUTES = {aten.permute, aten.transpose, aten.t}
SPLITS = {aten.split, aten.split_with_sizes, aten.chunk, aten.unbind}
SLICES = {aten.slice, aten.narrow, aten.select}
COMPLEX_VIEWS = {aten.view_as_real, aten.view_as_complex, aten.view.dtype}
JOINS = {aten.cat, aten.stack, aten.complex}
SCATTERS = {aten.slice_scatter, aten.select_scatter}
SHUFFLES = {prims.rev, aten.flip, aten.roll, aten.repeat, aten.index, aten.index_select, aten.gather}
SHUFFLES |= {aten.constant_pad_nd}
REDUCTIONS = {aten.mean, aten.sum, aten.var, aten.var_mean, aten.amax, aten.amin, aten.linalg_vector_norm}
REDUCTIONS |= {aten.max, aten.min}
NORMS = {aten.native_layer_norm, aten.layer_norm, aten.rms_norm, aten._fused_rms_norm}
FILLS = {aten.full, aten.full_like, aten.zeros, aten.zeros_like, aten.new_zeros, aten.scalar_tensor}
ADDRESSED = {aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias}
SOFTMAXES = {aten.softmax, aten._softmax, aten._safe_softmax}
ATTENTIONS = {aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention_for_cpu}
ATTENTIONS |= {aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_efficient_attention}
ATTENTIONS |= {aten._scaled_dot_product_cudnn_attention, aten._scaled_dot_product_fused_attention_overrideable}

# The second is what transformers calls where torch has no kernel for the dtype.
_GROUPED_MATMULS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")

_VIEWS = EXPANDS | RESHAPES | PERMUTES | SPLITS | SLICES | COMPLEX_VIEWS | {aten.alias, aten._conj}
_COPYING_MOVES = COPIES | CASTS | JOINS | SCATTERS | SHUFFLES | {aten.copy}
_FUSIBLE = _VIEWS | _COPYING_MOVES | REDUCTIONS | NORMS | FILLS | {aten.embedding}


@memo.per_node
def is_view(value: Any) -> bool:
    """Whether a value shares its input's memory, and so costs nothing."""
    op = op_of(value)
    if op is operator.getitem:
        return op_of(source(value)) in SPLITS
    if op is aten.view.dtype:  # keeps the numbers only between a complex dtype and its real one
        return dtype(value).to_real() == dtype(source(value)).to_real()
    return op in _VIEWS


@memo.per_node
def is_move(value: Any) -> bool:
    """Whether a value's elements are its inputs' elements, at most cast."""
    return is_view(value) or op_of(value) in _COPYING_MOVES


def is_pointwise(value: Any) -> bool:
    return op_of(value) in (private_torch.fma, aten.glu) or _is_pure_and_pointwise(value.target)


@memo.per_node
def is_fusible(value: Any) -> bool:
    """Whether Inductor generates code for a value, and so may fuse it with its neighbours."""
    op = op_of(value)
    if op is operator.getitem:
        return is_view(value) or is_fusible(source(value))
    return is_view(value) if op is aten.view.dtype else op in _FUSIBLE or is_pointwise(value)


def is_grouped_matmul(node: Node) -> bool:
    return is_grouped_op(op_of(node))


def is_grouped_op(op: Any) -> bool:
    return getattr(op, "_qualified_op_name", None) in _GROUPED_MATMULS


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


@memo.per_node
def readers(node: Node) -> list[Node]:
    """The users that need a node's values, and not just its size."""
    return [user for user in node.users if op_of(user) not in (aten.sym_size, aten.sym_numel)]


def mutates(node: Node) -> bool:
    return _mutates(node.target)


def is_random(node: Node) -> bool:
    return _is_random(node.target) and not _lacks_dropout(node)


def has_effect(node: Node) -> bool:
    """Whether a node's place in the graph matters: it writes, draws random numbers, or is not known to us."""
    return _has_effect(node.target) and not _lacks_dropout(node)


def _lacks_dropout(node: Node) -> bool:
    return op_of(node) in ATTENTIONS and not named_arguments(node)["dropout_p"]


# Schemas and tags are slow to read, and a graph has few distinct ops.
_per_op = functools.lru_cache(maxsize=1024)


@_per_op
def _mutates(target: Any) -> bool:
    schema = getattr(target, "_schema", None)
    return schema.is_mutable if schema else "mutation" in getattr(target, "__name__", "")


@_per_op
def _has_effect(target: Any) -> bool:
    if target is operator.getitem or is_grouped_op(getattr(target, "overloadpacket", None)):
        return False
    if getattr(target, "namespace", None) not in ("aten", "prims"):
        return True
    return _mutates(target) or _is_random(target)


@_per_op
def _is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@_per_op
def _is_pure_and_pointwise(target: Any) -> bool:
    return torch.Tag.pointwise in getattr(target, "tags", ()) and not _has_effect(target)
