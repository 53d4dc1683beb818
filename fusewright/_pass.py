"""The passes as one step of someone else's pipeline."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node

from fusewright import _logs, _pipeline, _torch
from fusewright._cache_key import cache_key
from fusewright._settings import Settings
from fusewright.kernels.tuning import TuningTableError
from fusewright.report import Site

if TYPE_CHECKING:
    from fusewright._explain.recorder import Recorder

HOOK = "post_grad_custom_pre_pass"

_warned: set[str] = set()


class FusionPass(_torch.CustomGraphPass):  # type: ignore[name-defined]
    """Rewrites a functional ATen graph whose nodes have `meta["val"]`, in place.

    Pass it to `torch.compile` as `options={"post_grad_custom_pre_pass": FusionPass()}`, or call it on a graph.
    """

    _recorder: Recorder | None = None  # set while a report is made

    def __init__(self, **settings: Any) -> None:
        self._settings = Settings.parse(settings)

    def __call__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"FusionPass takes a torch.fx.Graph, such as a module's .graph, not {type(graph).__name__}")
        if any(node.op == "placeholder" and node.users and "val" not in node.meta for node in graph.nodes):
            raise ValueError('FusionPass needs meta["val"] on the nodes; trace with make_fx or torch.export')
        self._run(graph)

    def uuid(self) -> str | None:
        # With no key there is no cache hit, which would skip the pass and leave nothing to report.
        return None if self._recorder else cache_key(self._settings)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._settings)

    def __repr__(self) -> str:
        return f"FusionPass({self._settings})"

    def _run(self, graph: Graph) -> list[Site]:
        _logs.before(graph)
        recorder = self._recorder
        sites = recorder.record(graph, self._rewrite) if recorder else self._rewrite(graph, _pipeline.Observer())
        _logs.after(graph, list(sites.values()))
        return list(sites.values())

    def _rewrite(self, graph: Graph, observer: _pipeline.Observer) -> dict[Node, Site]:
        try:
            sites = _pipeline.run(graph, self._settings, observer)
        except TuningTableError:
            raise
        except Exception as error:
            if os.environ.get("FUSEWRIGHT_STRICT", "0") != "0":
                raise
            cause = f"{type(error).__name__}: {error}"
            observer.failed(cause)
            _warn_once(cause)
            if graph.owning_module is not None:  # its collectives may be rewritten, as they are on the other ranks
                graph.owning_module.recompile()
            return {}
        if graph.owning_module is not None and any(site.outcome == "fused" for site in sites.values()):
            graph.owning_module.recompile()
        return sites


def _warn_once(cause: str) -> None:
    _logs.log.debug("a pass failed", exc_info=True)
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"fusewright left a graph as it was, because a pass failed: {cause}", RuntimeWarning, stacklevel=2
        )


class _Sequence(_torch.CustomGraphPass):  # type: ignore[name-defined]
    """Two passes in a hook that takes one."""

    def __init__(self, *passes: Any) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self.passes:
            graph_pass(graph)

    def uuid(self) -> Any:
        keys = tuple(p.uuid() if isinstance(p, _torch.CustomGraphPass) else None for p in self.passes)
        return keys if all(keys) else None  # a pass with no key turns the cache off, as it would alone


def after(existing: Any, ours: FusionPass) -> Any:
    """What to put in Inductor's hook so that `ours` runs after whatever is there."""
    if not existing:
        return ours
    if hasattr(_torch.custom_graph_pass, "get_custom_graph_passes"):
        return [*_torch.custom_graph_pass.get_custom_graph_passes(existing), ours]
    return _Sequence(existing, ours)


def installed(**settings: Any) -> contextlib.AbstractContextManager[None]:
    """Runs the passes in everything that Inductor compiles within this scope, after any pass already installed."""
    return _hooked(FusionPass(**settings))


@contextlib.contextmanager
def _hooked(ours: FusionPass) -> Iterator[None]:
    config = _torch.inductor_config
    with config.patch({HOOK: after(getattr(config, HOOK), ours)}):
        yield
