"""The suite's results as Markdown. A contender that failed halfway has only some of its figures."""

from collections.abc import Mapping
from typing import Any

from benchmarks import tables
from benchmarks.suites import Row
from fusewright.timing.profiling import KINDS

CAPTION = (
    "Microseconds a step; ± is the interquartile range. Memory is what a step takes beyond its weights and inputs, "
    "but for `generate` all that is reserved. Errors are relative to float32."
)


def tabulate(rows: Mapping[str, Row]) -> str:
    lines = [
        {
            "case": "" if position else f"{case} ({row['shape']})",
            "contender": name,
            "time": tables.timing(result),
            "stock / this": tables.ratio(row["contenders"], "stock", name),
            "floor": tables.number(row["floor"]["us"]) if "floor" in row and not position else "",
            **_kernel_columns(result),
            "peak MiB": tables.number(result["peak_bytes"] / 2**20) if "peak_bytes" in result else "",
            **_compile_columns(result),
            **{f"error of {what}": f"{error:.2e}" for what, error in result.get("error", {}).items()},
        }
        for case, row in rows.items()
        for position, (name, result) in enumerate(row["contenders"].items())
    ]
    return f"{CAPTION}\n\n{tables.markdown(lines)}"


def _kernel_columns(result: Mapping[str, Any]) -> dict[str, str]:
    if "kernels" not in result:
        return {}
    parts = {kind: result[kind]["us"] for kind in KINDS}
    times = {"in kernels": sum(parts.values()), **parts}
    return {**{part: tables.number(us) for part, us in times.items()}, "launches": str(result["launches"])}


def _compile_columns(result: Mapping[str, Any]) -> dict[str, str]:
    if "graphs" not in result:
        return {}
    return {
        "compile, s": tables.number(result["compile_seconds"]),
        "graphs": str(result["graphs"]),
        "sites fused": tables.sites_fused(result["sites"]),
    }
