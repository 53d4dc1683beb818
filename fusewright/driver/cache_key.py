"""What Inductor's caches must tell apart."""

import hashlib

from fusewright.common import failures, private_torch
from fusewright.common.sizes import marked_dynamic, unguardable
from fusewright.common.source_digest import source_digest
from fusewright.distributed import staging
from fusewright.driver.settings import Settings
from fusewright.kernels import tuning
from fusewright.ops.definition.registry import OUTSIDE, providers
from fusewright.passes.families import RULES
from fusewright.policy import measured
from fusewright.policy.many_queries import back_ends_are_chosen


def cache_key(settings: Settings) -> str:
    fingerprints = [provider.fingerprint() for provider in providers().values()] + staging.fingerprint()
    fingerprints += [*OUTSIDE.fingerprint(), *RULES.fingerprint(), *(repr(r.formula) for r in RULES.loaded().values())]
    fingerprints += measured.fingerprint() if settings.policy == "measured" else []
    parts = source_digest(), tuning.loaded_tables(), fingerprints, settings, _marks(), failures.is_strict()
    return hashlib.sha256(repr((parts, back_ends_are_chosen())).encode()).hexdigest()


def _marks() -> list[list[str]]:
    """Inductor's own key does not say which sizes are marked dynamic, but a cached guard on one would be an error."""
    fake_mode = getattr(private_torch.TracingContext.try_get(), "fake_mode", None)
    if fake_mode is None or fake_mode.shape_env is None:
        return []
    return [sorted(map(str, marked(fake_mode.shape_env))) for marked in (marked_dynamic, unguardable)]
