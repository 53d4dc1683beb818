"""The models suite: whole models as people run them, with their time, memory, compile time and error.

`cases` lists them and `schedule` runs them. Each contender is a `contestant` in a process from `workers`, where one of
the `clocks` times it.
"""

from benchmarks.suites import Suite
from benchmarks.suites.models.cases import CASES
from benchmarks.suites.models.schedule import measure_together
from benchmarks.suites.models.table import tabulate

SUITE = Suite(
    cases=list(CASES),
    measure_together=measure_together,
    tabulate=tabulate,
    default_contenders=("stock", "fusewright", "liger"),
    extra_contenders=("eager", "tuned", "tuned-fusewright", "always", "measured"),
)
