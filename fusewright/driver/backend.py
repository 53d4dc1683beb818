"""The passes as a `torch.compile` backend."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusewright.common import private_torch
from fusewright.driver import hooks
from fusewright.driver.fusion_pass import FusionPass
from fusewright.driver.settings import RUNS_OP_BY_OP

NAME = "fusewright"


class Inductor(private_torch.CompileOptions):  # type: ignore[name-defined]
    """Stock's own way in, which a device's plug-in such as torch_npu wraps to set Inductor up."""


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
        inductor = self._inductor(mode, options)
        if self._fusion._settings.codegen == "inductor":
            hooks.warn_if_off(inductor.config)
            return inductor(module, inputs)
        # AOTAutograd's cache would answer with an earlier Inductor compile, and never call ours.
        with private_torch.aot_config.patch(enable_autograd_cache=False):
            token = RUNS_OP_BY_OP.set(True)
            try:
                return private_torch.compile_fx_module.compile_fx(module, inputs, _without_codegen, inductor.config)
            finally:
                RUNS_OP_BY_OP.reset(token)

    def get_compiler_config(self, mode: str | None = None, options: dict[str, Any] | None = None) -> dict[str, Any]:
        return self._inductor(mode, options).get_compiler_config()

    def _inductor(self, mode: str | None, options: dict[str, Any] | None) -> Inductor:
        inductor = Inductor(mode, options, None)
        inductor.config = hooks.with_passes(inductor.config, self._fusion._hooks())
        return inductor

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        private_torch.reset_cudagraph_trees()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and other._fusion == self._fusion

    def __hash__(self) -> int:
        return hash(self._fusion)


def _without_codegen(
    module: GraphModule, inputs: Sequence[Any], is_inference: bool = False, **_: Any
) -> Callable[..., Any]:
    """Runs Inductor's hook on the graph that Inductor would give it, and then runs that graph op by op."""
    private_torch.view_to_reshape(module)
    for submodule in reversed([m for m in module.modules() if isinstance(m, GraphModule)]):
        hooks.run(submodule.graph, is_inference)
        submodule.recompile()
    return private_torch.make_boxed_func(module.forward)


DEFAULT = Backend(FusionPass())


def register() -> None:
    """Makes the name work from a checkout too, where there is no entry point, and `get_compiler_config()` answer."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=NAME):
        private_torch.dynamo.register_backend(DEFAULT, name=NAME)
    if not hasattr(private_torch.BackendWrapper, "get_compiler_config"):
        private_torch.BackendWrapper.get_compiler_config = property(_config_getter)


def _config_getter(wrapper: Any) -> Callable[[], dict[str, Any]]:
    """Dynamo asks the wrapper that torch puts around a backend. For any other backend it still lacks the method."""
    if not isinstance(wrapper.compiler_fn, Backend):
        raise AttributeError("get_compiler_config")
    return functools.partial(wrapper.compiler_fn.get_compiler_config, **wrapper.kwargs)
