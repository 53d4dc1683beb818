"""Markdown tables."""

from collections.abc import Mapping, Sequence
from typing import Any

NOTABLE_SPREAD = 0.01


def markdown(lines: Sequence[Mapping[str, str]]) -> str:
    """A table with a column for every key that any line fills."""
    keys = dict.fromkeys(key for line in lines for key in line)
    columns = [key for key in keys if any(line.get(key) for line in lines)]
    body = [[line.get(column, "") for column in columns] for line in lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *body))


def number(value: float) -> str:
    decimals = 0 if value >= 1000 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f}"


def timing(result: Mapping[str, Any]) -> str:
    spread = f" ±{result['spread']:.0%}" if result["spread"] >= NOTABLE_SPREAD else ""
    return number(result["us"]) + spread


def ratio(results: Mapping[str, Mapping[str, Any]], above: str, below: str, key: str = "us") -> str:
    """Empty where either contender did not run."""
    return f"{results[above][key] / results[below][key]:.3f}" if above in results and below in results else ""


def sites_fused(sites: Mapping[str, int]) -> str:
    """Empty for a contender that looks for none."""
    return f"{sites.get('fused', 0)} of {sum(sites.values())}" if sites else ""
