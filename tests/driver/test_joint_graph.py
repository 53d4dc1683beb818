"""The hook on the forward and backward graph as one, before it is decided what to save."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.passes.gradients.common import gradients, trainable
from tests.support import ALWAYS, QUICK, assert_matches, executed_ops, ops_in


def modulated(x, scale):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale)


def inputs():
    return trainable((2, 5, 16), (2, 1, 16))


def backward_ops(compiled):
    """Checks the gradients."""
    given = inputs()
    assert_matches(gradients(compiled(*given), given), gradients(modulated(*given), given))
    output = compiled(*given)
    with executed_ops() as ran:
        gradients(output, given)
    return ran


def test_the_report_has_the_joint_graph_and_then_the_forward_one():
    report = fusewright.explain(modulated, **ALWAYS)(*inputs())
    assert [(site.family, site.outcome, site.op) for site in report.sites] == [
        ("adaln", "fused", "chain"),
        ("adaln", "fused", "adaln"),
    ]
    assert [ops_in(pair.after.graph) for pair in report.graphs] == [["chain"], ["adaln"]]


@torch.no_grad()
def test_inference_has_no_joint_graph():
    assert len(fusewright.explain(modulated, **ALWAYS)(*inputs()).graphs) == 1


@pytest.mark.slow
@torch._inductor.config.patch(force_disable_caches=True)
def test_options_fill_both_hooks_after_the_users_passes():
    seen = []
    theirs = {"joint_custom_post_pass": lambda graph: seen.append(ops_in(graph)), "epilogue_fusion": False}
    options = fusewright.FusionPass(**QUICK).options(theirs)
    assert backward_ops(torch.compile(modulated, options=options)) == {"chain": 1}
    assert (seen, options["epilogue_fusion"], len(theirs)) == ([[]], False, 2)


@pytest.mark.slow
def test_the_first_hook_alone_gives_right_gradients():
    options = {"post_grad_custom_pre_pass": fusewright.FusionPass(**QUICK)}
    assert backward_ops(torch.compile(modulated, options=options)) != {"chain": 1}


@pytest.mark.slow
def test_a_scope_joins_the_hook_after_the_users_pass_and_leaves_it():
    seen = []

    def theirs(graph):
        seen.append(ops_in(graph))

    with torch._inductor.config.patch(joint_custom_post_pass=theirs, force_disable_caches=True):
        with fusewright.installed(**QUICK):
            assert backward_ops(torch.compile(modulated)) == {"chain": 1}
        assert torch._inductor.config.joint_custom_post_pass is theirs
    assert seen == [[]]
