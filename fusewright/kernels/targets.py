"""What kind of hardware a torch device is."""

import dataclasses
import functools

import torch


@dataclasses.dataclass(frozen=True)
class Target:
    vendor: str
    device_type: str
    architecture: str


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type != "cuda" or not torch.cuda.is_available():
        return Target("generic", device.type, device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm calls its devices "cuda" too
        return Target("amd", "cuda", properties.gcnArchName.partition(":")[0])
    return Target("nvidia", "cuda", f"sm_{properties.major}{properties.minor}")
