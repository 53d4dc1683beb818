"""Answers that hold for as long as a graph is only read. Outside that scope nothing is remembered."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.fx import Node

Answer = TypeVar("Answer")
Tables = collections.defaultdict[Any, dict[Any, Any]]

_TABLES: contextvars.ContextVar[Tables | None] = contextvars.ContextVar("fusewright_answers", default=None)
_UNKNOWN: Any = object()


def remembering() -> contextlib.AbstractContextManager[None]:
    """No node may change within this scope."""
    return _using(collections.defaultdict(dict))


def paused() -> contextlib.AbstractContextManager[None]:
    """For changing another graph than the one that is being read."""
    return _using(None)


@contextlib.contextmanager
def _using(tables: Tables | None) -> Iterator[None]:
    token = _TABLES.set(tables)
    try:
        yield
    finally:
        _TABLES.reset(token)


def table(owner: Any) -> dict[Any, Any]:
    """A place for one function's answers, which lasts until the scope ends."""
    tables = _TABLES.get()
    return {} if tables is None else tables[owner]


def per_node(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """Remembers a function of one node. Callers share the answer, so they must not change it."""

    @functools.wraps(question)
    def ask(value: Any) -> Answer:
        tables = _TABLES.get()
        if tables is None or type(value) is not Node:
            return question(value)
        answers = tables[question]
        answer: Answer = answers.get(value, _UNKNOWN)
        if answer is _UNKNOWN:
            answer = answers[value] = question(value)
        return answer

    return ask
