"""The work that is compared: one call, and the backward pass that would follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.common import private_torch
from fusewright.comparing.errors import Values, tensors_in
from fusewright.comparing.state.memory import Watch
from fusewright.comparing.state.places import gradient_of
from fusewright.comparing.state.snapshot import Snapshot


class Step:
    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.model = model
        self.args = tuple(map(_cut_from_its_graph, args))
        self.kwargs = {name: _cut_from_its_graph(value) for name, value in kwargs.items()}
        self.has_backward = self.records_unused_graph = False
        self._roots: dict[str, Tensor] = {}  # outputs by their path, to the gradients that they are given
        self._leaves: list[Tensor] = []

    def run_eagerly(self, state: Snapshot) -> tuple[Values, set[torch.device]]:
        """The first run, which shows what the step writes, what it differentiates and where it runs."""
        self._state = state
        with torch.compiler.set_stance("force_eager"), Watch(state.memory) as watch:
            output = self.model(*self.args, **self.kwargs)
            if not watch.ran_backward:
                self._plan_backward(tensors_in(output, state.reach.objects))
            gradients = self._backward(self._roots_in(output))
        self.has_backward = watch.ran_backward
        state.notice_changes()
        self._written = [x for x in state.reach.tensors if state.memory.is_written(x)]
        return self._values(output, gradients), watch.devices

    def run(self, forward: Callable[..., Any]) -> None:
        # Only the roots outlive the call, since the logits beside a loss can take gigabytes.
        self._backward(self._roots_in(forward(*self.args, **self.kwargs)))

    def run_for_values(self, forward: Callable[..., Any]) -> Values:
        output = forward(*self.args, **self.kwargs)
        return self._values(output, self._backward(self._roots_in(output)))

    def _plan_backward(self, outputs: Mapping[str, Tensor]) -> None:
        if not (roots := {path: x for path, x in outputs.items() if x.grad_fn is not None}):
            return
        inputs = private_torch.pytree.tree_leaves((self.args, self.kwargs))
        module = getattr(self.model, "__self__", self.model)
        is_evaluating = isinstance(module, nn.Module) and not module.training
        if is_evaluating and not any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            self.records_unused_graph = True
            return
        losses = [path for path, x in roots.items() if path.endswith(".loss") or (path == ".0" and x.ndim == 0)]
        roots = {path: roots[path] for path in losses[:1] or roots}
        self._leaves = _leaves_of(list(roots.values()), self._state.reach.tensors)
        # Ones would cancel in a norm's or a softmax's gradient. The user's generators are left alone.
        generator = torch.Generator().manual_seed(0)
        for path, x in roots.items():
            given = torch.randn(x.shape, generator=generator, device="cpu") if x.ndim else torch.ones(())
            self._roots[path] = torch.empty_like(x).copy_(given)

    def _roots_in(self, output: Any) -> list[Tensor]:
        outputs = tensors_in(output, self._state.reach.objects) if self._roots else {}
        return [outputs[path] for path in self._roots]

    def _backward(self, roots: list[Tensor]) -> Sequence[Tensor | None]:
        if not roots:
            return ()
        with private_torch.without_autocast():
            return torch.autograd.grad(roots, self._leaves, list(self._roots.values()), allow_unused=True)

    def _values(self, output: Any, gradients: Sequence[Tensor | None]) -> Values:
        reach = self._state.reach
        if self.has_backward and not self._roots:
            gradients = [gradient_of(x) for x in reach.tensors]
        return {
            "output": tensors_in(output, reach.objects),
            "gradients": {str(place): x for place, x in enumerate(gradients) if x is not None},
            "state": {str(place): x for place, x in enumerate(self._written) if x.is_floating_point()},
        }


def _cut_from_its_graph(value: Any) -> Any:
    """A backward pass through an input would free the graph that the user still needs."""
    if isinstance(value, Tensor):
        return value if value.is_leaf else value.detach().requires_grad_()
    if type(value) in (tuple, list, dict):
        parts = list(value.values() if isinstance(value, dict) else value)
        cut = [_cut_from_its_graph(part) for part in parts]
        if any(new is not old for new, old in zip(cut, parts, strict=True)):
            return dict(zip(value, cut, strict=True)) if isinstance(value, dict) else type(value)(cut)
    return value


def _leaves_of(roots: Sequence[Tensor], older: Sequence[Tensor]) -> list[Tensor]:
    users_graph = {x.grad_fn for x in older if x.grad_fn is not None}
    seen: dict[Any, None] = {}
    waiting: list[Any] = [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) in users_graph:
            raise ValueError(
                "the model or its cache holds a tensor from an earlier call's autograd graph, which a backward pass "
                "would free; detach it, or compare under torch.no_grad()"
            )
        if node is not None and node not in seen:
            seen[node] = None
            waiting += (earlier for earlier, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]
