import contextlib

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import fusewright
from benchmarks.stream_ranks import finished, rank_order_sum
from fusewright.distributed.peers import gathered
from fusewright.kernels.hip.epilogue import Epilogue
from tests.support import ALWAYS


def outcomes(report, family):
    return [site.outcome for site in report.sites if site.family == family]


def reason(report):
    (site,) = report.sites
    return site.reason


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert ((got.signbit() == wanted.signbit()) | wanted.isnan()).all(), "the signs of zeros differ"


def exact_sums(*tensors):
    """What the kernel must give for this rank's tensors."""
    return [rank_order_sum(torch.stack(gathered(x.cpu(), dist.group.WORLD))).to(x.device) for x in tensors]


@torch.no_grad()
def explained(function, *arguments, **settings):
    """Checks that the compiled function gives eager's bits, and returns the report."""
    report = fusewright.explain(function, **ALWAYS | settings)(*arguments)
    assert_same_bits(report.output, function(*arguments))
    return report


@contextlib.contextmanager
def splits_seen():
    """Yields a list that, once the block ends, has the split lists that each all-to-all gave the process group."""
    seen = []
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield seen
    for event in profile.function_events:
        if event.name == "c10d::alltoall_base_":
            seen.append(event.concrete_inputs[3:5])


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def drawn_epilogue(kind, rows, width, dtype, device="cpu"):
    """`kind` has a word for each part, as in "residual rms weight"."""

    def operand(word, *shape):
        return torch.randn(shape, device=device).to(dtype) if word in kind else None

    tensors = operand("residual", rows, width), operand("weight", width), operand("bias", width)
    dynamic_eps = torch.tensor(0.5, dtype=torch.float64, device=device) if "dynamic" in kind else None
    width *= "rms" in kind or "layer" in kind
    return Epilogue(*tensors, dynamic_eps, width, "layer" in kind, 1e-5, float("offset" in kind))


# For each input of a call: its epilogue, its rows, and the bytes of a row.
EPILOGUES = [
    [("residual rms weight", 1, 896)],
    [("residual layer weight bias", 3, 640)],
    [("rms", 9, 128)],
    [("layer offset weight dynamic", 1, 3840)],
    [("residual", 2, 128)],
    [("rms weight", 2, 256), ("residual layer bias", 2, 512)],
    [("", 1, 128), ("residual rms offset weight", 2, 640)],
    [("layer", 2, 384), ("residual", 1, 48)],
    [("residual", 1, 16), ("", 1, 32)],
]


def assert_finished(outputs, total, epilogue):
    """The sums are exact, and the norm is within a rounding."""
    expected, exact = finished(total, epilogue), 1 + (epilogue.residual is not None)
    assert_same_bits(outputs[:exact], expected[:exact])
    torch.testing.assert_close(outputs[exact:], expected[exact:])


def awkward_values(*shape, dtype, device="cpu"):
    """Magnitudes so far apart that the order of a sum shows, with subnormals, overflow, zeros and NaN among them."""
    values = torch.randn(shape, device=device) * 2.0 ** torch.randint(-8, 8, shape, device=device)
    limits = torch.finfo(dtype)
    rare = torch.tensor([limits.max, -limits.max, limits.tiny / 4, -0.0, torch.inf, torch.nan], device=device)
    choice = torch.randint(40 * len(rare), shape, device=device)
    return torch.where(choice < len(rare), rare[choice % len(rare)], values).to(dtype)
