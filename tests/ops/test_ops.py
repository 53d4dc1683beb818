"""The ops as torch ops: schemas, fake tensors, gradients and errors."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from fusewright import ops
from tests.kernels.cases import CASES, QUANTIZED
from tests.kernels.exact import in_float64
from tests.support import DEVICE, assert_matches, randn

ONE_OF_EACH = [
    "rope-offset",
    "rope-gathered",
    "qk-plain",
    "qk-streams",
    "adaln-stepped",
    "residual-adaln-gathered",
    "gate-gathered",
    "glu-clamped",
    "a8w8",
    "linears",
    "linear-glu",
]


def with_gradients(arguments):
    return tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)


@pytest.mark.parametrize("case", [*ONE_OF_EACH, "residual-adaln-int8"])
@pytest.mark.slow
def test_opcheck(case):
    op, arguments = (CASES | QUANTIZED)[case](torch.float32)
    results = torch.library.opcheck(getattr(torch.ops.fusewright, op.__name__), (), with_gradients(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_in_place_op():
    arguments = torch.tensor([3, 1], device=randn(1).device), randn(2, 32), randn(2, 16), randn(5, 16), 16, True
    assert set(torch.library.opcheck(torch.ops.fusewright.rotary_embedding, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_the_matmul_op():
    arguments = with_gradients((randn(2, 3, 8), randn(16, 8), randn(16)))
    assert set(torch.library.opcheck(torch.ops.fusewright.linear_gelu, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_gradients_match_finite_differences(case):
    op, arguments = CASES[case](torch.float32)
    leaves, structure = tree_flatten(with_gradients(in_float64(arguments)))

    def call(*leaves):
        return tuple(tree_leaves(op(**structure.unflatten(leaves))))

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


X = torch.ones(2, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rope(X, X[..., :6], X[..., :6]), "pass rotary_dim"),
        (lambda: ops.rope(X, X, X, rotary_dim=8, offset=2), "cannot rotate 8 channels from offset 2 of 8"),
        (lambda: ops.rope(X[:1], X, X), r"cos has shape \[2, 3, 8\], which does not broadcast to \[1, 3, 8\]"),
        (lambda: ops.adaln(X, norm="batch"), "unknown norm 'batch'; choose from layer, rms"),
        (lambda: ops.adaln(X.long()), "x must be a floating-point tensor"),
        (lambda: ops.adaln(X, X, index=torch.zeros(3).long()), r"must be \[rows, width\]"),
        (lambda: ops.residual_gate(X, X[0], X, torch.zeros(3)), "must be int32 or int64"),
        (lambda: ops.linear_gelu(X, X[0], X[0, 0]), r"must be \[..., K\], \[N, K\] and \[N\]"),
        (lambda: ops.a8w8(X, X[0], None, None), "x must be an int8 tensor"),
        (lambda: ops.a8w8(X.char(), X[0], None, None), "weight must be torch.int8"),
        (lambda: ops.a8w8(X.char(), X[0].char(), X[0, :, 0], None), r"x_scale has shape \[3\], .* \[2, 3, 1\]"),
        (lambda: ops.linears(X, [X[0]], []), "each weight needs a bias or None"),
        (lambda: ops.linear_glu(X, X[0], X[0, :2]), "gate_weight has 3 rows, and up_weight 2"),
        (lambda: ops.quantize(X, high=128), "high <= 127, not .* high=128"),
        (lambda: ops.glu(X, X, "mish"), "unknown activation 'mish'"),
        (lambda: ops.glu(X, X, provider="hip"), "unknown provider 'hip'; choose from triton"),
        (lambda: ops.qk_rope([X], [X], [X], [], [], [], []), "an entry for all 1 inputs"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_call_that_no_kernel_fits_runs_the_reference_unless_one_is_forced():
    x = randn(2, 70_000)
    assert_matches(ops.adaln(x), torch.nn.functional.layer_norm(x, [70_000], eps=1e-6))
    with pytest.raises(ValueError, match="rows of 1 to 32768 channels"):
        ops.adaln(x, provider="triton")


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_tangents_match_finite_differences(case):
    op, arguments = CASES[case](torch.float32)
    leaves, structure = tree_flatten(with_gradients(in_float64(arguments)))

    def call(*leaves):
        return tuple(tree_leaves(op(**structure.unflatten(leaves))))

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, check_forward_ad=True, check_backward_ad=False)


def test_jvp_and_jacfwd_give_the_true_derivative():
    gate, up = randn(2, 2, 4)
    ours, eager = (lambda x: ops.glu(x, up)), (lambda x: torch.nn.functional.silu(x) * up)
    assert_matches(*(torch.func.jvp(fn, (gate,), (up,)) for fn in (ours, eager)))
    assert_matches(*(torch.func.jacfwd(fn)(gate) for fn in (ours, eager)))


NO_ROWS, INDEX = torch.ones(0, 8), torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize("provider", ["triton", "reference"])
@pytest.mark.parametrize(
    ("op", "arguments", "operand"),
    [
        (ops.rope, {"x": X, "cos": NO_ROWS, "sin": NO_ROWS, "index": INDEX}, "cos"),
        (ops.adaln, {"x": X, "shift": NO_ROWS, "index": INDEX}, "shift"),
        (ops.adaln_int8, {"x": X, "scale": NO_ROWS, "index": INDEX}, "scale"),
        (ops.residual_gate, {"residual": X, "gate": NO_ROWS, "branch": X, "index": INDEX}, "gate"),
        (ops.residual_adaln, {"residual": X, "gate": NO_ROWS, "branch": X, "gate_index": INDEX}, "gate"),
    ],
)
def test_an_index_into_no_rows_is_named(op, arguments, operand, provider):
    with pytest.raises(ValueError, match=f"{operand} is indexed, but has no rows"):
        op(**tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), arguments), provider=provider)
