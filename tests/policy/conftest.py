"""Stand-ins for the card and the clock of `policy="measured"`, with which the trials run on the CPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import fusewright
from fusewright.common import private_torch
from fusewright.policy import measured
from fusewright.policy.measuring import running, store
from tests.support import assert_matches


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path))
    measured._say_once.cache_clear()
    return tmp_path


def inputs_read(side):
    nodes = side.graph.find_nodes(op="placeholder") if hasattr(side, "graph") else []
    return {place for place, node in enumerate(nodes) if node.users}


@pytest.fixture
def card(monkeypatch):
    """Each trial must give equal values on both sides. `card.ours` is then its time, against 10 µs."""
    card = SimpleNamespace(ours=5.0, trials=0, name="Some Card")

    def time_replays(batches, *_):
        stock, ours = (batches[name][place] for place, name in enumerate(("stock", "ours")))
        for place in inputs_read(ours.func) ^ inputs_read(stock.func):  # each side reads its own spelling of a table
            stock.args[place].fill_(0.5)
        for mine, theirs in zip(ours.args, stock.args, strict=True):
            mine.copy_(theirs)
        assert_matches(ours(), stock(), torch.bfloat16)
        card.trials += 1
        return {"stock": [10.0], "ours": [card.ours]}

    monkeypatch.setattr(measured, "card_of", lambda _: card.name)
    monkeypatch.setattr(running.clocks, "time_replays", time_replays)
    monkeypatch.setattr(running, "_MOST_SETS", 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusewright estimates")
        yield card


@pytest.fixture
def sites(card, monkeypatch):
    """Returns the sites of a model's first graph. Nothing is compiled, and the trials run op by op."""
    compile_fx = private_torch.compile_fx_module.compile_fx

    def unless_a_trial(module, *args, **kwargs):
        return module if running.IS_A_TRIAL.get() else compile_fx(module, *args, **kwargs)

    def sites_of(model, *args, hook="post_grad_custom_pre_pass", dynamic=False, **kwargs):
        found = []

        def decide_and_stop(graph):
            phase = fusewright.passes.sites.family.Phase["JOINT" if "joint" in hook else "SPLIT"]
            found.extend(fusewright.FusionPass(policy="measured", provider="inductor")._run(graph, phase))
            raise InterruptedError

        torch._dynamo.reset()
        with pytest.raises(Exception, match="InterruptedError"), torch.set_grad_enabled("joint" in hook):
            torch.compile(model, dynamic=dynamic, options={hook: decide_and_stop})(*args, **kwargs)
        return found

    monkeypatch.setattr(private_torch.compile_fx_module, "compile_fx", unless_a_trial)
    return sites_of
