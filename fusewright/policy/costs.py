"""What the estimates share. The constants are rounded down from the measurements in docs/kernels.md."""

from typing import NamedTuple

import torch

from fusewright.kernels.targets import target_of

BYTES_PER_US = 4.2e6
LAUNCH_US = 1.19
VECTOR_BYTES = 16
TIMED_AGAINST_RIVALS = ("sm_90",)

NEIGHBOURS = "Inductor fuses it with its neighbours, which saves more"
UNALIGNED = "its rows are strided or unaligned, and the kernel is fast only with whole vector loads"


class Saving(NamedTuple):
    bytes: float
    launches: float

    @property
    def microseconds(self) -> float:
        return self.bytes / BYTES_PER_US + self.launches * LAUNCH_US


def has_rival_timings(device: torch.device) -> bool:
    """Tuning shows which tile is best, but not that it beats a vendor's library."""
    return target_of(device).architecture in TIMED_AGAINST_RIVALS
