"""Each kernel against its reference in float64."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright import ops
from fusewright.kernels.source import entry_point
from fusewright.lowerings.providers import direct
from tests.kernels.cases import CASES, QUANTIZED, int8
from tests.kernels.exact import EAGER_AND_FUSED, in_float64
from tests.support import DEVICE, randn

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_rounds_the_exact_result_once(case, dtype):
    op, arguments = CASES[case](dtype)
    before = tree_map_only(torch.Tensor, torch.clone, arguments)

    results = tree_leaves(op(**arguments, provider="triton"))

    exact = tree_leaves(op(**in_float64(arguments), provider="reference"))
    references = tree_leaves(op(**arguments, provider="reference"))
    for result, wanted, reference in zip(results, exact, references, strict=True):
        assert (result.dtype, result.stride()) == (reference.dtype, reference.stride())
        half_step = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.double(), wanted, rtol=half_step + 1e-6, atol=1e-6 * wanted.abs().max())
    for now, then in zip(tree_leaves(arguments), tree_leaves(before), strict=True):
        assert torch.equal(now, then) if isinstance(now, torch.Tensor) else now == then


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantised_value_is_the_nearest_step_but_for_ties(case, dtype):
    op, arguments = QUANTIZED[case](dtype)

    *sums, steps, scale = op(**arguments, provider="triton")

    *wanted_sums, wanted_steps, wanted_scale = op(**arguments, provider="reference")
    torch.testing.assert_close([*sums, scale], [*wanted_sums, wanted_scale])
    torch.testing.assert_close(steps, wanted_steps, rtol=0, atol=1)
    assert (steps != wanted_steps).float().mean() < 0.002


@pytest.mark.parametrize("provider", ["triton", "reference"])
def test_quantising_rounds_ties_to_even_and_keeps_zeros_and_nan(provider):
    rows = [[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [1, float("nan"), 1, 1]]

    steps, scale = ops.quantize(torch.tensor(rows, device=DEVICE), provider=provider)

    assert steps[:2].tolist() == [[127, 0, 2, -2], [0, 0, 0, 0]]
    torch.testing.assert_close(scale.cpu(), torch.tensor([[1], [0], [float("nan")]]), equal_nan=True)


@pytest.mark.parametrize("provider", ["triton", "reference"])
@pytest.mark.parametrize("rows", [3, 300 if DEVICE == "cuda" else 4])
def test_integer_sums_are_exact_past_what_float32_holds(provider, rows):
    """The partial sums climb to 2**25, where float32 would drop their last bits, and come back down."""
    x, weight = int8(rows, 5120) % 8 + 120, int8(24, 5120) % 8 + 120
    weight[:, 2560:] *= -1
    exact = x.cpu().long() @ weight.cpu().long().T
    assert (x[0, :2560].long() * weight[0, :2560].long()).sum() > 2**25 > 2 * exact.abs().max()

    assert torch.equal(ops.a8w8(x, weight, None, None, out_dtype=torch.float32, provider=provider).cpu().long(), exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "low", "high"), [("highest", 0, 1e-6), ("high", 1e-5, 2e-3)])
def test_float32_is_multiplied_as_torch_is_set_to(precision, low, high, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    x, weight = randn(16, 512), randn(64, 512)

    (ours,), exact = ops.linears(x, [weight], [None], provider="triton"), x.double() @ weight.double().T

    assert low <= (ours - exact).norm() / exact.norm() <= high


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES | QUANTIZED)
def test_a_kernel_gives_the_same_with_its_sizes_as_literals(case, monkeypatch):
    op, arguments = (CASES | QUANTIZED)[case](torch.bfloat16)
    general = op(**arguments, provider="triton")
    direct.KEPT.clear()
    monkeypatch.setattr(direct, "entry_point", lambda launch, literal_sizes: entry_point(launch, True))
    torch.testing.assert_close(op(**arguments, provider="triton"), general)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 256, 768), (3, 199), (0, 64)])
def test_the_gelu_epilogue_is_as_accurate_as_eager(shape, dtype):
    inputs = randn(*shape, dtype=dtype), randn(760, shape[-1], dtype=dtype) / 14, randn(760, dtype=dtype)
    exact = ops.linear_gelu(*(x.double() for x in inputs))

    ours, eagers = (ops.linear_gelu(*inputs, provider=name) - exact for name in ("cublas", "reference"))

    assert ours.norm() <= 1.05 * eagers.norm()


@pytest.mark.parametrize("name", EAGER_AND_FUSED)
def test_the_error_in_bfloat16_is_no_larger_than_eager(name):
    eager, fused = EAGER_AND_FUSED[name]
    inputs = [randn(4, 9, 760, dtype=torch.bfloat16) for _ in range(3)]
    exact = eager(*(x.double() for x in inputs))

    ours, eagers = fused(*inputs, provider="triton") - exact, eager(*inputs) - exact

    assert ours.norm() <= eagers.norm()
    assert ours.abs().max() <= eagers.abs().max()


@pytest.mark.parametrize(("width", "rotary_dim"), [(128, 96), (80, 20)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_channels_that_do_not_rotate_keep_their_bits(width, rotary_dim, interleaved):
    x = randn(5, 3, width, dtype=torch.bfloat16)
    x[0, 0, -3:] = torch.tensor([float("inf"), -0.0, float("-inf")], device=DEVICE)
    tables = randn(2, 5, 1, width)
    tables[..., rotary_dim:] = float("nan")

    out = ops.rope(x, *tables[..., :rotary_dim], interleaved, rotary_dim, provider="triton")

    assert torch.equal(out[..., rotary_dim:].view(torch.int16), x[..., rotary_dim:].view(torch.int16))
    assert out[..., :rotary_dim].isfinite().all()


def test_a_clamped_glu_keeps_nan():
    values = torch.tensor([[float("nan"), 1.0], [1.0, float("nan")]], device=DEVICE)
    assert ops.glu(*values, gate_limit=2.0, up_limit=2.0, provider="triton").isnan().all()


def test_the_exact_gelu_errs_by_no_more_than_float32s_rounding_of_its_input():
    far = torch.logspace(1, 38, 200)
    gate = torch.cat([torch.linspace(-10, 10, 20_000), far, -far]).view(-1, 200).to(DEVICE)

    found = ops.glu(gate, torch.ones_like(gate), activation="gelu", provider="triton")

    exact = gate.double() * torch.special.ndtr(gate.double())
    assert ((found - exact).abs() <= 2 * torch.finfo(torch.float32).eps * gate.abs()).all()
