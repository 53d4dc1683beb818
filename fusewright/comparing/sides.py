"""The two compilers: stock Inductor and fusewright, alike in all but the passes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, GraphModule

from fusewright.common import private_torch
from fusewright.driver import fusion_pass, hooks
from fusewright.driver.backend import Backend, Inductor
from fusewright.driver.fusion_pass import FusionPass
from fusewright.driver.settings import Settings
from fusewright.explaining.isolation import compiled_apart
from fusewright.passes.attention.flex import INLINED
from fusewright.passes.sites.family import Phase
from fusewright.report import Site

STOCK, OURS = "stock", "fusewright"
# A cached graph would take no time to compile, and no pass would see it.
_UNCACHED = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


@dataclasses.dataclass(frozen=True)
class Setup:
    """Our settings, and the arguments of `torch.compile` that both sides get."""

    settings: Settings
    mode: str | None = None
    options: Mapping[str, Any] | None = None
    dynamic: bool | None = None
    fullgraph: bool = False

    def __post_init__(self) -> None:
        if self.mode is not None and self.options is not None:
            raise ValueError("give mode or options, but not both, as for torch.compile")
        if self.options is not None and not isinstance(self.options, Mapping):
            raise ValueError(f"options must be a dict of Inductor's options, not {self.options!r}")
        if not isinstance(self.dynamic, bool | None):
            raise ValueError(f"dynamic must be True, False or None, not {self.dynamic!r}")
        if not isinstance(self.fullgraph, bool):
            raise ValueError(f"fullgraph must be True or False, not {self.fullgraph!r}")
        try:
            self.inductor_options()
        except RuntimeError as error:  # after an unknown option, torch lists several hundred
            raise ValueError(str(error).partition(", known options")[0]) from None

    def inductor_options(self) -> dict[str, Any]:
        options = {name: value for name, value in (self.options or {}).items() if name != "guard_filter_fn"}
        return dict(Inductor(self.mode, options, self.dynamic).config)

    @property
    def uses_cuda_graphs(self) -> bool:
        return bool(self.inductor_options().get("triton.cudagraphs", private_torch.inductor_config.triton.cudagraphs))


class _CountingPass(FusionPass):
    def __init__(self, settings: Settings) -> None:
        self._settings, self.fused = settings, 0

    def _run(self, graph: Graph, phase: Phase = Phase.SPLIT) -> list[Site]:
        is_part_of_a_site = INLINED in next(iter(graph.nodes)).meta
        sites = super()._run(graph, phase)
        self.fused += 0 if is_part_of_a_site else sum(site.outcome == "fused" for site in sites)
        return sites

    def _key(self) -> None:
        return None


class Compiler:
    """A backend that equals no other, so Dynamo never gives it another's code."""

    def __init__(self, name: str, setup: Setup) -> None:
        self.__name__, self._setup, self.graphs = name, setup, 0
        settings = setup.settings if name == OURS else dataclasses.replace(setup.settings, families=())
        self._passes = _CountingPass(settings)
        options = setup.inductor_options()
        self._options = options | _without_ours(options) | _UNCACHED

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        with private_torch.aot_config.patch(enable_autograd_cache=False):
            if self.__name__ == STOCK and self._setup.settings.codegen == "inductor":
                return Inductor(None, self._options, self._setup.dynamic)(module, inputs)
            return Backend(self._passes)(module, inputs, options=self._options)

    @property
    def sites_fused(self) -> int:
        return self._passes.fused

    @contextlib.contextmanager
    def compiled(self, model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        setup = self._setup
        for_dynamo = {name: value for name, value in (setup.options or {}).items() if name == "guard_filter_fn"}
        with compiled_apart(model, self, dynamic=setup.dynamic, fullgraph=setup.fullgraph, options=for_dynamo) as call:
            yield call


def has_graph_breaks() -> bool:
    """Whether the side that was compiled last made Dynamo enter more frames than the outermost and torch's own."""
    entered = filter(None, (reference() for reference in private_torch.convert_frame.input_codes.seen))
    return sum(not Path(code.co_filename).is_relative_to(Path(torch.__file__).parent) for code in entered) > 1


def reopen_frames() -> None:
    """Dynamo closes a frame that reached `recompile_limit`, and the next side would then run all of it eagerly."""
    frames = private_torch.eval_frame
    as_usual = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    for reference in private_torch.convert_frame.input_codes.seen:
        if code := reference():
            frames.set_code_exec_strategy(code, as_usual)


def start_up(setup: Setup, device: torch.device) -> None:
    """A process's first compilation takes seconds longer, which neither side should be charged."""
    with Compiler(STOCK, Setup(setup.settings)).compiled(torch.neg) as negate:
        negate(torch.ones(1, device=device))


def passes_in_use(options: Mapping[str, Any]) -> list[FusionPass]:
    """Ours, among those that Inductor would run under these options."""
    return [each for each in hooks._passes_in(hooks._option(options, hooks.POST_GRAD)) if isinstance(each, FusionPass)]


@contextlib.contextmanager
def uninstalled() -> Iterator[None]:
    """Inside `installed()`, stock would run our passes too."""
    with mock.patch.dict(fusion_pass._SCOPES._open, clear=True), private_torch.inductor_config.patch(_without_ours({})):
        yield


def _without_ours(options: Mapping[str, Any]) -> dict[str, Any]:
    def others(hook: str) -> list[Any]:
        present = hooks._passes_in(hooks._option(options, hook))
        return [each for each in present if not isinstance(each, FusionPass | fusion_pass._JointPass)]

    return {hook: hooks._joined(others(hook)) for hook in (hooks.POST_GRAD, hooks.JOINT)}
