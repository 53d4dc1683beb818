"""The table of targets, and which of them a torch device is."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator

import torch

from fusewright.common.errors import UnsupportedError

_DEVICE_TYPES = {"nvidia": "cuda", "amd": "cuda", "intel": "xpu", "ascend": "npu", "kunlun": "cuda"}
_WITHOUT_COMPILERS = ("gfx940", "gfx941")  # LLVM has dropped them
_WITHOUT_FLOAT8 = ("sm_86", "sm_88")  # although their family has it


@dataclasses.dataclass(frozen=True)
class Family:
    """A listed architecture, and the settings that it shares with its unlisted relatives."""

    name: str
    vendor: str
    warp_size: int = 32
    shared_kib: int = 64  # the most that one program may ask for
    compute_units: int = 1  # of a typical card, for planning without one
    relatives: str = ""  # a pattern
    lacks: tuple[str, ...] = ()
    matmul_triton: tuple[int, int] = (0, 0)  # the first Triton that knows its matrix instructions
    pads_operands: bool = False  # a matmul's, in shared memory
    has_tensor_memory: bool = False
    float8: str | None = None  # which formats it rounds to: the Open Compute Project's, or AMD's older ones

    @property
    def shared_bytes(self) -> int:
        return self.shared_kib * 1024


FAMILIES = (
    Family("sm_80", "nvidia", 32, 163, 108, "sm_87"),
    Family("sm_89", "nvidia", 32, 99, 128, "sm_8[68]|sm_12[0-9]", float8="ocp"),
    Family("sm_90", "nvidia", 32, 227, 132, float8="ocp"),
    Family("sm_100", "nvidia", 32, 227, 148, "sm_1[01][0-9]", has_tensor_memory=True, float8="ocp"),
    Family("gfx90a", "amd", 64, 64, 104, "gfx908"),
    Family("gfx942", "amd", 64, 64, 304, float8="fnuz"),
    Family("gfx950", "amd", 64, 160, 256, "gfx95[0-9]", pads_operands=True, float8="ocp"),
    Family("gfx1100", "amd", 32, 64, 48, "gfx110[0-9]"),
    Family("gfx1151", "amd", 32, 64, 20, "gfx115[0-9]"),
    Family("gfx1201", "amd", 32, 64, 32, "gfx120[0-9]", float8="ocp"),
    Family(
        "gfx1250", "amd", 32, 320, 256, "gfx125[0-9]", ("dual_all_reduce",), (3, 7), pads_operands=True, float8="ocp"
    ),
    Family("xpu", "intel", 32, 64, 32, lacks=("dual_all_reduce",)),
    Family("ascend", "ascend", lacks=("triton", "dual_all_reduce")),
    Family("kunlun", "kunlun", lacks=("triton", "dual_all_reduce")),
)


@dataclasses.dataclass(frozen=True)
class Target:
    vendor: str
    device_type: str
    architecture: str

    @property
    def family(self) -> Family:
        """Its row of the table, or a relative's, or else cautious settings under its own name."""
        if listed := _listed_family(self.architecture):
            return listed
        warp_size = 64 if self.architecture.startswith("gfx9") else 32
        if self.architecture in _WITHOUT_COMPILERS:
            return Family(self.architecture, self.vendor, warp_size, lacks=("triton", "dual_all_reduce"))
        return Family(self.architecture, self.vendor, warp_size, lacks=() if self.vendor == "generic" else ("matmul",))

    @property
    def is_listed(self) -> bool:
        return any(family.name == self.architecture for family in FAMILIES)

    @property
    def runs_triton(self) -> bool:
        return self.device_type in ("cuda", "xpu") and "triton" not in self.family.lacks

    @property
    def runs_dual_all_reduce(self) -> bool:
        return self.vendor != "generic" and "dual_all_reduce" not in self.family.lacks

    @property
    def float8(self) -> str | None:
        return None if self.architecture in _WITHOUT_FLOAT8 else self.family.float8

    def most_programs(self, num_warps: int) -> int:
        """In one launch. HIP counts its threads in 32 bits."""
        return (2**32 - 1) // (num_warps * self.family.warp_size) if self.vendor == "amd" else 2**31 - 1

    def check_dual_all_reduce(self) -> None:
        if not self.runs_dual_all_reduce:
            raise UnsupportedError(f"the kernel does not run on {self.architecture}")

    def __str__(self) -> str:
        if self.is_listed or self.vendor == "generic":
            return self.architecture
        settings = f"{self.family.name}'s" if self.family in FAMILIES else "default"
        return f"{self.architecture} (untested, with {settings} settings)"


