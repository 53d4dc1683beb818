"""A convolution that embeds patches as tokens."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import fusewright
from tests.passes.common import adaln, each
from tests.passes.merging.checks import work_left
from tests.support import ALWAYS, assert_matches, randn, rewritten

WIDTH = 16
CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def convolved(image, weight, bias, **how):
    return CONVOLUTIONS[image.ndim](image, weight, bias, **{"stride": weight.shape[2:], **how})


def flattened(*given, **how):
    return convolved(*given, **how).flatten(2).transpose(1, 2)


def normed(*given, **how):
    return F.layer_norm(flattened(*given, **how) + 1, (WIDTH,))


def operands(*sizes, patch=(2, 2), has_bias=True, dtype=torch.float32):
    shapes = (2, 2, *(sizes or (6, 4))), (WIDTH, 2, *patch), (WIDTH,)
    image, weight, bias = (randn(*shape, dtype=dtype) for shape in shapes)
    return image, weight, bias if has_bias else None


def convolutions_in(graph):
    return graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)


def convolves(report):
    return bool(convolutions_in(report.graphs[0].after.graph))


SHAPES = {
    "an image": operands,
    "no bias": lambda: operands(has_bias=False),
    "with pixels left over": lambda: operands(7, 8, patch=(2, 3)),
    "a video": lambda: operands(3, 4, 6, patch=(1, 2, 2)),
    "a signal": lambda: operands(12, patch=(4,)),
    "a transposed image": lambda: (randn(2, 2, 4, 6).mT, *operands()[1:]),
    "bf16": lambda: operands(dtype=torch.bfloat16),
}


@each("given", SHAPES)
def test_it_becomes_a_matmul(given):
    report = rewritten(normed, *given(), precision=given()[0].dtype)
    assert (report.counts, convolves(report)) == ({"projections": 1}, False)


def by_frames(*given):
    return convolved(*given).view(1, 2, WIDTH, 3, 2).flatten(3).transpose(2, 3).flatten(1, 2) * 2


@each("fn", {"by frames": by_frames, "permuted": lambda *given: convolved(*given).permute(0, 2, 3, 1).sum(1)})
def test_other_ways_to_tokens(fn):
    assert not convolves(rewritten(fn, *operands()))


OTHERS = {
    "overlapping": lambda *given: normed(*given, stride=1),
    "padded": lambda *given: normed(*given, padding=1),
    "dilated": lambda *given: normed(*given, dilation=2),
    "grouped": lambda image, weight, bias: normed(image, weight[:, :1], bias, groups=2),
    "read as an image": lambda *given: convolved(*given).flatten(2).sum(1),
    "read both ways": lambda *given: (y := convolved(*given)).flatten(2).mT.sum(1) + y.sum((2, 3)),
}


@each("fn", OTHERS)
def test_another_convolution_is_no_site(fn):
    report = rewritten(fn, *operands())
    assert convolves(report) and not report.sites


RETURNED = {
    "as it is": flattened,
    "after a sum": lambda *given: flattened(*given) + 1,
    "repeated once": lambda *given: flattened(*given).repeat(1, 1, 1),
    "copied": lambda *given: given[0].new_empty(2, 6, WIDTH).copy_(flattened(*given)),
}


@each("fn", RETURNED)
def test_tokens_that_are_returned_keep_their_strides_and_their_own_memory(fn):
    report = rewritten(fn, *(given := operands()))
    assert [site.outcome for site in report.sites] == ["declined"]
    assert report.output.stride() == fn(*given).stride()


def test_a_copy_that_is_now_idle_costs_the_stream_no_merge():
    def fn(image, weight, bias, m):
        x = (flattened(image, weight, bias) * 2).contiguous()
        x = x + m * (adaln(x, m, m).cumsum(1) + bias)
        return x, adaln(x, m, m)

    report = rewritten(fn, *operands(), randn(2, 1, WIDTH))
    assert {torch.ops.aten.add.Tensor, torch.ops.aten.convolution.default}.isdisjoint(work_left(report))


def test_two_in_one_graph():
    report = rewritten(lambda x, w, b: normed(x, w, b) - normed(x.cos(), w, None), *operands())
    assert (report.counts, convolves(report)) == ({"projections": 2}, False)


def test_it_is_kept_with_its_family_or_under_another_provider():
    assert convolves(rewritten(normed, *operands(), skip="projections"))
    assert convolves(rewritten(normed, *operands(), provider="triton"))


def test_the_gradients_are_eagers():
    def fn(*given):
        return flattened(*given).contiguous() @ given[1].flatten(1)

    given = [x.requires_grad_() for x in operands()]
    report = fusewright.explain(fn, **ALWAYS)(*given)
    assert report.counts == {"projections": 1}
    assert_matches(*(torch.autograd.grad(own.sum(), given) for own in (report.output, fn(*given))))


@pytest.mark.slow
@torch.no_grad()
def test_inductor_compiles_it_once_for_any_image():
    graphs = []
    options = fusewright.FusionPass(policy="always").options() | {"post_grad_custom_post_pass": graphs.append}
    compiled = torch.compile(normed, options=options)
    image, *parameters = operands(6, 10)
    for axis in (0, 2, 3):
        torch._dynamo.maybe_mark_dynamic(image, axis)
    assert_matches(compiled(image, *parameters), normed(image, *parameters))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(compiled(later := randn(3, 2, 9, 14), *parameters), normed(later, *parameters))
    assert not convolutions_in(graphs[0])


@pytest.mark.gpu
@torch.no_grad()
def test_under_cuda_graphs():
    compiled = torch.compile(normed, backend=fusewright.backend(policy="always"), mode="reduce-overhead")
    counters.clear()
    _, (code,) = run_and_get_code(compiled, *operands(dtype=torch.bfloat16))
    for _ in range(3):
        assert_matches(compiled(*(given := operands(dtype=torch.bfloat16))), normed(*given))
    assert "extern_kernels.convolution" not in code and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("target", "dtype", "patch", "reason"),
    [
        ("sm_90", torch.bfloat16, (16, 2, 2), None),
        ("sm_80", torch.bfloat16, (16, 2, 2), "has not been timed"),
        ("sm_90", torch.float32, (16, 2, 2), "TF32"),
        ("sm_90", torch.bfloat16, (32, 1, 1), "one pixel"),
        ("sm_90", torch.bfloat16, (3, 2, 2), "unaligned"),
        ("sm_90", torch.bfloat16, (256, 2, 2), "too large"),
    ],
)
@torch.no_grad()
def test_the_default_policy(target, dtype, patch, reason):
    shapes = (2, patch[0], 128, 128), (1536, *patch), (1536,)
    given = [torch.empty(shape, device="meta", dtype=dtype) for shape in shapes]
    (site,) = fusewright.explain(lambda *own: flattened(*own).sum(-1), target=target)(*given).sites
    assert reason in site.reason if reason else site.outcome == "fused"
