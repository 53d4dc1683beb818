"""What tells one version of the package from another, in a checkout too."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.rglob("*.hip")]):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()
