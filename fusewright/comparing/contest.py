"""One comparison, from the eager run to the figures."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import torch

from fusewright.comparing import errors, sides
from fusewright.comparing.figures import Ratio, Side, ratio
from fusewright.comparing.result import Comparison
from fusewright.comparing.sides import OURS, STOCK, Compiler, Setup
from fusewright.comparing.state.optimizers import optimizers_in, step_counts_moved
from fusewright.comparing.state.reach import reach_of
from fusewright.comparing.state.snapshot import Snapshot
from fusewright.comparing.step import Step
from fusewright.comparing.timer import timer_for
from fusewright.comparing.uncompiled import uncompiled
from fusewright.timing.clocks import Samples, summarise, synchronize

Progress = Callable[[str], None]

SUSPECT_ERROR, SUSPECT_FACTOR = 1e-2, 4  # our error is pointed out from this size, and this many times stock's
LONGER_COMPILE = 1.25


class IncomparableError(RuntimeError):
    """The sides cannot be given the same work."""


@dataclasses.dataclass
class _Entrant:
    compiler: Compiler
    call: Callable[[], None]
    compile_seconds: float
    errors: dict[str, float]


def run(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], setup: Setup, progress: Progress
) -> Comparison:
    with contextlib.ExitStack() as scope:
        step = Step(scope.enter_context(uncompiled(model)), args, kwargs)
        state = _snapshot(step, scope)
        scope.enter_context(sides.uninstalled())
        return _Contest(step, state, setup, scope).run(progress)


def name_of(model: Any) -> str:
    if isinstance(owner := getattr(model, "__self__", None), torch.nn.Module):
        return type(owner).__name__
    return str(getattr(model, "__name__", type(model).__name__))


class _Contest:
    def __init__(self, step: Step, state: Snapshot, setup: Setup, scope: contextlib.ExitStack) -> None:
        self._step, self._state, self._setup, self._scope = step, state, setup, scope
        self._uses_cuda_graphs = setup.uses_cuda_graphs

    def run(self, progress: Progress) -> Comparison:
        progress("1/5 running eagerly")
        expected, devices = self._run_past_an_optimizers_first_step()
        timer = self._scope.enter_context(timer_for(devices, self._state))
        sides.start_up(self._setup, devices[0])
        # Ours is first, so that the kernels which both need are built in its compile time.
        progress("2/5 compiling with fusewright")
        ours = self._enter(OURS, expected)
        sides.reopen_frames()
        progress("3/5 compiling with stock")
        entrants = {STOCK: self._enter(STOCK, expected), OURS: ours}
        calls = {name: entrant.call for name, entrant in entrants.items()}

        progress("4/5 timing in turns")
        # Inductor records its CUDA graphs in the second call. No later one allocates, and so none shows their memory.
        peaks = {name: self._warm_up(call, timer.peak_bytes) for name, call in calls.items()}
        graphs = {name: entrant.compiler.graphs for name, entrant in entrants.items()}
        samples = timer.rounds(calls, lambda: _check_not_recompiled(entrants, graphs))
        # What runs at a graph break may do anything, and a capture that fails can leave CUDA's state broken.
        can_capture = not (self._uses_cuda_graphs or self._step.has_backward or sides.has_graph_breaks())
        replays = timer.replays(calls, samples) if can_capture else None
        progress("5/5 profiling")  # last, since the profiler slows every later launch
        breakdowns, kernels = timer.breakdowns(calls)

        on_device = replays or kernels
        stock_side, our_side = (
            _side(entrants[name], samples[name], on_device and on_device[name], breakdowns.get(name), peaks[name])
            for name in (STOCK, OURS)
        )
        return Comparison(
            **vars(_ratio(samples, timer.name)),
            model=name_of(self._step.model),
            device=" and ".join(map(_describe, devices)),
            backward=self._step.has_backward,
            sites_fused=ours.compiler.sites_fused,
            on_device=_ratio(on_device, "replay" if replays else "kernels") if on_device else None,
            stock=stock_side,
            fusewright=our_side,
            notes=tuple(self._notes(devices, ours.compiler, stock_side, our_side)),
        )

    def _run_past_an_optimizers_first_step(self) -> tuple[errors.Values, list[torch.device]]:
        """That step creates its state. Dynamo would compile each repeat of it anew, and no later step is like it."""
        fresh = [own for own in optimizers_in(self._state.reach) if not own.state]
        first = self._run_eagerly()
        if not any(own.state for own in fresh):
            return first
        del first
        self._step = Step(self._step.model, self._step.args, self._step.kwargs)
        self._state = _snapshot(self._step, self._scope)
        return self._run_eagerly()

    def _run_eagerly(self) -> tuple[errors.Values, list[torch.device]]:
        values, devices = self._step.run_eagerly(self._state)
        if lost := self._state.memory.lost():
            raise IncomparableError(
                f"a kernel outside PyTorch's dispatcher wrote to a {lost[0].dtype} tensor of shape "
                f"{list(lost[0].shape)}, which was too large to copy beforehand and now holds one call's writes; "
                "declare the write with torch.library.custom_op(mutates_args=...)"
            )
        if not devices:
            raise ValueError("the call computes no tensor that has values, so there is nothing to time")
        accelerators = sorted((device for device in devices if device.type != "cpu"), key=str)
        return errors.kept(values), accelerators or list(devices)

    def _enter(self, name: str, expected: errors.Values) -> _Entrant:
        compiler = Compiler(name, self._setup)
        compiled = self._scope.enter_context(compiler.compiled(self._step.model))

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._uses_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return compiled(*args, **kwargs)

        self._state.restore()
        start = time.perf_counter()
        values = self._step.run_for_values(forward)
        synchronize()
        seconds = time.perf_counter() - start
        if not compiler.graphs:
            raise IncomparableError(
                "torch.compile made no graph of the call: it is disabled, or Dynamo skips this code"
            )
        found = errors.errors(values, expected)
        self._state.restore()
        return _Entrant(compiler, lambda: self._step.run(forward), seconds, found)

    def _warm_up(self, call: Callable[[], None], measure: Callable[[Callable[[], None]], int | None]) -> int | None:
        peak = measure(call)
        self._state.restore()
        call()
        self._state.restore()
        return peak

    def _notes(self, devices: Collection[torch.device], compiler: Compiler, stock: Side, ours: Side) -> Iterator[str]:
        if self._state.draws_random_numbers:
            yield (
                "The call draws random numbers, and Inductor's are not eager's, so the errors say little. "
                'options={"fallback_random": True} makes them the same.'
            )
        else:
            for what, error in ours.errors.items():
                if error > max(SUSPECT_ERROR, SUSPECT_FACTOR * stock.errors[what]):
                    yield f"Our error in the {what} is far above stock's. explain(verify=True) finds a wrong site."
        if ours.compile_seconds > LONGER_COMPILE * stock.compile_seconds:
            yield "fusewright compiled first, and stock reused the kernels that both need. A second run evens that out."
        if not compiler.sites_fused:
            yield "Nothing was fused, so both sides run the same code. explain() says why."
        if all(device.type == "cpu" for device in devices):
            yield "This was timed on a CPU, where fusewright has no kernels of its own. It says nothing about a GPU."
        if self._setup.settings.codegen == "none":
            yield 'Under codegen="none" both sides run op by op, so these are not the times of compiled code.'
        if self._step.records_unused_graph:
            yield "The model is in eval mode, but autograd was recording. For inference, compare under torch.no_grad()."
        if ours.matmul_us is None:
            yield "The profiler gave no kernels here, so the time is not broken down."


def _snapshot(step: Step, scope: contextlib.ExitStack) -> Snapshot:
    roots = step.model, step.args, step.kwargs
    scope.enter_context(step_counts_moved(optimizers_in(reach_of(*roots))))
    return scope.enter_context(Snapshot(*roots))


def _check_not_recompiled(entrants: Mapping[str, _Entrant], graphs: Mapping[str, int]) -> None:
    if any(entrant.compiler.graphs != graphs[name] for name, entrant in entrants.items()):
        raise IncomparableError(
            "the model was compiled again while it was timed: it depends on state that changes with each call, and "
            "that neither the model nor its arguments hold. TORCH_LOGS=recompiles names it"
        )


def _ratio(samples: Samples, clock: str) -> Ratio:
    return ratio(samples[STOCK], samples[OURS], clock)


def _side(
    entrant: _Entrant, times: list[float], on_device: Any, parts: dict[str, Any] | None, peak: int | None
) -> Side:
    summary = summarise(times)
    return Side(
        us=summary["us"],
        spread=summary["spread"],
        device_us=median(on_device) if on_device else None,
        matmul_us=parts["matmul"]["us"] if parts else None,
        attention_us=parts["attention"]["us"] if parts else None,
        rest_us=parts["glue"]["us"] if parts else None,
        launches=parts["launches"] if parts else None,
        peak_bytes=peak,
        compile_seconds=entrant.compile_seconds,
        graphs=entrant.compiler.graphs,
        errors=entrant.errors,
    )


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()})"
    return str(getattr(torch.get_device_module(device), "get_device_name", str)(device))
