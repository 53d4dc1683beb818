"""What a call changes is put back, and what it only reads is not copied. Nothing is compiled here."""

import collections
import copy
import dataclasses
import logging
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from transformers import DynamicCache, StaticCache

import fusewright
from fusewright.comparing import errors
from fusewright.comparing.state import memory
from fusewright.comparing.state.optimizers import step_counts_moved
from fusewright.comparing.state.snapshot import Snapshot
from fusewright.comparing.step import Step
from tests.decoders import decoder, step_arguments
from tests.support import DEVICE, randn

CALLS = 0


@pytest.fixture(params=[memory.PRECAUTION_BYTES, 0], ids=["copied beforehand", "copied at the write"])
def at_any_size(request, monkeypatch):
    monkeypatch.setattr(memory, "PRECAUTION_BYTES", request.param)


def repeated(model, *args, **kwargs):
    """Checks that later calls give what the first gave, and returns the step and the first call's values."""
    step = Step(model, args, kwargs)
    with Snapshot(model, step.args, step.kwargs) as state:
        first = errors.kept(step.run_eagerly(state)[0])
        for _ in range(2):
            state.rewind()
            found = errors.errors(step.run_for_values(model), first)
            assert found
            assert max(found.values()) < 1e-6
    return step, first


def contents(cache):
    def frozen(value):
        return (id(value), value.data_ptr(), value.tolist()) if isinstance(value, torch.Tensor) else value

    return [{name: frozen(value) for name, value in vars(layer).items()} for layer in cache.layers]


@pytest.mark.parametrize("kind", ["static", "sliding", "unallocated", "growing", "empty"])
@torch.no_grad()
def test_a_cache_is_as_it_was_at_the_same_addresses(kind, at_any_size):
    model = decoder("mistral" if kind == "sliding" else "qwen3", torch.float32, DEVICE)
    arguments = step_arguments(model)
    if kind == "unallocated":
        arguments["past_key_values"] = StaticCache(config=model.config, max_cache_len=8)
    elif kind in ("growing", "empty"):
        arguments["past_key_values"] = DynamicCache()
    if kind == "growing":
        model(**arguments)
    before = contents(arguments["past_key_values"])

    _, first = repeated(model, **arguments)
    repeated(lambda: model(**arguments).logits)

    assert list(first["output"]) == [".logits"]
    assert contents(arguments["past_key_values"]) == before


def test_weights_are_not_copied(monkeypatch):
    copied, with_copy = [], memory._with_copy
    monkeypatch.setattr(memory, "_with_copy", lambda storage: copied.append(storage.nbytes()) or with_copy(storage))
    monkeypatch.setattr(memory, "PRECAUTION_BYTES", 100)
    model, packed, cache = nn.Linear(3, 3, device=DEVICE), randn(3, 64), randn(5, 64)

    repeated(lambda x: cache.copy_(model(x).detach() @ packed).sum(), randn(5, 3))

    assert sorted(copied) == [5 * 3 * 4, cache.nbytes]


