"""The statistics and the errors, on given numbers."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from fusewright.comparing import timer
from fusewright.comparing.errors import errors, kept, tensors_in
from fusewright.comparing.figures import ratio
from fusewright.timing import clocks


def test_drift_cancels_and_outliers_are_left_out():
    ours = [100.0 * (1 + round_) for round_ in range(15)]
    stock = [time * 1.05 for time in ours]
    stock[3], ours[7] = stock[3] * 5, ours[7] * 5

    found = ratio(stock, ours, "wall")

    assert (found.speedup, *found.interval) == pytest.approx((1.05, 1.05, 1.05))
    assert not found.within_noise


@pytest.mark.parametrize(("rounds", "left_out"), [(5, 0), (9, 0), (15, 2), (25, 5)])
def test_the_interval_is_the_sign_tests(rounds, left_out):
    assert ratio(range(1, rounds + 1), [1] * rounds, "wall").interval == (1 + left_out, rounds - left_out)


@pytest.mark.parametrize(
    ("stock", "within_noise"),
    [([110, 110, 90] * 5, True), ([100.5] * 15, True), ([102] * 15, False), ([98] * 15, False)],
    ids=["scattered", "steady but tiny", "faster", "slower"],
)
def test_what_counts_as_noise(stock, within_noise):
    assert ratio(stock, [100] * 15, "wall").within_noise is within_noise


@pytest.fixture
def timed(monkeypatch):
    """Runs the rounds on a clock that only the calls and the rewinds advance."""

    def run(seconds):
        now, log = [0.0], []

        def taking(name, duration):
            return lambda: (log.append(name), now.append(now[-1] + duration))

        monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
        calls = {"stock": taking("stock", 2 * seconds), "ours": taking("ours", seconds)}
        return timer.Timer([], SimpleNamespace(rewind=taking("rewind", 7))).rounds(calls, lambda: None), log

    return run


def test_the_sides_take_turns_and_each_call_follows_an_untimed_rewind(timed):
    samples, log = timed(1)

    assert samples == {"stock": [2e6] * 9, "ours": [1e6] * 9}
    assert set(log[::2]) == {"rewind"}
    assert log[5::2][:6] == ["stock", "ours", "ours", "stock", "stock", "ours"]


def test_short_calls_get_more_rounds_unless_ranks_must_agree(timed, monkeypatch):
    assert len(timed(1e-4)[0]["ours"]) == 25
    monkeypatch.setattr(timer, "_has_other_ranks", lambda: True)
    assert timed(1e-4)[1] == timed(1)[1]


def error(actual, expected, what="output"):
    sides = ({what: tensors_in([torch.tensor(x) for x in side], ())} for side in (actual, expected))
    return errors(*sides)[what]


def test_the_worst_output_counts_and_gradients_count_as_one():
    actual, expected = ([3.0, 4.0], [1e-3]), ([3.0, 4.0], [1e-9])
    assert error(actual, expected) > 1e5
    assert error(actual, expected, "gradients") == pytest.approx(2e-4, rel=1e-3)


@pytest.mark.parametrize("extreme", [math.nan, -math.inf, torch.finfo().min])
def test_an_extreme_value_counts_only_out_of_place(extreme):
    assert error([[extreme, 3.0]], [[extreme, 2.0]]) == 0.5
    for pair in itertools.permutations(([[extreme, 2.0]], [[1.0, 2.0]])):
        assert error(*pair) > 1e30


def test_another_shape_is_infinitely_wrong():
    assert error([[1.0, 1.0]], [[1.0]]) == math.inf


def test_a_subclass_leaves_the_gpu_in_inference_mode():
    with FakeTensorMode(), torch.inference_mode():
        pair = TwoTensor(torch.ones(2, device="cuda"), torch.ones(2, device="cuda"))
        copy = kept({"state": {"0": pair}})["state"]["0"]
    assert copy.is_cpu and copy.a.is_cpu
