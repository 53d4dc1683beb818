"""Runs fusewright as one of the passes of a pipeline that has Inductor's hook already."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

import fusewright

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def drop_assertions(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg):
        graph.erase_node(node)
    graph.eliminate_dead_code()


class Pipeline(CustomGraphPass):
    def __init__(self) -> None:
        self.fusion = fusewright.FusionPass(policy="always")  # so that a site this small is rewritten too
        self.passes: list[Callable[[Graph], None]] = [drop_assertions, self.fusion]

    def __call__(self, graph: Graph) -> None:
        for graph_pass in self.passes:
            graph_pass(graph)

    def uuid(self) -> bytes | None:
        """Inductor's cache key. fusewright's part covers its source, its tuning tables and its settings."""
        key = self.fusion.uuid()
        return get_hash_for_files((__file__,), extra=key) if key else None


def modulate(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    torch._assert_async(x.isfinite().all(), "the input has overflowed")
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


@torch.no_grad()
def main() -> None:
    inputs = [torch.randn(2, tokens, 64, device=DEVICE) for tokens in (16, 1, 1)]
    compiled = torch.compile(modulate, options={"post_grad_custom_pre_pass": Pipeline()})
    torch.testing.assert_close(compiled(*inputs), modulate(*inputs))
    print("The result matches eager's.")


if __name__ == "__main__":
    main()
