"""A backend with settings as a string, such as "fusewright?skip=glu", so that a configuration can save it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode

from fusewright.common import private_torch
from fusewright.driver.backend import NAME, Backend
from fusewright.driver.fusion_pass import FusionPass
from fusewright.driver.settings import Settings
from fusewright.passes import families

_PREFIX = f"{NAME}?"
_FLAGS = {"True": True, "False": False}


class NamedBackend(str):
    """A backend that is also its own name. JSON writes the name, and `torch.compile` takes either."""

    def __new__(cls, name: str) -> NamedBackend:
        self = super().__new__(cls, name)
        self.__name__, self._backend = NAME, Backend(FusionPass(**_settings_in(name)))
        # Dynamo's other ways in look any string up.
        if name not in (NAME, *private_torch.dynamo.list_backends(exclude_tags=())):
            private_torch.dynamo.register_backend(self._backend, name=str(name), tags=("experimental",))
        return self

    __name__: str
    _backend: Backend

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._backend(*args, **kwargs)

    def get_compiler_config(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._backend.get_compiler_config(*args, **kwargs)

    def reset(self) -> None:
        self._backend.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedBackend, (str(self),)


def backend(**settings: Any) -> Callable[..., Any]:
    """A backend for `torch.compile` with these settings. `backend="fusewright"` is `backend()`.

    It is also a string that names them, so a configuration that holds it can be saved as JSON and loaded again.
    """
    return NamedBackend(_name_of(Settings.parse(settings)))


def _name_of(settings: Settings) -> str:
    """Equal settings have one name."""
    usual, changed = Settings(), dict[str, Any]()
    if skipped := [family for family in families.names() if family not in settings.families]:
        key, listed = ("skip", skipped) if len(skipped) <= len(settings.families) else ("only", list(settings.families))
        changed[key] = ",".join(listed)
    for field in (own.name for own in dataclasses.fields(Settings) if own.name != "families"):
        if getattr(settings, field) != getattr(usual, field):
            changed[field] = getattr(settings, field)
    return _PREFIX + urlencode(changed, safe=",") if changed else NAME


def _settings_in(name: str) -> dict[str, Any]:
    def value(key: str, text: str) -> Any:
        return list(filter(None, text.split(","))) if key in ("only", "skip") else _FLAGS.get(text, text)

    return {key: value(key, text) for key, text in parse_qsl(name.partition("?")[2], keep_blank_values=True)}


def resolved(backend: Any) -> Any:
    """The `Backend` that a name with settings stands for. Anything else stays as it is."""
    if type(backend) is str and backend.startswith(_PREFIX):
        backend = NamedBackend(backend)
    return backend._backend if isinstance(backend, NamedBackend) else backend


def register() -> None:
    """Lets `torch.compile` take such a name in a process that has not made that backend."""
    wrap = private_torch.BackendWrapper.__init__

    @functools.wraps(wrap)
    def wrap_by_name(wrapper: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
        wrap(wrapper, resolved(backend), *args, **kwargs)

    private_torch.BackendWrapper.__init__ = wrap_by_name