_ASSUMED: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)
IS_PREVIEW = contextvars.ContextVar("is_preview", default=False)  # the CPU then stays a CPU, and nothing may run


def target_of(device: torch.device) -> Target:
    if (assumed := _ASSUMED.get()) and not (device.type == "cpu" and IS_PREVIEW.get()):
        return assumed
    if device.type == "cuda" and "torch_xmlir" in sys.modules:  # Kunlun's torch poses as NVIDIA's
        return target_named("kunlun")
    return _detected(device)


def target_named(name: str) -> Target:
    """A listed target or a relative. Suffixes, as in `gfx942:sramecc+:xnack-` and `sm_90a`, are dropped."""
    architecture = re.sub(r":.*|(?<=^sm_)([0-9]+)[af]$", r"\1", name)
    if not (family := _listed_family(architecture)):
        raise UnsupportedError(f"unknown target {name!r}; choose from {', '.join(f.name for f in FAMILIES)}")
    return Target(family.vendor, _DEVICE_TYPES[family.vendor], architecture)


@contextlib.contextmanager
def assuming(target: Target) -> Iterator[None]:
    """Takes every device for `target`, so that launches can be planned for hardware that is not here."""
    token = _ASSUMED.set(target)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def compute_units(device: torch.device) -> int:
    """How many programs run side by side, at one to a unit."""
    if not _ASSUMED.get():
        if device.type == "cuda" and torch.cuda.is_available():
            return torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "xpu" and torch.xpu.is_available():
            return torch.xpu.get_device_properties(device).gpu_subslice_count
    return target_of(device).family.compute_units


def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def check_assembler(target: Target) -> None:
    """sm_110 is new in CUDA 13, and Triton 3.6 brings the assembler of CUDA 12."""
    import triton

    if target.architecture == "sm_110" and triton.knobs.nvidia.ptxas_blackwell.version.startswith("12."):
        raise UnsupportedError("sm_110 needs Triton 3.7, or CUDA 13's ptxas in TRITON_PTXAS_BLACKWELL_PATH")


def check_matmul(device: torch.device) -> None:
    """Without matrix instructions, Triton takes minutes over a matmul, and sums int8 products in float32 or fails."""
    family = target_of(device).family
    if "matmul" in family.lacks:
        raise UnsupportedError(f"{family.name} is not known to have matrix instructions that Triton can use")
    if triton_version() < family.matmul_triton:
        raise UnsupportedError(f"a matmul on {family.name} needs Triton {'.'.join(map(str, family.matmul_triton))}")


@functools.cache
def _detected(device: torch.device) -> Target:
    if name := {"xpu": "xpu", "npu": "ascend"}.get(device.type):
        return target_named(name)
    if device.type != "cuda" or not torch.cuda.is_available():
        return Target("generic", device.type, device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # ROCm calls its devices "cuda" too
        return Target("amd", "cuda", properties.gcnArchName.partition(":")[0])
    return Target("nvidia", "cuda", f"sm_{properties.major}{properties.minor}")


@functools.cache
def _listed_family(architecture: str) -> Family | None:
    related = (f for f in FAMILIES if architecture == f.name or re.fullmatch(f.relatives or f.name, architecture))
    return next(related, None)
