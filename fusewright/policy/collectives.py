"""Whether a collective site is rewritten.

Ranks compile without talking to each other, and must still end up in the same collectives. So a choice depends only
on what they share: the settings, the staging, dtypes and sizes.
"""

from __future__ import annotations

import torch

from fusewright.common.sizes import Size, can_guard_on
from fusewright.distributed.staging import staging_for
from fusewright.kernels.hip.epilogue import why_not_in_kernel
from fusewright.passes.collectives.collective import Choice, Collective
from fusewright.passes.collectives.reduction import Reduction
from fusewright.passes.graph.values import example

_NO_PROMISE = "pass equal_splits=True if splits that are equal on one rank are equal on all; or use keep_eager"
_NO_GUARD = "its size cannot be guarded on, and might be too large for the kernel"
_NO_STAGING = "the kernel needs peer memory: make a fusewright.ops.Staging on every rank before compiling"


def choose(site: Collective, always: bool, provider: str | None, equal_splits: bool) -> Choice:
    if isinstance(site, Reduction):
        return _for_reduction(site, always, provider)
    return Choice("reference", None if equal_splits else _NO_PROMISE)


def _for_reduction(site: Reduction, always: bool, provider: str | None) -> Choice:
    """The tails may differ between ranks, so they never decide whether the kernel runs."""
    if provider == "reference":
        return Choice("reference", None if always else "the reference is slower than Inductor's code")
    if (staging := staging_for(site.group_name)) is None:
        return Choice("reference") if always else Choice(None, _NO_STAGING)

    inputs = example(site.inputs)
    objection = staging._why_never(inputs, site.op)
    symbolic = [x.numel() for x in inputs if isinstance(x.numel(), torch.SymInt)]
    # Example sizes can differ between ranks that compiled at different calls. So either the question is left to the
    # op, or asking it adds a guard, which makes the answer hold for every size that this graph serves.
    if not objection and not (symbolic and (always or any(map(_cannot_guard, symbolic)))):
        objection = staging._why_not_at_this_size(inputs)
        slow_tails = None if objection or always else why_not_in_kernel(inputs, site.widths)
    else:
        slow_tails = None if always else _NO_GUARD
        objection = objection or (slow_tails if len(inputs) == 1 else None)  # its fallback would save no `cat`
    if objection:
        return Choice("reference") if always else Choice(None, objection)
    return Choice("hip", staging=staging._name, leaves_tails=slow_tails)


def _cannot_guard(size: Size) -> bool:
    return not can_guard_on(size) or size.node.shape_env.frozen
