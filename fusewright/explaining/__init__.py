"""Compiles and runs a model, and reports what the passes did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.driver.backend import Backend
from fusewright.driver.fusion_pass import FusionPass
from fusewright.driver.settings import Settings
from fusewright.explaining.isolation import compiled_apart
from fusewright.explaining.preview.device import target_to_preview
from fusewright.explaining.preview.running import preview
from fusewright.explaining.recorder import Recorder
from fusewright.report import Report


def explain(model: Callable[..., Any], *, verify: bool = False, **settings: Any) -> Callable[..., Report]:
    """Returns a function that compiles `model` with these settings, calls it, and returns the report.

    Each call compiles afresh, and what you have compiled stays compiled. With `verify`, every fused op runs beside the
    nodes that it replaced, and its sites get an `error`.

    With `target="sm_90"`, the report is a preview of what that GPU would get. It needs no GPU and no weights:
    tensors on the CPU or on the meta device are taken to be on that GPU, and nothing is computed.
    """
    if not callable(model):
        raise TypeError(f"explain takes a module or a function, not {type(model).__name__}")
    if not isinstance(verify, bool):
        raise ValueError(f"verify must be True or False, not {verify!r}")
    target = settings.pop("target", None)  # the released signature ends in **settings
    Settings.parse(settings)
    if target is not None:
        gpu = target_to_preview(target)
        if verify:
            raise ValueError("a preview computes nothing, so it cannot verify; leave out verify or target")
        return lambda *args, **kwargs: preview(model, args, kwargs, gpu, FusionPass(**settings))

    def run(*args: Any, **kwargs: Any) -> Report:
        fusion, recorder = FusionPass(**settings), Recorder(model, verify=verify)
        with compiled_apart(model, Backend(fusion)) as compiled, recorder.watching(fusion):
            output = compiled(*args, **kwargs)
        return recorder.report(output)

    return run
