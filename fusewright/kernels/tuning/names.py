"""Which table a file's name means."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

GEMM = "GEMM-A8W8"  # AITER's name, so that its tables load as they are
POINTWISE = "glu"  # for any kernel with no reduction whose stages name no other
ATTENTION = "decode_attention"
MATMULS = (GEMM, "linear_glu", "linears")
KERNELS = ("rope", "norm_rope", "adaln", "residual_adaln", "glu", "residual_gate", "quantize", ATTENTION, *MATMULS)
_FOR_CHAINS = ("norm_rope", "rope", "residual_adaln", "adaln", "quantize", "glu", "residual_gate")
_MOST_SPECIFIC_FIRST = (*MATMULS, ATTENTION, *_FOR_CHAINS)
AITER_FOLDER = "triton/gemm/gemm_a8w8"  # under a folder for each architecture, in AITER's nested layout

_RULE = f"the name must be <architecture>-<kernel>.json, for a kernel in {', '.join(KERNELS)}"
_ARCHITECTURE = r"sm-?(?P<sm>[0-9]+)[af]?|(?P<other>gfx[0-9a-f]+|xpu|cpu)(:[a-z]+\+?|-(?=:))*"
_NAME = re.compile(rf"(?P<start>({_ARCHITECTURE})-)?(?P<kernel>.*?)(-n=(?P<n>[0-9]+)-k=(?P<k>[0-9]+))?")
_SUFFIXES = re.compile(r"(\s*\.(json|txt))*\s*$", re.IGNORECASE)
_AITER_NAME = re.compile(r"(gfx\w+|MI[0-9]+X)-[A-Z]")
_AITER_GEMM = re.compile(r"gemm-a(fp)?(4|8|16)w(fp)?(4|8|16)\b")  # of any precision, which is no typo


class NotOursError(ValueError):
    """The file is no table of ours, and no misspelling of one."""


def most_specific(tables: Iterable[str | None]) -> str:
    """The table for a kernel whose stages name these."""
    named = set(tables)
    return next((table for table in _MOST_SPECIFIC_FIRST if table in named), POINTWISE)


def file_name(architecture: str, kernel: str, shape: tuple[int, int] | None = None) -> str:
    suffix = "" if shape is None else f"-N={shape[0]}-K={shape[1]}"
    return f"{architecture}-{kernel}{suffix}.json"


def may_be_a_table(path: Path) -> bool:
    """A README is not, and nor is an editor's hidden file."""
    name = _parsed(path)
    is_named_so = ".json" in path.name.lower() or bool(name["start"] and name["kernel"].partition(".")[0] in _KERNELS)
    return is_named_so and not path.name.startswith(".") and not path.is_dir()


def meaning(path: Path) -> tuple[str, str, tuple[int, int] | None]:
    """The architecture, the kernel and any shape. Case, spaces, `-` for `_` and an added `.txt` do not count."""
    name = _parsed(path)
    architecture = f"sm_{name['sm']}" if name["sm"] else name["other"]
    kernel, shape = _KERNELS.get(name["kernel"]), (int(name["n"]), int(name["k"])) if name["n"] else None
    if architecture and kernel and (shape is None or kernel == GEMM):
        return architecture, kernel, shape
    if kernel and architecture:
        raise NotOursError(f"only {GEMM} has tables for one shape")
    if "." in name["kernel"]:
        raise NotOursError("a table's name ends in .json")
    if path.stem.partition("-")[2] in KERNELS:
        raise NotOursError("a table's name starts with an architecture, such as sm_90 or gfx942")
    if difflib.get_close_matches(name["kernel"], _KERNELS, cutoff=0.8) and not _AITER_GEMM.search(name["kernel"]):
        raise ValueError(_RULE)
    raise NotOursError("they are for AITER's other kernels" if _AITER_NAME.match(path.name) else _RULE)


def _parsed(path: Path) -> re.Match[str]:
    stem = _SUFFIXES.sub("", path.name)
    if path.parent.match(f"*/{AITER_FOLDER}"):
        stem = f"{path.parents[3].name}-{stem.replace('DEFAULT', GEMM)}"
    name = _NAME.fullmatch(_folded(stem))
    assert name  # the kernel's part takes any text
    return name


def _folded(text: str) -> str:
    return re.sub(r"[-–\s_]+", "-", text.strip().lower())


_KERNELS = {_folded(kernel): kernel for kernel in KERNELS}
