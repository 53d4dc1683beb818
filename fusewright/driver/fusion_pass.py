"""The passes as one step of someone else's pipeline."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fusewright.common import failures, private_torch
from fusewright.driver import hooks, logs, pipeline
from fusewright.driver.cache_key import cache_key
from fusewright.driver.observer import Observer, Recording
from fusewright.driver.settings import Settings
from fusewright.passes.gradients.clusters import is_tangent
from fusewright.passes.sites.family import Phase
from fusewright.policy.measuring.running import IS_A_TRIAL
from fusewright.report import Site

_SCOPES = hooks.Scopes()
_DONE: weakref.WeakKeyDictionary[Graph, set[Settings]] = weakref.WeakKeyDictionary()


class FusionPass(private_torch.CustomGraphPass):  # type: ignore[name-defined]
    """Rewrites a functional ATen graph whose nodes have `meta["val"]`, in place.

    Pass it to `torch.compile` as `options={"post_grad_custom_pre_pass": FusionPass()}`, or call it on a graph. For
    training, pass `options=FusionPass().options()`.
    """

    _recorder: Recording | None = None  # set while a report is made

    def __init__(self, **settings: Any) -> None:
        self._settings = Settings.parse(settings)

    def __call__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise TypeError(f"FusionPass takes a torch.fx.Graph, such as a module's .graph, not {type(graph).__name__}")
        if not _has_examples(graph):
            raise ValueError('FusionPass needs meta["val"] on the nodes; trace with make_fx or torch.export')
        self._descend(graph)

    def options(self, others: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Options for `torch.compile` with the passes in both of Inductor's hooks, after any that `others` has there.

        Training needs the second hook, which sees the forward and the backward pass as one graph.
        """
        return hooks.with_passes(others or {}, self._hooks())

    def uuid(self) -> str | None:
        hooks.warn_if_off({})  # all that Inductor then calls
        return self._key()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._settings)

    def __repr__(self) -> str:
        return f"FusionPass({self._settings})"

    def _key(self) -> str | None:
        """With none there is no cache hit, which would skip the pass and leave nothing to report."""
        return None if self._recorder else cache_key(self._settings)

    def _descend(self, graph: Graph) -> None:
        for branch in filter(_has_examples, _branches_of(graph)):
            if self._settings not in _DONE.get(branch, ()):  # Inductor hands the branches over itself, and first
                self._descend(branch)
        self._run(graph)
        _DONE.setdefault(graph, set()).add(self._settings)

    def _hooks(self) -> hooks.Passes:
        return {hooks.POST_GRAD: self, hooks.JOINT: _JointPass(self)}

    def _run(self, graph: Graph, phase: Phase = Phase.SPLIT) -> list[Site]:
        if IS_A_TRIAL.get():
            return []
        logs.before(graph)
        recorder, rewrite = self._recorder, functools.partial(self._rewrite, phase)
        sites = recorder.record(graph, rewrite) if recorder else rewrite(graph, Observer())
        logs.after(graph, list(sites.values()))
        return list(sites.values())

    def _rewrite(self, phase: Phase, graph: Graph, observer: Observer) -> dict[Node, Site]:
        try:
            sites = pipeline.run(graph, phase, self._settings, observer)
        except Exception as error:
            observer.failed(failures.excused(error, "a graph as it was"))
            if graph.owning_module is not None:  # its collectives may be rewritten, as they are on the other ranks
                graph.owning_module.recompile()
            return {}
        if graph.owning_module is not None and any(site.outcome == "fused" for site in sites.values()):
            graph.owning_module.recompile()
        return sites


class _JointPass(private_torch.CustomGraphPass):  # type: ignore[name-defined]
    """Runs the families that must see the forward and the backward graph as one."""

    def __init__(self, fusion: FusionPass) -> None:
        self._fusion = fusion

    def __call__(self, graph: Graph) -> None:
        # Inductor calls this hook for inference too.
        if any(map(is_tangent, graph.find_nodes(op="placeholder"))):
            self._fusion._run(graph, Phase.JOINT)

    def uuid(self) -> str | None:
        return self._fusion._key()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _JointPass) and other._fusion == self._fusion

    def __hash__(self) -> int:
        return hash(self._fusion)


def _has_examples(graph: Graph) -> bool:
    return all("val" in node.meta for node in graph.find_nodes(op="placeholder") if node.users)


def _branches_of(graph: Graph) -> list[Graph]:
    """The graphs of its conditions and loops. One that runs under autocast has casts that it does not show."""
    owner, attributes = graph.owning_module, graph.find_nodes(op="get_attr")
    called = (node for node in attributes if all("autocast" not in str(user.target) for user in node.users))
    parts = (operator.attrgetter(node.target)(owner) for node in called) if owner is not None else ()
    return [part.graph for part in parts if isinstance(part, GraphModule)]


def installed(**settings: Any) -> contextlib.AbstractContextManager[None]:
    """Runs the passes in everything that Inductor compiles within this scope, after any pass already installed.

    That includes other threads' compilations, and the backward graph of a forward graph that was compiled here.
    """
    return _SCOPES.holding(FusionPass(**settings)._hooks())
