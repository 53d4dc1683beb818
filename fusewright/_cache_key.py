"""What Inductor's caches must tell apart."""

import functools
import hashlib
from pathlib import Path

from fusewright import _staging
from fusewright._rules import RULES
from fusewright._settings import Settings
from fusewright.kernels import tuning
from fusewright.lowerings.registry import OUTSIDE, providers


def cache_key(settings: Settings) -> str:
    fingerprints = [provider.fingerprint() for provider in providers().values()] + _staging.fingerprint()
    fingerprints += [*OUTSIDE.fingerprint(), *RULES.fingerprint(), *(repr(r.formula) for r in RULES.loaded().values())]
    return hashlib.sha256(repr((_source_digest(), tuning.loaded_tables(), fingerprints, settings)).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    package, digest = Path(__file__).parent, hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.hip")]):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()
