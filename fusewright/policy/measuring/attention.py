"""Cuts attention on many tokens out of its graph, and has the pass itself rewrite one side."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import Graph, Node

from fusewright.common import private_torch
from fusewright.common.sizes import hint
from fusewright.passes.attention import copies, many_queries
from fusewright.passes.attention.copies import Copies
from fusewright.passes.attention.many_queries import CHOSEN_BACK_ENDS, Grouping, LongAttention, Plan
from fusewright.passes.attention.masks import HIDES, Mask
from fusewright.passes.attention.rewiring import Rewirer
from fusewright.passes.graph import kinds, lifetimes, memo
from fusewright.passes.graph.facts import GraphFacts
from fusewright.passes.graph.values import (
    Value,
    aten,
    broadcast,
    call,
    dtype,
    evaluate,
    example,
    is_tensor,
    op_of,
    source,
    take,
    with_arguments,
)
from fusewright.passes.rewriting.building import Builder
from fusewright.policy.measuring.fusions import with_producers
from fusewright.policy.measuring.trials import Copy, Input, Trial, described

_ALIGNMENT = 8  # elements in a row of the bias
_BACKWARDS = {own.backward for own in CHOSEN_BACK_ENDS.values()}
_SAME_VALUES = (operator.getitem, aten.alias, aten.detach)
_NO_DRAWS = {"dropout_p": 0.0}  # which would move the model's random numbers on

Edit = Callable[[Graph, GraphFacts, Callable[[Node], Node]], None]  # the last gives a node's copy


def of_a_plan(site: LongAttention, plan: Plan) -> Trial:
    """With its backward. Only what is outside the mask's band is hidden, which leaves the fewest blocks to skip."""
    assert site.mask
    calls, name = [site.call, *site.backwards], "attn_mask" if "attn_mask" in site.given else "attn_bias"
    shared = site.given | _NO_DRAWS | {name: _band(example(site.given[name]), site.mask, *map(hint, site.scores[-2:]))}
    nodes = {*_with_their_results(calls), *(site.grouping.nodes if isinstance(site.grouping, Grouping) else ())}
    later = (own for own in sorted(nodes) if own > site.backwards[0] and is_tensor(own)) if site.backwards else ()
    gradients = [own for own in later if not nodes.issuperset(kinds.readers(own))]

    def rewire(graph: Graph, facts: GraphFacts, _: object) -> None:
        (found,) = many_queries.recognise(facts)
        assert isinstance(found, LongAttention), found
        rewirer = Rewirer(graph, facts)
        rewirer.apply(found, plan)
        rewirer.erase_what_died()

    return _edited(nodes, [site.root, *gradients], {own: with_arguments(own, **shared) for own in calls}, rewire)


def of_copies(site: Copies) -> Trial:
    """With the light work before the call, into which Inductor may fuse a copy."""
    result = site.of_the_result or many_queries.output(site.call, 0)
    assert result
    nodes = {*_with_their_results([site.call]), *_between(site.before, site.call), *site.products, result}

    def spare(graph: Graph, facts: GraphFacts, copy_of: Callable[[Node], Node]) -> None:
        end, last = graph.output_node(), copy_of(result)
        end.args = ([],)  # what is returned would keep its strides
        after = last if site.of_the_result else None
        copies.spare(Copies(copy_of(site.call), list(map(copy_of, site.before)), after), Builder(graph, facts))
        end.args = ([source(last) if after else last],)

    return _edited(with_producers(nodes), [result], {site.call: with_arguments(site.call, **_NO_DRAWS)}, spare)


def _edited(nodes: Collection[Node], results: Sequence[Node], replaced: Mapping[Value, Value], edit: Edit) -> Trial:
    """Fake tensors must be in force."""
    inputs: dict[Node, int] = {}
    sides = [Copy(nodes, inputs, replaced) for _ in range(2)]
    stock, ours = (side.finished(list(map(side.of, results))) for side in sides)
    trial = Trial(stock, ours, [described(example(node)) for node in inputs])
    with memo.paused(), private_torch.without_autocast():
        for module in (stock, ours):
            _give_examples(module.graph, trial.inputs)
        edit(ours.graph, GraphFacts(ours.graph), sides[1].of)
        for module in (stock, ours):
            module.graph.eliminate_dead_code()
            _save_for_the_backward(module.graph)
            module.recompile()
    return trial


def _give_examples(graph: Graph, inputs: Sequence[Input]) -> None:
    for node, like in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["val"] = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)
    for node in (node for node in graph.nodes if node.op == "call_function"):
        node.meta["val"] = evaluate(node)


def _save_for_the_backward(graph: Graph) -> None:
    """As the partitioner would. In one graph, Inductor computes an operand anew for each call, a mask for each head."""
    operands = (own for node in graph.nodes if op_of(node) in _BACKWARDS for own in node.all_input_nodes)
    for base in sorted(filter(kinds.is_fusible, set(map(lifetimes.base_of, operands)))):
        readers = list(base.users)
        with graph.inserting_after(base):
            saved = graph.call_function(private_torch.force_stride_order, (base, list(example(base).stride())))
        for reader in readers:
            reader.replace_input_with(base, saved)


def _band(bias: torch.Tensor, mask: Mask, queries: int, keys: int) -> Value:
    outer = [hint(size) if hint(step) else 1 for size, step in zip(bias.shape[:-2], bias.stride(), strict=False)]
    sizes = [*outer, queries, keys + -keys % _ALIGNMENT]
    hidden = call(aten.full.default, sizes, HIDES, dtype=bias.dtype, device=bias.device)
    ahead, behind = (int(min(max(reach, 0), queries + keys)) for reach in (mask.ahead, mask.behind))
    sides = call(aten.triu.default, hidden, ahead + 1), call(aten.tril.default, hidden, -behind - 1)
    return broadcast(take(call(aten.add.Tensor, *sides), range(keys)), [*map(hint, bias.shape[:-2]), queries, keys])


def _with_their_results(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from _with_their_results(own for own in node.users if op_of(own) in _SAME_VALUES)


def _between(firsts: Sequence[Node], last: Node) -> set[Node]:
    """These, and the light work on them before the last. An index is left out, since it might be out of range."""
    found = list(firsts)
    for node in found:
        light = (user for user in node.users if user < last and kinds.is_fusible(user) and is_tensor(user))
        found += [user for user in light if dtype(user).is_floating_point and user not in found]
    return set(found)
