"""Whether a chain may write into the very tensor that it is given, so that nothing is copied."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from fusewright.common import private_torch
from fusewright.common.sizes import same_shape
from fusewright.lowerings.inductor.stand_ins import StandIns, as_number
from fusewright.ops.chains.chain import Chain
from fusewright.ops.stages.scatter import Scatter
from fusewright.ops.stages.store import Store, window
from fusewright.ops.stages.sums import ColumnSum
from fusewright.passes.graph import lifetimes
from fusewright.passes.graph.values import source


def take_over(node: Node, base: Node, place: int, box: Any) -> bool:
    """Makes `base`, which is in `box`, the node's output at `place`, if nothing later can tell."""
    graph, name = private_torch.V.graph, box.get_name()
    if not lifetimes.may_be_overwritten(base, node) or name in graph.constants:
        return False
    if name not in graph.graph_inputs:  # a cat keeps its parts inside its own buffer, where they may be read later
        buffer, ir = graph.get_buffer(name), private_torch.ir
        return type(buffer.get_output_spec()) is ir.FixedLayout and not isinstance(buffer, ir.ConcatKernel)
    # It may have been taken over before, so the input is found by the buffer's name.
    given = next(own for own in node.graph.find_nodes(op="placeholder") if own.name == name)
    results = [user for user in node.users if user.target is operator.getitem and user.args[1] == place]
    write = lifetimes.final_write(given, node)
    if write is None or not all(user <= write for result in results for user in lifetimes.readers(result)):
        return False
    copied = lifetimes.copied_by(write)
    if copied in results:
        write.args = given, given  # which Inductor drops; it would not see that a view of the result is the input
    # Inductor would compute anything but a later chain's output inside that copy, while reading what it overwrites.
    return copied.target is operator.getitem and source(copied).target is node.target


def overlaps(chain: Chain, store: Store, stand_ins: StandIns) -> bool | None:
    """Whether the kernel reads what it writes, each element in the program that writes it. None if it is worse."""

    def position(x: Tensor) -> tuple[str, Any]:
        box = stand_ins.box_of(x)
        return box.get_name(), private_torch.ir.as_storage_and_layout(box)[1].offset + as_number(x.storage_offset())

    place = window(store.into, store.cuts)
    name = position(place)[0]
    uses = [
        (stage, x)
        for stage in chain.stages
        for x in (stage.reads if stage is not store else [store.value])
        if isinstance(x, Tensor) and position(x)[0] == name
    ]
    if not uses:
        return False
    if isinstance(store, Scatter):  # a row goes elsewhere than it came from
        return None
    is_alike = all(
        position(x) == position(place) and same_shape((*x.shape, *x.stride()), (*place.shape, *place.stride()))
        for _, x in uses
    )
    is_streamed = all(any(x is own for own in chain.activations) and not stage.raw for stage, x in uses)
    is_one_launch = len(chain.outputs) == 1 or any(isinstance(stage, ColumnSum) for stage in chain.stages)
    return True if is_alike and is_streamed and is_one_launch else None