def test_batch_norm_and_dropout():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(DEVICE)
    x, before = randn(8, 4), {name: value.clone() for name, value in model.state_dict().items()}
    torch.manual_seed(1)
    next_draw = torch.rand(3, device=DEVICE)
    torch.manual_seed(1)

    step, first = repeated(model, x)

    assert step.has_backward
    assert [len(first[what]) for what in ("output", "gradients", "state")] == [1, 4, 2]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.rand(3, device=DEVICE), next_draw)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_function_that_trains(has_stepped, at_any_size):
    model, x = nn.Linear(4, 4, device=DEVICE), randn(8, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def train(x):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss

    def everything():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        gradients = [weight.grad for weight in model.parameters()]
        return [None if each is None else each.tolist() for each in (*model.parameters(), *gradients, *moments)]

    if has_stepped:
        train(x)
    before = everything()

    step, first = repeated(train, x)

    assert step.has_backward
    assert len(first["gradients"]) == 2
    assert everything() == before


def test_python_state_wherever_it_is_kept():
    @dataclasses.dataclass(slots=True)
    class Slots:
        count: int = 0

    count, slots, space, history, seen = 0, Slots(), SimpleNamespace(), collections.deque([1], 2), set()
    generator, draws, calls = torch.Generator(), random.Random(0), CALLS

    def model(x):
        global CALLS
        nonlocal count
        CALLS, count, slots.count, space.count = CALLS + 1, count + 1, slots.count + 1, getattr(space, "count", 0) + 1
        history.append(count)
        seen.add(count)
        noise = torch.rand((), generator=generator).item() + draws.random() + random.random()
        return x * (CALLS + count + slots.count + space.count + sum(history) + len(seen) + noise)

    repeated(model, randn(3))

    assert (CALLS, count, slots, vars(space), list(history), seen) == (calls, 0, Slots(), {}, [1], set())


def test_a_logger_is_not_turned_back():
    logger = logging.Logger("mine")
    repeated(lambda x: logger.setLevel(logging.ERROR) or x + 1, randn(3))
    assert logger.level == logging.ERROR


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_subclasses_and_swapped_data(mode, at_any_size):
    with mode():
        base, swapped, pair = randn(4, 6), randn(3), TwoTensor(randn(2), randn(2))
        before = [x.clone() for x in (base, swapped, pair.a, pair.b)]

        def model(column, turned):
            torch.add(column, 1, out=column)
            swapped.data = swapped * 2
            pair.mul_(2)
            return turned.t_() + swapped.sum() + pair.b.sum()

        repeated(model, base[:, 1], base)

        torch.testing.assert_close([base, swapped, pair.a, pair.b], before, rtol=0, atol=0)


def test_an_inputs_own_graph_survives():
    model, source = nn.Linear(4, 4, device=DEVICE), randn(2, 4)
    x = model(source).sin()

    _, first = repeated(model, x)

    assert len(first["gradients"]) == 3
    x.sum().backward()
    assert model.weight.grad is not None


def test_a_held_graph_is_refused_and_survives():
    leaf = randn(3).requires_grad_()
    held = leaf.sin()
    with pytest.raises(ValueError, match="earlier call's autograd graph"):
        fusewright.compare(lambda x: x * held)(randn(3))
    held.sum().backward()


def test_a_model_in_eval_mode_has_no_backward_unless_an_input_asks():
    model = nn.Linear(4, 4, device=DEVICE).eval()
    assert not repeated(model, randn(2, 4))[0].has_backward
    assert repeated(model, randn(2, 4).requires_grad_())[0].has_backward


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_higher_order_ops_run_eagerly():
    def model(x):
        return flex_attention(x, x, x) + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    _, first = repeated(model, randn(1, 1, 4, 16))
    assert first["output"][""].shape == (1, 1, 4, 16)


def test_an_undeclared_write_is_undone_or_else_named(monkeypatch):
    def model(x):
        x.numpy()[:] += 1
        return x * 2

    repeated(model, x := torch.zeros(4))
    assert not x.any()

    monkeypatch.setattr(memory, "PRECAUTION_BYTES", 0)
    with pytest.raises(
        RuntimeError, match=r"outside PyTorch's dispatcher wrote to a torch.float32 tensor of shape \[4\]"
    ):
        fusewright.compare(model)(x)


def test_an_optimizers_step_counts_are_moved_to_its_parameters_and_back():
    weight = nn.Parameter(torch.ones(2, device="meta"))
    optimizer, count = torch.optim.AdamW([weight]), torch.tensor(3.0)
    optimizer.state[weight]["step"] = optimizer.state["of no parameter"] = count

    with step_counts_moved([optimizer]):
        assert optimizer.state[weight]["step"].is_meta
    assert optimizer.state[weight]["step"] is count


def test_a_light_rewind_restores_what_the_call_wrote_and_leaves_the_rest_of_a_cache_alone():
    own = SimpleNamespace(cache=randn(2, 16, 64), odd=torch.zeros(7, dtype=torch.int8), slot=torch.tensor([3]), calls=0)
    before = copy.deepcopy(vars(own))

    def model():
        own.cache.index_fill_(1, own.slot.to(DEVICE), 1)
        own.odd[5] += 1
        own.slot += 1
        own.calls += 1

    with Snapshot(model) as state:
        Step(model, (), {}).run_eagerly(state)
        rewind = state.light_rewind()
        for _ in range(2):
            rewind()
            torch.testing.assert_close(vars(own), before, rtol=0, atol=0)
            model()
        own.cache[:, 9] = 7
        rewind()
        assert (own.cache[:, 9] == 7).all()
    assert torch.equal(own.cache, before["cache"])
