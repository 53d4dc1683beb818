"""Calls a model on fake tensors of a target, and reports what the passes did."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.common import private_torch
from fusewright.driver.backend import Backend
from fusewright.driver.fusion_pass import FusionPass
from fusewright.explaining.isolation import ONE_AT_A_TIME, compiled_apart
from fusewright.explaining.preview.compiling import preview_graph
from fusewright.explaining.preview.device import DEVICE, posing_as
from fusewright.explaining.preview.fakes import faked
from fusewright.explaining.recorder import Recorder
from fusewright.kernels.targets import Target
from fusewright.report import Report
from fusewright.report.sources import source_in


def preview(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: Target, fusion: FusionPass
) -> Report:
    mode, backend = private_torch.FakeTensorMode(allow_non_fake_inputs=True), Backend(fusion)
    compile_graph = functools.partial(preview_graph, target, backend)
    default_device = DEVICE if torch.get_default_device().type == "meta" else contextlib.nullcontext()
    with ONE_AT_A_TIME, posing_as(target):
        model, args, kwargs = faked((model, args, kwargs), mode)
        recorder = Recorder(model, target=target.architecture)
        with compiled_apart(model, compile_graph) as compiled, recorder.watching(fusion), default_device, mode:
            try:
                compiled(*args, **kwargs)
            except (private_torch.NeedsValue, private_torch.NeedsValuesForShape) as error:
                source = source_in(traceback.extract_tb(error.__traceback__))
                cause = f"{source} needs a tensor's values, in {error.func}, and a preview has none"
                raise ValueError(f"{cause}; preview the part of the model before or after that line") from error
    return recorder.report()
