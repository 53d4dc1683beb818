"""Fusion passes for `torch.compile`.

The public interface is what `__all__` lists here, in `fusewright.ops` and in `fusewright.extend`. Every other module is
private.
"""

from fusewright import extend, lowerings, ops  # noqa: F401  (lowerings registers the providers)
from fusewright.comparing import Comparison, compare
from fusewright.distributed.keep_eager import keep_eager
from fusewright.driver import backend as _backend
from fusewright.driver import names as _names
from fusewright.driver.fusion_pass import FusionPass, installed
from fusewright.driver.names import backend
from fusewright.explaining import explain
from fusewright.report import Report, Site

__all__ = [
    "Comparison",
    "FusionPass",
    "Report",
    "Site",
    "backend",
    "compare",
    "explain",
    "extend",
    "installed",
    "keep_eager",
    "ops",
]

_backend.register()
_names.register()
