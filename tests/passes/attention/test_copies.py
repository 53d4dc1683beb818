"""The copies that only move heads before or after tokens."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import fusewright
from tests.passes.attention.copying import (
    CHANNELS,
    COPIED,
    attended,
    heads,
    inputs,
    joined_with_heads_first,
    joined_with_tokens_first,
    made_contiguous,
    normed_and_rotated,
    spared,
)
from tests.passes.common import each, targets
from tests.support import DEVICE, assert_matches, rewritten

aten = torch.ops.aten


@each("fn", COPIED)
def test_no_copy_is_left(fn):
    report = rewritten(fn, *inputs(), provider="triton")
    assert spared(report) == 1
    assert aten.clone.default not in targets(report)


@each("fn", {"heads first": joined_with_heads_first, "tokens first": joined_with_tokens_first})
def test_one_samples_products_are_joined_as_matrices(fn):
    report = rewritten(fn, *inputs(batch=1), skip="projections")
    cats = report.graphs[0].after.graph.find_nodes(op="call_function", target=aten.cat.default)
    assert spared(report) == 1
    assert [node.meta["val"].ndim for node in cats][1:] == [2, 2]


def returns_its_cache(text, image, weights):
    query, key, value = (heads(image, own).contiguous() for own in weights)
    return attended(query, key, value), query, key, value


def returns_a_function_of_its_query(text, image, weights):
    query = heads(image, weights[0]).contiguous()
    return attended(query, query, query), query.cos()


def reads_by_strides(text, image, weights):
    query = heads(image, weights[0]).contiguous()
    return attended(query, query, query) + query.as_strided((CHANNELS,), (1,))


def aligns_its_operands(text, image, weights):
    return attended(*(heads(image, own)[..., 1:9].contiguous() for own in weights))


def contiguous(image, weights):
    return [heads(image, own).contiguous() for own in weights]


def returns_two_copies(text, image, weights):
    query, key, value = contiguous(image, weights)
    return attended(query, key, value), (turned := (key * 2).transpose(1, 2)).contiguous(), turned.flatten(2)


LEFT = {
    "its copies would be one": returns_two_copies,
    "unaligned": aligns_its_operands,
    "returned": returns_its_cache,
    "its layout reaches an output": returns_a_function_of_its_query,
    "read by its strides": reads_by_strides,
    "several samples": joined_with_tokens_first,
}


@each("fn", LEFT)
def test_a_copy_stays_if_someone_could_tell(fn):
    report = rewritten(fn, *(given := inputs()))
    assert spared(report) == 0
    assert [x.stride() for x in tree_leaves(report.output)] == [x.stride() for x in tree_leaves(fn(*given))]


@torch.no_grad()
def test_a_size_that_depends_on_the_keys_values():
    def fn(text, image, weights):
        query, key, value = contiguous(image, weights)
        return attended(query, key, value), key[key[..., 0] > 0].sum()

    compiled = torch.compile(fn, backend=fusewright.backend(policy="always", codegen="none"), fullgraph=True)
    assert_matches(compiled(*(given := inputs())), fn(*given))


def test_two_calls_that_share_their_operands_are_one_site():
    def fn(text, image, weights):
        query, key, value = contiguous(image, weights)
        return [F.scaled_dot_product_attention(own, key, value).sum(1) for own in (query, query.sin())]

    report = rewritten(fn, *inputs())
    assert spared(report) == 1
    assert "no copy" in report.to_html()


@pytest.mark.slow
@torch.no_grad()
def test_inductor_still_knows_what_shares_memory():
    def fn(text, image, weights, index):
        query, key, value = contiguous(image, weights)
        sums = key.cos().sum(2)
        return attended(query, key, value), sums[1:] @ sums.index_put((index,), sums[0])[1:].mT

    given = *inputs(), torch.ones(1, dtype=torch.int64, device=DEVICE)
    assert_matches(torch.compile(fn, backend=fusewright.backend(policy="always"))(*given), fn(*given))


def test_training_keeps_what_its_backward_reads():
    text, image, weights = inputs()
    report = fusewright.explain(made_contiguous, policy="always")(text, image, weights.requires_grad_())
    assert spared(report) == 0
    outputs = report.output, made_contiguous(text, image, weights)
    assert_matches(*(torch.autograd.grad(own.sum(), weights) for own in outputs))


@pytest.mark.slow
@torch.no_grad()
def test_inductor_gives_eagers_values_at_any_length():
    def fn(*given):
        return joined_with_heads_first(*given), normed_and_rotated(*given)

    compiled = torch.compile(fn, backend=fusewright.backend(policy="always", only="attention"))
    torch._dynamo.maybe_mark_dynamic((given := inputs(batch=1))[1], 1)
    out, (code,) = run_and_get_code(compiled, *given)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches((out, compiled(*(later := inputs(batch=1, image=20)))), (fn(*given), fn(*later)))
    assert code.count("# alias") >= 4  # each product of the key and the value is written in its place
