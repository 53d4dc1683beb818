"""The ways in, beside other threads, later compilations, and Inductor's own settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor import config, custom_graph_pass

import fusewright
from tests.passes.common import chain, swiglu, tensors
from tests.support import ALWAYS, QUICK, assert_matches, executed_ops, randn

HOOK = "post_grad_custom_pre_pass"
WAIT = 120  # seconds


def ops_run_by(compiled, family="glu"):
    fn, inputs = chain(family)
    assert_matches(compiled(*inputs), fn(*inputs))
    with executed_ops() as executed:
        compiled(*inputs)
    return executed


def test_installed_holds_on_another_thread():
    with fusewright.installed(**QUICK), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ops_run_by, torch.compile(swiglu)).result(WAIT) == {"glu": 1}


def test_installed_runs_after_a_pass_that_is_given_as_an_option():
    seen = []
    with fusewright.installed(**QUICK):
        assert ops_run_by(torch.compile(swiglu, options={HOOK: seen.append})) == {"glu": 1}
    assert len(seen) == 1


class GatedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return swiglu(gradient, *ctx.saved_tensors)


def test_installed_holds_for_a_backward_that_runs_after_the_scope():
    x, gradient = tensors((3, 8), (3, 8))
    with fusewright.installed(**QUICK):
        out = torch.compile(GatedGradient.apply)(x.requires_grad_())
    assert_matches(torch.autograd.grad(out, x, gradient, retain_graph=True)[0], swiglu(gradient, x.detach()))
    with executed_ops() as executed:
        torch.autograd.grad(out, x, gradient)
    assert executed == {"glu": 1}


def test_scopes_that_overlap_on_two_threads_leave_nothing_behind():
    compile_fx = torch._inductor.compile_fx.compile_fx
    first, second = fusewright.installed(only="rope"), fusewright.installed(**QUICK)
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result(WAIT)
        first.__exit__(None, None, None)
        assert ops_run_by(torch.compile(swiglu)) == {"glu": 1}
        other.submit(second.__exit__, None, None, None).result(WAIT)
        assert other.submit(getattr, config, HOOK).result(WAIT) is getattr(config, HOOK) is None
    assert torch._inductor.compile_fx.compile_fx is compile_fx


def broken(gate, up):
    hidden = swiglu(gate, up)
    torch._dynamo.graph_break()
    return swiglu(hidden, up)


def test_explain_from_several_threads_at_once():
    inputs, start = chain("glu")[1], threading.Barrier(3, timeout=WAIT)

    def explained(_):
        start.wait()
        return [fusewright.explain(broken, **ALWAYS)(*inputs) for _ in range(2)]

    with ThreadPoolExecutor(3) as pool:
        reports = [report for own in pool.map(explained, range(3), timeout=WAIT) for report in own]

    for report in reports:
        assert (report.counts, len(report.graph_breaks)) == ({"glu": 2}, 1)
        assert_matches(report.output, broken(*inputs))


@pytest.mark.parametrize("way_in", ["backend", "installed", "option"])
def test_a_mode_with_no_passes_says_so(way_in):
    ways = {
        "backend": lambda: torch.compile(swiglu, backend="fusewright", mode="lite"),
        "installed": lambda: fusewright.installed()(torch.compile(swiglu, mode="lite")),
        "option": lambda: torch.compile(
            swiglu, options={**torch._inductor.lite_mode_options, HOOK: fusewright.FusionPass()}
        ),
    }
    with pytest.warns(RuntimeWarning, match='fuses nothing: .*mode="lite"'):
        assert ops_run_by(ways[way_in]()) == {}


def test_a_compiled_function_gives_its_configuration():
    ours, stock = (torch.compile(swiglu, backend=b, mode="max-autotune") for b in ("fusewright", "inductor"))
    own, stocks = ours.get_compiler_config(), stock.get_compiler_config()
    assert {name for name in stocks if own[name] != stocks[name]} == {HOOK, "joint_custom_post_pass"}
    assert fusewright.backend(skip="glu").get_compiler_config()[HOOK] == fusewright.FusionPass(skip="glu")
    assert torch.compile(swiglu, backend="eager").get_compiler_config() is None


@pytest.mark.skipif(not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"), reason="torch has no such pass")
@pytest.mark.parametrize("is_inference", [True, False])
def test_without_codegen_another_pass_is_told_whether_it_is_inference(is_inference):
    told = []

    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    inputs = [x.requires_grad_(not is_inference) for x in chain("glu")[1]]
    compiled = torch.compile(swiglu, backend=fusewright.backend(**ALWAYS), options={HOOK: Aware()})
    assert_matches(compiled(*inputs), swiglu(*inputs))
    assert told == [is_inference]


def test_the_backend_goes_the_way_that_a_plug_in_wraps(monkeypatch):
    wrapper, seen = torch._TorchCompileInductorWrapper, []
    call = wrapper.__call__

    def set_up_and_call(self, model, inputs):
        seen.append(self.config["epilogue_fusion"])
        return call(self, model, inputs)

    monkeypatch.setattr(wrapper, "__call__", set_up_and_call)
    compiled = torch.compile(swiglu, backend=fusewright.backend(**QUICK), options={"epilogue_fusion": False})
    assert (ops_run_by(compiled), seen) == ({"glu": 1}, [False])


@pytest.mark.slow
def test_installed_leaves_inductor_a_graph_that_it_can_compile_whatever_codegen_says():
    """On a CPU, flex attention has a backward pass only when it runs op by op."""

    def attend(x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x, mask = randn(2, 2, 16, 16).requires_grad_(), randn(2, 1, 16, 16) > -1
    with fusewright.installed(policy="always", codegen="none"):
        assert_matches(torch.compile(attend)(x, mask), attend(x, mask))
