"""The settings that every way in takes."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from fusewright.ops.definition.registry import provider_named
from fusewright.passes.families import ARITHMETIC, GRADIENTS, RULES, check, names
from fusewright.passes.sites.family import Family, Phase

# The setting alone does not say so: with `installed()` or in a hook, Inductor compiles the graph all the same.
RUNS_OP_BY_OP = contextvars.ContextVar("runs_op_by_op", default=False)


def codegen_in_force() -> str:
    return "none" if RUNS_OP_BY_OP.get() else "inductor"


@dataclasses.dataclass(frozen=True)
class Settings:
    families: tuple[str, ...] = dataclasses.field(default_factory=names)
    policy: str = "profitable"
    provider: str | None = None
    codegen: str = "inductor"
    equal_splits: bool = False

    def recognised_in(self, phase: Phase) -> list[Family]:
        rules = [rule.family for name, rule in RULES.loaded().items() if name in self.families]
        return [family for family in (*ARITHMETIC, GRADIENTS, *rules) if family.phase is phase]

    @staticmethod
    def parse(given: dict[str, Any]) -> Settings:
        for name in given:
            _check("setting", name, ("only", "skip", "policy", "provider", "codegen", "equal_splits"))
        only = names() if given.get("only") is None else _families("only", given["only"])
        skip = _families("skip", given.get("skip") or ())
        settings = Settings(
            tuple(family for family in names() if family in only and family not in skip),
            **{name: value for name, value in given.items() if name not in ("only", "skip")},
        )
        _check("policy", settings.policy, ("profitable", "measured", "always"))
        _check("codegen", settings.codegen, ("inductor", "none"))
        if not isinstance(settings.equal_splits, bool):
            raise ValueError(f"equal_splits must be True or False, not {settings.equal_splits!r}")
        if settings.provider is not None:
            provider_named(settings.provider)
        return settings


def _families(setting: str, given: Any) -> list[str]:
    if not isinstance(given, Iterable):
        raise ValueError(f"{setting} takes a family or several, not {given!r}; choose from {', '.join(names())}")
    listed = [given] if isinstance(given, str) else list(given)
    for name in listed:
        check(name, must_load=setting == "only")
    return listed


def _check(what: str, value: Any, valid: Collection[str]) -> None:
    if value not in valid:
        raise ValueError(f"unknown {what} {value!r}; choose from {', '.join(valid)}")
