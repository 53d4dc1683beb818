"""The families there are."""

from __future__ import annotations

from fusewright.common.entry_points import EntryPoints
from fusewright.ops.definition.definition import DEFINITIONS
from fusewright.passes.attention import few_queries
from fusewright.passes.collectives import all_reduce, all_to_all, dual_all_reduce
from fusewright.passes.experts import mixtures
from fusewright.passes.glu import gated_products
from fusewright.passes.gradients import backward
from fusewright.passes.matmul import a8w8, linear_gelu, projections
from fusewright.passes.norm import modulation, residual_gate
from fusewright.passes.quantize import casts
from fusewright.passes.rope import rotations
from fusewright.passes.rules import Rule
from fusewright.passes.sites.family import Family

_HOMES = rotations, gated_products, modulation, residual_gate, a8w8, casts, linear_gelu, projections

ARITHMETIC: list[Family] = [home.FAMILY for home in (*_HOMES, few_queries, mixtures)]
GRADIENTS = backward.FAMILY  # its sites count in the families of their forward chains
COLLECTIVES = {
    "all_reduce": all_reduce.recognise,
    "dual_all_reduce": dual_all_reduce.recognise,
    "all_to_all": all_to_all.recognise,
}
RULES = EntryPoints("rule", lambda: {*built_in(), *DEFINITIONS}, Rule)


def built_in() -> list[str]:
    return [*(family.name for family in ARITHMETIC), *COLLECTIVES]


def names() -> tuple[str, ...]:
    """The built-in families, and then the rules, which need not be loaded for this."""
    return tuple(dict.fromkeys([*built_in(), *RULES.declared]))


def check(name: str, must_load: bool = True) -> None:
    if name not in names():
        raise ValueError(f"unknown family {name!r}; choose from {', '.join(names())}")
    if must_load and name not in built_in():
        RULES.check(name)
