"""The check of `compare` against the models suite, never its speeds."""

import pytest
import torch

from benchmarks import agreement
from benchmarks.agreement import DECODE, DIFFUSION, TRAIN
from benchmarks.options import Options
from benchmarks.suites.models.cases import CASES
from tests.comparing.brief import keep_it_brief
from tests.support import assert_matches

SMALL = Options("cpu", small=True)


def ratio(speedup, **more):
    return {"speedup": speedup, "interval": [speedup] * 2, "within_noise": speedup == 1, "clock": "events", **more}


@pytest.mark.parametrize(
    ("run", "as_called", "on_device", "verdict"),
    [
        ((DECODE, "default"), 1.2, 2.05, "passed"),
        ((DECODE, "default"), 2, 2.1, "FAILED"),
        ((TRAIN, "default"), 2, 2.1, "passed"),
        ((TRAIN, "skipped"), 1, 1, "passed"),
        ((TRAIN, "skipped"), 1, 1.02, "FAILED"),
    ],
)
def test_a_result_is_held_against_the_suites_clock(run, as_called, on_device, verdict):
    suite = {run[0]: {"contenders": {"stock": {"us": 200}, "fusewright": {"us": 100}}}}
    result = ratio(as_called, on_device=ratio(on_device), sites_fused=0)
    assert [line["verdict"] for line in agreement.judged({run: result}, suite, "cuda")] == [verdict]


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [DECODE, TRAIN, DIFFUSION])
def test_compare_gets_the_suites_own_call(case, monkeypatch):
    with torch.no_grad():
        task = CASES[case].build(SMALL)
        output = task.call_through(lambda model: model)
        task.reset()
        expected = task.bind(None)()
    if case == TRAIN:
        assert_matches(output.logits[0, -1], expected[0])
    else:
        assert_matches(output.logits if case == DECODE else output, expected)

    keep_it_brief(monkeypatch)
    monkeypatch.setitem(agreement.VARIANTS, "default", {"policy": "always", "codegen": "none"})
    result = agreement.compared((case, "default"), SMALL)

    assert result.sites_fused
    assert result.backward == (case == TRAIN)
    assert max(result.fusewright.errors.values()) < 0.04
