"""Finds the tensors and the Python state that a model and its arguments can reach."""

from __future__ import annotations

import collections
import dataclasses
import functools
import random
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.comparing.state import places
from fusewright.comparing.state.places import Place

_INSTALLED = ("<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_ATOMS = (str, bytes, int, float, complex, type(None), ModuleType, torch.dtype, torch.device)


@dataclasses.dataclass
class Reach:
    objects: dict[int, Any] = dataclasses.field(default_factory=dict)  # by id, and kept alive so that none is reused
    tensors: list[Tensor] = dataclasses.field(default_factory=list)
    places: list[Place] = dataclasses.field(default_factory=list)


def reach_of(*roots: Any) -> Reach:
    """Follows attributes, containers, closures, and the globals that code outside installed packages names."""
    found, waiting = Reach(), list(roots)
    while waiting:
        item = waiting.pop()
        if isinstance(item, _ATOMS) or id(item) in found.objects:
            continue
        found.objects[id(item)] = item
        if isinstance(item, Tensor):
            found.tensors.append(item)
        for place in _places_in(item):
            found.places.append(place)
            waiting += place.held()
        waiting += _fixed_parts(item)
    return found


def _places_in(item: Any) -> Iterator[Place]:
    if isinstance(item, dict):
        yield places.Entries(item)
    elif isinstance(item, list | set | collections.deque):
        yield places.Members(item)
    elif isinstance(item, CellType):
        yield places.Attribute(item, "cell_contents")
    elif isinstance(item, torch.Generator):
        yield places.Draws(item.get_state, item.set_state)
    elif type(item) is random.Random:
        yield places.Draws(item.getstate, item.setstate)
    elif isinstance(item, FunctionType) and not _is_installed(item.__code__.co_filename):
        yield from (places.Entry(item.__globals__, name) for name in _names(item.__code__) & item.__globals__.keys())
    elif isinstance(item, Tensor):
        yield places.TensorHeader(item)
    if _is_model_state(item):
        members = (member for base in type(item).__mro__ if "__slots__" in vars(base) for member in vars(base).values())
        yield from (places.Attribute(item, slot.__name__) for slot in members if isinstance(slot, MemberDescriptorType))


def _fixed_parts(item: Any) -> list[Any]:
    if isinstance(item, type):
        is_users = not _is_installed(getattr(sys.modules.get(item.__module__), "__file__", None) or "")
        return [*vars(item).values(), *item.__bases__] if is_users and not _is_standard(item) else []
    if isinstance(item, FunctionType):
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    parts = list(item) if isinstance(item, tuple | frozenset) else []
    return [*parts, getattr(item, "__dict__", None), type(item)] if _is_model_state(item) else parts


def _is_model_state(item: Any) -> bool:
    """Loggers, threads, process groups and the compiler's own objects must not be turned back."""
    if isinstance(item, nn.Module | Tensor | SimpleNamespace):
        return True
    home = str(type(item).__module__)
    if isinstance(item, type) or _is_standard(type(item)):
        return False
    return home.startswith(("torch.optim", "torch.amp")) or home.partition(".")[0] not in ("torch", "triton")


def _is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
