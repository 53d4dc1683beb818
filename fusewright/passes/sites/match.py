"""What a recogniser returns, and the chain that it would become."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch.fx import Node

from fusewright.common import failures
from fusewright.common.sizes import Size
from fusewright.ops.stages.stage import Operand
from fusewright.ops.stages.store import Cut
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import Value

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Match:
    """Nodes that compute one family's function, and end at `root`."""

    family: ClassVar[str]
    if_overlapped: ClassVar[str | None] = None  # what the report says if another family has some of its nodes
    grows: ClassVar[bool] = True  # whether it may share a kernel with its neighbours
    root: Node

    @property
    def is_site(self) -> bool:
        """Or else it is neither reported nor fused alone, but a site's chain can take it in."""
        return True

    def claims(self, facts: GraphFacts) -> Collection[Node]:
        """The nodes that no other family may have too."""
        return (self.root,)

    def inputs(self) -> Sequence[Value]:
        """For one that is no site: its activations, if it is worth a chain once a site computes one of them."""
        return ()

    def draft(self, facts: GraphFacts) -> Draft:
        """Raises `DeclinedError` if no chain would compute the same."""
        raise NotImplementedError

    def layers(self, alone: Draft) -> Draft | None:
        """For linear layers of few rows: their chain, which can take in what comes before and after them."""
        return None

    def offers(self, alone: Draft) -> Mapping[Value, Draft]:
        """The values that it can compute inside the kernel of whoever reads them."""
        return {self.root: alone} if self.grows else {}


@dataclasses.dataclass(eq=False)
class NearMiss:
    family: str
    root: Node
    reason: str
    blocks: bool = False  # whether its root is then part of no other family's site either


def guarded(family: str, node: Node, step: Callable[..., T], *args: Any) -> T | NearMiss:
    """Takes one step for one site, so that a fault in it costs that site alone."""
    try:
        return step(*args)
    except Exception as error:
        return NearMiss(family, node, failures.site_excused(error))


class InSlots(NamedTuple):
    """The fields that a `Scatter` has beside those of a `Store`."""

    slots: Value
    axis: int
    order: tuple[int, ...]

    def turned(self, order: Sequence[int] | None) -> InSlots:
        return InSlots(self.slots, order.index(self.axis), tuple(self.order[at] for at in order)) if order else self


class Output(NamedTuple):
    """One tensor that a chain writes. Its `roots` are the nodes that it replaces, once it has their shapes."""

    value: Operand
    roots: Sequence[Node]
    takes_dtype: bool = True  # from its root; or else its stage decides, and a cast follows
    derived: Mapping[Node, Callable[[Value], Value]] | None = None  # for a root that is a function of it
    into: Node | None = None
    cuts: tuple[Cut, ...] = ()
    in_slots: InSlots | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """A chain in the making. Its stages read values of the graph, which broadcast against `shape`."""

    outputs: Sequence[Output]
    shape: Sequence[Size]
    matches: Sequence[Match] = ()  # the sites in it
    pinned: frozenset[Any] = frozenset()  # symbols that must keep their hinted values
    starts: Sequence[Node] = ()  # its first nodes, where those are matmuls
    early: Node | None = None  # a node before the last root by which all the operands are there
    checked: Callable[[Node], bool] | None = None  # names the nodes whose rounding the family has answered for
    provided: tuple[Any, ...] = ()  # conditions on dynamic sizes, which become guards if it is taken
    saved: frozenset[Node] | None = None  # in a backward pass, the full-size tensors that it reads of the forward one
    keeps_strides: bool = True  # of its roots; or else only matmuls read them
    # What growing it has added.
    inside: frozenset[Node] = frozenset()  # the nodes that it computes, though others may need some of them too
    absorbed: frozenset[Node] = frozenset()  # the results of the neighbours that it took in
    exact: frozenset[Node] = frozenset()  # nodes whose rounding it keeps, where that counts
    has_early_output: bool = False  # one that stood in the graph before its last
