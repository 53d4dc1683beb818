"""Compiles from cold, and notes what that cost and what it fused."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch._functorch.config
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import clear_caches


@contextmanager
def cold_compiler() -> Iterator[None]:
    """No Triton kernel comes from an earlier case or another contender. They still agree on which matmuls to pad."""
    clear_caches()
    with (
        TemporaryDirectory() as kernels,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=kernels),
        # Left until the first backward pass, that graph would be compiled while the lock on the GPU is held.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        # transformers' `kernels` sets and resets a variable in each layer, which Dynamo refuses inside a checkpoint.
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        # To spare memory, the autotuner would copy a cache or the logits from the host inside each of its timings.
        mock.patch.object(CachingAutotuner, "copy_args_to_cpu_if_needed", lambda *_, **__: {}),
    ):
        yield


@contextmanager
def compile_figures() -> Iterator[dict[str, Any]]:
    """Filled when the block ends. The seconds are the processor's, so a wait for the GPU or a core does not count."""
    figures: dict[str, Any] = {}
    logger, tally = logging.getLogger("fusewright"), _SiteTally()
    level, start = logger.level, _processor_seconds()
    logger.setLevel(logging.INFO)
    logger.addHandler(tally)
    try:
        yield figures
    finally:
        logger.removeHandler(tally)
        logger.setLevel(level)
    if graphs := counters["stats"]["unique_graphs"]:
        figures.update(compile_seconds=_processor_seconds() - start, graphs=graphs, sites=dict(tally.sites))


class _SiteTally(logging.Handler):
    """Adds up the totals that are logged for each graph."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: Counter[str] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        for count, outcome in re.findall(r"(\d+) (fused|kept|declined)", record.getMessage()):
            self.sites[outcome] += int(count)


def _processor_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
