"""Takes one of Dynamo's graphs through Inductor as on a target, as far as the passes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from fusewright.common import private_torch
from fusewright.driver import hooks
from fusewright.driver.backend import Backend
from fusewright.driver.settings import RUNS_OP_BY_OP
from fusewright.explaining.preview.device import DEVICE, STAND_INS, posing_as
from fusewright.explaining.preview.fakes import Fakes
from fusewright.kernels.targets import Target

# Nothing is stored, and no worker is started. Whether to pad a matmul is decided by timing it.
_INDUCTOR = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "compile_threads": 1, "shape_padding": False}
_AUTOGRAD = {
    "enable_autograd_cache": False,
    "force_non_lazy_backward_lowering": True,
    "graphsafe_rng_functionalization": False,  # which would hand checkpointed attention a generator of the GPU's
}


def preview_graph(
    target: Target,
    backend: Backend,
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """In place of `backend(module, inputs)`. What it returns runs the graph as it came, on the tensors that it has."""
    config = backend._inductor(mode, options).config | _INDUCTOR | {"triton.cudagraphs": False}
    hooks.warn_if_off(config)
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    traced = _copy_of(module)
    token = RUNS_OP_BY_OP.set(backend._fusion._settings.codegen == "none")
    try:
        with posing_as(target), private_torch.aot_config.patch(_AUTOGRAD):
            if not any(isinstance(own, private_torch.FakeTensor) for own in inputs):  # as in a script
                fakes = Fakes(private_torch.TracingContext.get().fake_mode)
                examples = [fakes.like(own) if isinstance(own, Tensor) else own for own in examples]
                move_to_the_gpu(traced)
            private_torch.compile_fx_module.compile_fx(traced, examples, _as_far_as_the_passes, config)
    finally:
        RUNS_OP_BY_OP.reset(token)
    return module.forward


def move_to_the_gpu(module: GraphModule) -> None:
    """Replaces the devices that tracing has written into a graph."""

    def moved(argument: Any) -> Any:
        if isinstance(argument, torch.device) and argument.type in STAND_INS:
            return DEVICE
        return DEVICE.type if isinstance(argument, str) and argument in STAND_INS else argument

    for part in (own for own in module.modules() if isinstance(own, GraphModule)):
        for node in part.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        part.recompile()


def _copy_of(module: GraphModule) -> GraphModule:
    """With graphs of its own, and with what Dynamo has noted on it, such as which inputs are parameters."""
    twin = GraphModule(module, copy.deepcopy(module.graph))
    for node, original in zip(twin.graph.nodes, module.graph.nodes, strict=True):
        vars(node).update({name: own for name, own in vars(original).items() if name not in vars(node)})
    vars(twin).update({name: own for name, own in vars(module).items() if name not in {*vars(twin), "forward"}})
    twin.meta.update(module.meta)
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy_of(child))
    return twin


class _PassesDone(BaseException):
    """Not an `Exception`, which Inductor would log as its own failure."""


def _as_far_as_the_passes(module: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Inductor's own steps run until its hook, so the passes see what they would see before code is generated."""

    def stop(graph: Graph) -> None:
        if graph.owning_module is module:  # its subgraphs come first
            raise _PassesDone

    if private_torch.inductor_config.use_post_grad_passes:
        try:
            with private_torch.inductor_config.patch(hooks.with_passes({}, {hooks.POST_GRAD: stop})):
                private_torch.compile_fx_module.compile_fx_inner(module, inputs, **options)
        except _PassesDone:
            pass
    return private_torch.make_boxed_func(module.forward)
