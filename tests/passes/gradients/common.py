"""Runs a function's backward pass through the passes, and beside eager's."""

import torch
from torch.utils._pytree import tree_leaves

import fusewright
from fusewright.ops.chains import text
from tests.support import ALWAYS, DEVICE, assert_matches, randn

ON_OUR_KERNELS = ALWAYS | {"provider": "triton"}


def trainable(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]


def gradients(output, leaves, **options):
    outputs = tree_leaves(output)
    given = [torch.arange(out.numel(), device=DEVICE).sin().view(out.shape).type_as(out) for out in outputs]
    return torch.autograd.grad(outputs, leaves, given, **options)


def checked_report(fn, *inputs, leaves=None, precision=torch.float32, **settings):
    """The output and every gradient are eager's."""
    leaves = leaves or [x for x in inputs if x.requires_grad]
    report, expected = fusewright.explain(fn, **ON_OUR_KERNELS | settings)(*inputs), fn(*inputs)
    assert_matches(*((out, gradients(out, leaves)) for out in (report.output, expected)), precision)
    return report


def backward_chains(report):
    """The names of each chain's stages, for the chains that were put into the joint graph."""
    calls = report.graphs[0].after.graph.find_nodes(op="call_function", target=torch.ops.fusewright.chain.default)
    return [[type(stage).__name__ for stage in text.read(*call.args).stages] for call in calls]


def saved_tensors(fn, inputs):
    """Runs `fn`, and returns its output and what it saved for the backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return fn(*inputs), saved


def saved_bytes(fn, inputs):
    storages = [x.untyped_storage() for x in saved_tensors(fn, inputs)[1]]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
