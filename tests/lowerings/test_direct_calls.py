"""A plan is kept from call to call, and must serve only calls that are alike."""

import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fusewright import ops
from fusewright.kernels import targets
from fusewright.lowerings.providers import direct
from tests.kernels.cases import CASES
from tests.support import DEVICE, assert_matches, randn


@pytest.mark.parametrize(
    "case", ["qk-streams", "residual-adaln-gathered", "glu-up-first", "adaln-eps-on-host", "linears"]
)
def test_a_second_call_takes_the_plan_of_the_first_to_its_own_tensors(case):
    for _ in range(2):
        op, arguments = CASES[case](torch.float32)
        assert_matches(op(**arguments, provider="triton"), op(**arguments, provider="reference"))
    assert len(direct.KEPT) == 1


def test_operands_that_shared_memory_may_not_next_time():
    x, y = randn(2, 3, 32).unbind()
    for gate, up in ((x, x), (x, y), (y, x), (x, y.clone()), (x.clone(), y), (x[:, :16], x[:, 16:])):
        assert_matches(ops.glu(gate, up, provider="triton"), torch.nn.functional.silu(gate) * up)


@pytest.mark.parametrize("provider", ["triton", "reference"])
def test_a_call_keeps_no_tensor_alive(provider):
    x = randn(3, 32)
    ops.adaln(x.clone(), provider=provider)  # compiling may hold on to its arguments
    direct.KEPT.clear()
    references = [weakref.ref(own) for own in (x, ops.adaln(x, provider=provider))]
    del x
    assert [reference() is None for reference in references] == [True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_a_deep_and_narrow_matmul_is_summed_in_scratch_memory(dtype, monkeypatch):
    monkeypatch.setattr(targets, "compute_units", lambda device: 132)
    for _ in range(2):
        x, weights = randn(3, 8192, dtype=dtype), [randn(n, 8192, dtype=dtype) / 90 for n in (16, 16, 24)]
        calls = [(ops.linears, x, weights, [None, weights[0][0, :16], None]), (ops.linear_glu, x, *weights[:2])]
        for op, *arguments in calls:
            assert_matches(*(tree_leaves(op(*arguments, provider=name)) for name in ("triton", "reference")))
    assert [len(plan.launches) for plan in direct.KEPT.values()] == [1, 1]
    assert all(plan._allocated[-1][-1] == torch.int32 for plan in direct.KEPT.values())  # the counters


def test_positions_that_must_be_copied_to_be_flat():
    positions, cache = torch.randint(9, (3, 2), device=DEVICE).T, randn(9, 16)
    ours, expected = (x := randn(6, 32)), x.clone()
    ops.rotary_embedding(positions, ours, None, cache, 16, True, provider="triton")
    ops.rotary_embedding(positions, expected, None, cache, 16, True, provider="reference")
    assert_matches(ours, expected)
