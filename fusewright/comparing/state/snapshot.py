"""The state of a model and its arguments at one moment."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from fusewright.comparing.state.memory import Memory
from fusewright.comparing.state.places import Draws, Place
from fusewright.comparing.state.reach import reach_of


class Snapshot:
    """As a context manager, it leaves the state as it found it."""

    def __init__(self, *roots: Any) -> None:
        self.reach = reach_of(*roots)
        self.memory = Memory(self.reach.tensors)
        self._places = [*self.reach.places, *_global_generators()]
        self._changing: dict[Place, None] = {}

    def notice_changes(self) -> None:
        """Looks at everything after a call, so that `rewind` need not."""
        self._changing |= dict.fromkeys(place for place in self._places if place.has_changed())
        self.memory.notice_writes()

    def rewind(self) -> None:
        """Undoes a call that changed no more than those that were noticed."""
        self._rewind_places()
        self.memory.restore()

    def light_rewind(self) -> Callable[[], None]:
        """What undoes the last call, and each exact repeat of it, with little traffic to memory."""
        repairs = self.memory.repairs()

        def rewind() -> None:
            self._rewind_places()
            for repair in repairs:
                repair()

        return rewind

    def restore(self) -> None:
        self.notice_changes()
        self.rewind()

    @property
    def draws_random_numbers(self) -> bool:
        return any(isinstance(place, Draws) for place in self._changing)

    def _rewind_places(self) -> None:
        for place in self._changing:
            if place.has_changed():
                place.restore()

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.restore()
        except KeyboardInterrupt:  # a second one must not leave the model half restored
            self.restore()
            raise


def _global_generators() -> list[Draws]:
    generators = [Draws(torch.get_rng_state, torch.set_rng_state), Draws(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        generators.append(Draws(numpy.get_state, numpy.set_state))
    if accelerator := torch.accelerator.current_accelerator():
        module = torch.get_device_module(accelerator)
        for index in range(module.device_count() if getattr(module, "is_initialized", bool)() else 0):
            get, put = (functools.partial(each, device=index) for each in (module.get_rng_state, module.set_rng_state))
            generators.append(Draws(get, put))
    return generators
