"""Compiles a model with stock Inductor and with fusewright, and times the two in turns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from fusewright.comparing import contest
from fusewright.comparing.result import Comparison
from fusewright.comparing.sides import Setup
from fusewright.driver.settings import Settings


def compare(
    model: Callable[..., Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Callable[..., Comparison]:
    """Returns a function that times one call of `model` under stock `torch.compile` and under these settings.

    Both sides get `mode`, `options`, `dynamic` and `fullgraph`. Every call starts from the state that the model and its
    arguments have now, and that state is left as it was. `progress` prints each stage to stderr.
    """
    if not callable(model):
        raise TypeError(f"compare takes a module or a function, not {type(model).__name__}")
    if not isinstance(progress, bool):
        raise ValueError(f"progress must be True or False, not {progress!r}")
    setup = Setup(Settings.parse(settings), mode, options, dynamic, fullgraph)

    def run(*args: Any, **kwargs: Any) -> Comparison:
        return contest.run(model, args, kwargs, setup, show if progress else lambda stage: None)

    return run


def show(stage: str) -> None:
    print(f"fusewright compare: {stage}", file=sys.stderr, flush=True)
