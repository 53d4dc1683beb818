"""The Python in the README and the manual runs as written."""

import contextlib
import json
import logging

import pytest
import torch
import torch.distributed as dist

import fusewright
from tests.decoders import decoder
from tests.manual import snippets
from tests.models import Stack
from tests.support import CHECKOUT, DEVICE, assert_matches, rewritten, sampled

PAGES = [page for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))] if snippets(page)]
PAGES.remove(CHECKOUT / "docs/extending.md")  # tests/lowerings/extending runs it, with the packages that it needs
PAGES.remove(CHECKOUT / "docs/recipes.md")  # and tests/test_recipes.py this


@contextlib.contextmanager
def one_rank():
    class Attention:
        def exchange(self, x):
            return x

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tensors = {name: torch.randn(2, 8) for name in ("x", "routed", "shared")}
        yield {"group": dist.group.WORLD, "Attention": Attention, "compiled": torch.neg, **tensors}
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def a_language_model():
    model = decoder("qwen3", torch.float32, DEVICE)
    model.generation_config.max_new_tokens = 3
    yield {"decoder": model, "prompts": {"input_ids": torch.tensor([[5, 6, 7]], device=DEVICE)}}


# What a page takes for granted, beyond torch, fusewright, a model and its inputs.
GIVEN = {"collectives.md": one_rank, "decoding.md": a_language_model}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", sampled(PAGES, *(page for page in PAGES if page.name != "compare.md")), ids=lambda page: page.name
)
def test_the_snippets_run(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fusewright.keep_eager, "by_backend", dict(fusewright.keep_eager.by_backend))
    caplog.set_level(logging.NOTSET, "fusewright")  # which restores the level afterwards
    model, inputs = Stack(2), tuple(Stack.inputs())

    with GIVEN.get(page.name, lambda: contextlib.nullcontext({}))() as given, torch.no_grad():
        scope = {"torch": torch, "fusewright": fusewright, "model": model, "inputs": inputs, **given}
        for snippet in snippets(page):
            exec(compile(snippet, page, "exec"), scope)
        if isinstance(scope["model"], torch.nn.Module):  # compiling is lazy
            assert_matches(scope["model"](*inputs), model(*inputs))


def outline(value):
    if isinstance(value, dict):
        return {key: None if key in ("counts", "shape") else outline(item) for key, item in value.items()}
    return outline(value[0]) if isinstance(value, list) and value else None


def test_the_json_in_the_manual_has_the_keys_of_a_report():
    (shown,) = map(json.loads, snippets(CHECKOUT / "docs/report.md", "json"))
    written = json.loads(rewritten(Stack(1), *Stack.inputs(), verify=True).to_json())
    assert outline(shown) == outline(written)
    assert shown["format_version"] == written["format_version"]
