"""The drift suite: whether rounding errors add up over the many steps of denoising or of training."""

from benchmarks.suites import Suite
from benchmarks.suites.drift import denoising, training

CASES = {"denoising": denoising, "training": training}

SUITE = Suite(
    cases=list(CASES),
    measure=lambda case, names, options: CASES[case].measure(names, options),
    tabulate=lambda rows: "\n\n".join(CASES[case].tabulate(row) for case, row in rows.items()),
    default_contenders=("eager", "stock", "fusewright"),
    extra_contenders=("tuned", "always"),
)
