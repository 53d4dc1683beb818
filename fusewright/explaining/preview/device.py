"""What torch must believe for fake tensors of an absent GPU to trace as real ones would."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from fusewright.common import private_torch
from fusewright.common.errors import UnsupportedError
from fusewright.explaining.preview import attention, backward
from fusewright.kernels import targets
from fusewright.kernels.targets import Target

DEVICE = torch.device("cuda", 0)  # ROCm calls its devices "cuda" too
STAND_INS = ("cpu", "meta")  # the devices that are taken for it
_VENDORS = ("nvidia", "amd")
_CUDA, _META = 1, 14  # in c10::DeviceType


def target_to_preview(name: Any) -> Target:
    known = ", ".join(family.name for family in targets.FAMILIES if family.vendor in _VENDORS)
    try:
        target = targets.target_named(name) if isinstance(name, str) else None
    except UnsupportedError:
        target = None
    if target is None:
        raise ValueError(f"unknown target {name!r}; choose from {known}")
    if target.vendor not in _VENDORS:
        raise ValueError(f"there is no preview for {name}, whose graphs only its own torch traces; choose from {known}")
    return target


@contextlib.contextmanager
def posing_as(target: Target) -> Iterator[None]:
    with contextlib.ExitStack() as scope:
        scope.enter_context(targets.assuming(target))
        scope.callback(targets.IS_PREVIEW.reset, targets.IS_PREVIEW.set(True))
        scope.enter_context(_with_a_device_guard())
        scope.enter_context(attention.chosen_as_on(target))
        scope.enter_context(backward.without_the_engine())
        scope.enter_context(_with_constants_on_the_host())
        if not torch.cuda.is_available():
            scope.enter_context(_answering_for(target))
        if torch.is_autocast_enabled("cpu"):
            scope.enter_context(torch.autocast(DEVICE.type, torch.get_autocast_dtype("cpu")))
            scope.enter_context(torch.autocast("cpu", enabled=False))
        yield


@dataclasses.dataclass(frozen=True)
class _PreviewedCard:
    """What a target says of its cards. They differ in their memory's speed, and 0 stands for unknown."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    warp_size: int
    is_integrated: int = 0
    memory_clock_rate: int = 0
    memory_bus_width: int = 0


@contextlib.contextmanager
def _answering_for(target: Target) -> Iterator[None]:
    """What autocast and models ask about the card. `is_available` stays false, since torch remembers what follows."""
    name, digits = target.architecture, target.architecture.removeprefix("sm_")
    capability = divmod(int(digits), 10) if target.vendor == "nvidia" else (int(digits[3:-2]), int(digits[-2]))
    card = _PreviewedCard(name, *capability, target.family.compute_units, target.family.warp_size)
    private_torch.dynamo_rules()  # which are built once, and must hold torch's own functions
    with (
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: 0,
            get_device_capability=lambda device=None: capability,
            get_device_name=lambda device=None: name,
            get_device_properties=lambda device=None: card,
            get_rng_state=lambda device=None: torch.empty(0, dtype=torch.uint8),
            is_bf16_supported=lambda including_emulation=True: True,
        ),
        mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
    ):
        yield


@contextlib.contextmanager
def _with_a_device_guard() -> Iterator[None]:
    """Indexing and autograd switch to a tensor's device through a guard, and a build without CUDA has none for it.

    It borrows the meta device's, which does nothing. Python has no other way to that table.
    """
    if torch.backends.cuda.is_built():
        yield
        return
    guards = None
    with contextlib.suppress(StopIteration, OSError, ValueError):
        library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
        guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, private_torch.DEVICE_GUARDS)
    if guards is None or not guards[_META]:
        raise UnsupportedError("this build of torch cannot trace for a GPU; a CUDA build can, with no GPU")
    before, guards[_CUDA] = guards[_CUDA], guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = before


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        moved = private_torch.pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*moved[0], **moved[1])


@contextlib.contextmanager
def _with_constants_on_the_host() -> Iterator[None]:
    """Tracing and Inductor really compute with one-element constants, and would do so on their device."""
    for_real = private_torch.proxy_tensor.unset_fake_temporarily

    @contextlib.contextmanager
    def for_real_on_the_host() -> Iterator[Any]:
        with for_real() as fake_mode, _OnTheHost():
            yield fake_mode

    class Folder(private_torch.ConstantFolder):  # type: ignore[name-defined]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            with _OnTheHost():
                super().__init__(*args, **kwargs)

        def run(self) -> Any:
            with _OnTheHost():
                return super().run()

    with (
        mock.patch.object(private_torch.proxy_tensor, "unset_fake_temporarily", for_real_on_the_host),
        mock.patch.object(private_torch.joint_graph, "UniformValueConstantFolder", Folder),
    ):
        yield
