"""What `compare()` returns."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from fusewright.comparing import text
from fusewright.comparing.figures import Figures

VERSION = 1  # rises when a key is removed or changes its meaning, but not for a new key


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Figures):
    """Stock `torch.compile` against fusewright, on one call of one model. Print it."""

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The comparison as JSON, which is also written to `path` if there is one."""
        content = document(entry(self))
        if path is not None:
            Path(path).write_text(content, encoding="ascii")
        return content

    def __repr__(self) -> str:
        return text.document(self)


def entry(comparison: Comparison) -> dict[str, Any]:
    content = dataclasses.asdict(comparison)
    for side in (content["stock"], content["fusewright"]):
        side["errors"] = {what: error if math.isfinite(error) else None for what, error in side["errors"].items()}
    return content


def document(content: dict[str, Any]) -> str:
    versioned = {"format_version": VERSION, "torch": torch.__version__, **content}
    return json.dumps(versioned, indent=2, allow_nan=False) + "\n"
