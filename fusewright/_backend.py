"""The passes as a `torch.compile` backend."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusewright import _torch
from fusewright._pass import HOOK, FusionPass, after

NAME = "fusewright"


class Backend:
    """Equal backends share Dynamo's compiled code."""

    def __init__(self, fusion: FusionPass) -> None:
        self.__name__ = NAME
        self._fusion = fusion

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        config = _torch.CompileOptions(mode, options, None).config
        config[HOOK] = after(config.get(HOOK, getattr(_torch.inductor_config, HOOK)), self._fusion)
        if self._fusion._settings.codegen == "inductor":
            return _torch.compile_fx(module, inputs, config_patches=config)
        # AOTAutograd's cache would answer with an earlier Inductor compile, and never call ours.
        with _torch.aot_config.patch(enable_autograd_cache=False):
            return _torch.compile_fx(module, inputs, inner_compile=_without_codegen, config_patches=config)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        _torch.reset_cudagraph_trees()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and other._fusion == self._fusion

    def __hash__(self) -> int:
        return hash(self._fusion)


def _without_codegen(module: GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Runs Inductor's hook on the graph that Inductor would give it, and then runs that graph op by op."""
    _torch.view_to_reshape(module)
    hook = getattr(_torch.inductor_config, HOOK)
    for submodule in reversed([m for m in module.modules() if isinstance(m, GraphModule)]):
        for graph_pass in hook if isinstance(hook, list) else [hook]:
            graph_pass(submodule.graph)
        submodule.recompile()
    return _torch.make_boxed_func(module.forward)


def backend(**settings: Any) -> Callable[..., Any]:
    """A backend for `torch.compile` with these settings. `backend="fusewright"` is `backend()`."""
    return Backend(FusionPass(**settings))


DEFAULT = backend()


def register_unless_installed() -> None:
    """Makes the name work from a checkout too, where there is no entry point."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        _torch.dynamo.register_backend(DEFAULT, name=NAME)
