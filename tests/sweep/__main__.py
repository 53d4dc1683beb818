"""Run the passes over real architectures, and print how many of their labelled sites were found.

Exits with 1 if a model fails or differs from eager, or if under 95% of the sites are found.
"""

import argparse
import dataclasses
import sys
import traceback
from types import ModuleType
from typing import Any

import torch

import fusewright
from tests.sweep import SWEEP
from tests.zoo import ZOO, Entry, Sites, flatten_outputs

FAMILIES = ("rope", "glu", "adaln", "residual_gate")  # in the order of Sites
REQUIRED_SHARE = 0.95
# Bounds on |output - eager| / |eager|. In bfloat16 the two differ by design: a fused op rounds once, eager every step.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in TOLERANCES}


@dataclasses.dataclass
class Result:
    entry: Entry
    found: Sites = dataclasses.field(default_factory=Sites)
    sites: list = dataclasses.field(default_factory=list)
    graphs: int = 0
    equal: bool = False
    error: str = ""

    @property
    def matched(self) -> Sites:
        """Capped family by family, so that an extra site never makes up for a missed one."""
        return Sites(*map(min, self.found, self.entry.live))

    @property
    def extras(self) -> int:
        return sum(self.found) - sum(self.matched)


def measure(entry: Entry, dtype: torch.dtype) -> Result | None:
    """Compare one model with eager and with its labels. ``None`` if the installed library lacks it."""
    try:
        model, kwargs = entry(dtype)
    except AttributeError as error:
        if isinstance(error.obj, ModuleType) and error.obj.__name__ == entry.library:
            print(f"skipped {entry.name}: {entry.library} {error.obj.__version__} has no {error.name}", file=sys.stderr)
            return None
        raise
    torch.compiler.reset()
    with torch.no_grad():
        report = fusewright.explain(model, policy="always", codegen="none")(**kwargs)
        eager = model(**kwargs)
    found = Sites(*(report.counts.get(family, 0) for family in FAMILIES))
    tolerance = max(TOLERANCES[dtype], getattr(entry, "tolerance", 0.0))
    return Result(entry, found, list(report.sites), len(report.graphs), agree(report.output, eager, tolerance))


def agree(output: Any, eager: Any, tolerance: float) -> bool:
    ours, theirs = flatten_outputs(output), flatten_outputs(eager)
    if not ours or [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return False
    pairs = zip(ours, theirs, strict=True)
    return all((a.double() - b.double()).norm() <= tolerance * b.double().norm() for a, b in pairs)


def reasons(result: Result) -> list[str]:
    """Why the model failed, or why each of its short families is short."""
    if result.error:
        return [result.error]
    short = [family for family, n, live in zip(FAMILIES, result.found, result.entry.live, strict=True) if n < live]
    if not short:
        return []
    declined = [site for site in result.sites if site.outcome == "declined" and site.family in short]
    given = list(dict.fromkeys(f"{site.family}: {site.reason}" for site in declined))
    if miss := getattr(result.entry, "miss", ""):
        return [*given, miss]
    silent = "no reason given" if result.graphs == 1 else "graph breaks: one compiled frame may serve several sites"
    return given + [f"{family}: {silent}" for family in short if all(site.family != family for site in declined)]


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def fraction(found: int, expected: int) -> str:
    """``2/3``, or ``3/3 +1`` with a site beyond the label."""
    if found > expected:
        return f"{expected}/{expected} +{found - expected}"
    return f"{found}/{expected}" if expected else ""


def model_row(result: Result) -> str:
    entry = result.entry
    values = "error" if result.error else "equal" if result.equal else "**WRONG**"
    return row(entry.name, entry.library, *map(fraction, result.found, entry.live), values, "; ".join(reasons(result)))


def total_row(results: list[Result]) -> str:
    found = map(sum, zip(*(result.matched for result in results), strict=True))
    expected = map(sum, zip(*(result.entry.live for result in results), strict=True))
    equal = sum(result.equal for result in results)
    return row("**total**", "", *map(fraction, found, expected), fraction(equal, len(results)), "")


def sweep(entries: list[Entry], dtype: torch.dtype, verbose: bool) -> list[Result]:
    """Measure each entry and print its row at once. Only the table goes to stdout, so that it can be pasted."""
    header = ("model", "library", *FAMILIES, "values", "why sites were missed")
    print(row(*header), row(*["---"] * len(header)), sep="\n")
    results = []
    for entry in entries:
        try:
            result = measure(entry, dtype)
        except Exception as error:
            result = Result(entry, error=f"{type(error).__name__}: {error}".splitlines()[0])
            if verbose:
                traceback.print_exc()
        if result is None:
            continue
        results.append(result)
        print(model_row(result), flush=True)
        if verbose:
            for site in result.sites:
                print(f"    {site.family:14}{site.outcome:10}{site.source}  {site.reason or ''}", file=sys.stderr)
    return results


def main() -> int:
    known = ZOO | SWEEP
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="models of the sweep or the zoo (default: the sweep)")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--zoo", action="store_true", help="with no NAME, run the zoo instead of the sweep")
    parser.add_argument("--verbose", action="store_true", help="print every site and traceback, to stderr")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(known)}")

    names = args.names or (ZOO if args.zoo else SWEEP)
    results = sweep([known[name] for name in names], DTYPES[args.dtype], args.verbose)
    if not results:
        print("every model was skipped", file=sys.stderr)
        return 1

    found = sum(sum(result.matched) for result in results)
    expected = sum(sum(result.entry.live) for result in results)
    extras = sum(result.extras for result in results)
    print(total_row(results))
    print(f"\nFound {found} of {expected} model-labelled sites ({found / expected:.1%}) and {extras} extra.")
    return 0 if all(result.equal for result in results) and found / expected >= REQUIRED_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
