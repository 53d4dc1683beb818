"""What the tests of attention on many query tokens share."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

import fusewright
from tests.passes.attention.common import operands
from tests.support import ALWAYS, DEVICE, assert_matches

TOKENS = 24
GROUPED = " and enable_gqa"
# With no code to generate, the estimate takes no flex attention.
DEFAULT = {"policy": "profitable"}


def prompt(tokens=TOKENS, length=None, trains=True, **sizes):
    return [x.requires_grad_(trains) for x in operands(tokens, length=length or tokens, **sizes)]


def causal(query, key=None):
    return torch.ones(query.shape[-2], (query if key is None else key).shape[-2], device=DEVICE).tril().bool()


def padding(tokens=TOKENS, left=0, right=0):
    """For two samples, of which the first is padded."""
    kept = torch.ones(2, 1, 1, tokens, dtype=torch.bool, device=DEVICE)
    kept[0, ..., :left] = kept[0, ..., tokens - right :] = False
    return kept


def became(report):
    return [site.reason or site.op for site in report.sites if site.family == "attention"]


def with_gradients(output, inputs):
    trained = [x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.requires_grad]
    if not output.requires_grad:
        return [output]
    towards = torch.arange(output.numel(), device=output.device).sin().view(output.shape).to(output.dtype)
    return [output, *torch.autograd.grad(output, trained, towards)]


def checked(fn, *args, precision=torch.float32, **settings):
    """The report, once the value and the gradients are seen to be eager's."""
    report = fusewright.explain(fn, **ALWAYS | {"only": "attention"} | settings)(*args)
    assert_matches(with_gradients(report.output, args), with_gradients(fn(*args), args), precision)
    return report


def calls(report, name, graph=0):
    nodes = report.graphs[graph].after.graph.nodes
    return [node for node in nodes if node.op == "call_function" and name in str(node.target)]


@contextlib.contextmanager
def saved_bytes():
    """Yields the sizes of the storages that autograd saves."""
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        yield sizes
