"""The fake tensors of a graph, and the scopes in which new ones are made."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusewright.common import private_torch, sizes
from fusewright.passes.graph import memo


class Examples:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.fake_mode = _common_fake_mode(nodes)

    @functools.cached_property
    def marked_dynamic(self) -> frozenset[Any]:
        return sizes.marked_dynamic(self.fake_mode.shape_env)

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """A scope in which fake ops add no guards, so that a kept site costs nothing. The graph is only read."""
        with self.unguarded(), memo.remembering():
            yield

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        shape_env = self.fake_mode.shape_env
        with self.tracing(), shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.fake_mode, private_torch.enable_python_dispatcher(), torch.no_grad():
            yield


def _common_fake_mode(nodes: Sequence[Node]) -> Any:
    """Tracing real tensors gives each example its own, so then they are moved to one."""
    examples = [node.meta.get("val") for node in nodes if node.op != "get_attr"]
    modes = {getattr(value, "fake_mode", None) for value in examples if isinstance(value, torch.Tensor)}
    if len(modes) == 1 and None not in modes:
        return modes.pop()

    def faked(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    symbolic = (mode for mode in modes if mode and mode.shape_env)
    with next(symbolic, None) or private_torch.FakeTensorMode() as mode:
        for node in nodes:
            if "val" in node.meta:
                node.meta["val"] = private_torch.pytree.tree_map_only(torch.Tensor, faked, node.meta["val"])
    return mode
