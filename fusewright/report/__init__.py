"""What the passes found and did."""

from fusewright.report.model import GraphPair, Report, Site
from fusewright.report.sources import source_of

__all__ = ["GraphPair", "Report", "Site", "source_of"]
