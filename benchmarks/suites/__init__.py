"""A suite measures its cases one by one, and lays the results out as a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.options import Options

# One case in the JSON. "contenders" holds the figures of each, and "errors" the traceback of each that failed.
Row = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    cases: Sequence[str]
    measure: Callable[[str, Sequence[str], Options], Row]  # takes a case and the contenders' names
    tabulate: Callable[[Mapping[str, Row]], str]
    default_contenders: Sequence[str]
    extra_contenders: Sequence[str] = ()  # run only when named
    on_host: bool = False  # it times the host, so nothing may run beside it

    def contenders(self, options: Options) -> Sequence[str]:
        """Those that were named. A suite with no extras is a fixed comparison, and ignores the choice."""
        if not (options.contenders and self.extra_contenders):
            return self.default_contenders
        return [name for name in options.contenders if name in (*self.default_contenders, *self.extra_contenders)]
