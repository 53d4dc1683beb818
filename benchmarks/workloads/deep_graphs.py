"""Post-grad graphs of any depth, made cheaply: one block is traced on fake tensors, and its nodes are repeated."""

import torch
from torch import Tensor, fx
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.options import Options
from benchmarks.workloads import Builder


def deep_graph(builder: Builder, layers: int) -> fx.GraphModule:
    """The block must map its first input to its one output. Each layer has its own weights, and shares the rest."""
    workload = builder(Options(device="meta"))
    block, inputs = workload.function, workload.inputs()
    weights = dict(block.named_parameters())
    mode = FakeTensorMode()

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def forward(*tensors: Tensor) -> Tensor:
        supply = iter(tensors)
        args, parameters = tree_map_only(Tensor, lambda _: next(supply), (inputs, weights))
        return torch.func.functional_call(block, parameters, args)

    shared = [fake(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    examples = (*shared, *map(fake, weights.values()))
    # Traced twice, because composite ops such as rms_norm show their in-place steps only once they are decomposed.
    decomposed = make_fx(forward, select_decomp_table(), tracing_mode="fake")(*examples)
    layer = make_fx(torch.func.functionalize(decomposed), tracing_mode="fake")(*examples)

    values = shared + [fake(weight) for _ in range(layers) for weight in weights.values()]
    module = fx.GraphModule(layer, _repeat(layer.graph, layers, len(shared), len(weights)))
    FakeTensorProp(module, mode).propagate_dont_convert_inputs(*values)  # or the layers would share their values
    return module


def _repeat(layer: fx.Graph, layers: int, input_count: int, weight_count: int) -> fx.Graph:
    graph = fx.Graph()
    hidden, *shared = (graph.placeholder(f"input_{index}") for index in range(input_count))
    weights = [[graph.placeholder(f"weight_{n}_{index}") for index in range(weight_count)] for n in range(layers)]
    for own in weights:
        arguments = dict(zip(layer.find_nodes(op="placeholder"), (hidden, *shared, *own), strict=True))
        hidden = graph.graph_copy(layer, arguments)
    graph.output((hidden,))
    return graph
