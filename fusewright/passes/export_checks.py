"""torch.export checks a tensor's dtype before each cast. To the passes, that would be another use of the chain."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node

from fusewright.passes.values import aten, dtype, source

_CHECK = aten._assert_tensor_metadata.default


@contextlib.contextmanager
def set_aside(graph: Graph) -> Iterator[None]:
    """Takes the checks out of the graph, and then puts back those whose tensor is still as it was."""
    in_order = list(graph.nodes)
    checks = {
        check: (source(check), dtype(source(check)), check.args, check.kwargs)
        for check in graph.find_nodes(op="call_function", target=_CHECK)
    }
    for check in checks:
        graph.erase_node(check)
    try:
        yield
    finally:
        previous: Node
        for node in in_order:
            if not node._erased:
                previous = node
            elif node in checks:
                tensor, checked, args, kwargs = checks[node]
                if not tensor._erased and dtype(tensor) == checked:
                    with graph.inserting_after(max(previous, tensor)):
                        previous = graph.call_function(_CHECK, args, kwargs)
                    previous.meta = node.meta
