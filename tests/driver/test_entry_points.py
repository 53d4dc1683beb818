"""The three ways in, and their settings."""

from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import ConstructorMoverPass
from torch.func import functionalize
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from tests.passes.common import BLOCK_SITES, block, block_inputs, chain, fused_ops
from tests.support import ALWAYS, QUICK, assert_matches, executed_ops, exported, ops_in, rewritten

HOOK = "post_grad_custom_pre_pass"


@pytest.fixture(autouse=True)
def no_compile_cache():
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class TheirPass(CustomGraphPass):
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph):
        self.graphs += 1

    def uuid(self):
        return "theirs"


def ops_run_by(compiled):
    fn, inputs = chain("adaln")
    assert_matches(compiled(*inputs), fn(*inputs))
    with executed_ops() as executed:
        compiled(*inputs)
    return executed


ADALN = chain("adaln")[0]


def test_the_pass_as_an_option():
    assert ops_run_by(torch.compile(ADALN, options={HOOK: fusewright.FusionPass(**QUICK)})) == {"adaln": 1}


def test_installed_keeps_another_pass_and_restores_it():
    theirs = TheirPass()
    with config.patch({HOOK: theirs}):
        with pytest.raises(KeyError), fusewright.installed(**QUICK):
            assert ops_run_by(torch.compile(ADALN)) == {"adaln": 1}
            raise KeyError
        assert getattr(config, HOOK) is theirs
    assert theirs.graphs == 1
    assert not getattr(config, HOOK)


@pytest.mark.parametrize("codegen", ["inductor", "none"])
@pytest.mark.parametrize("given_as", ["config", "option", "function"])
def test_the_backend_runs_beside_another_pass(given_as, codegen):
    theirs = TheirPass()
    options = {HOOK: theirs} if given_as == "option" else None
    installed = {"config": theirs, "option": None, "function": theirs.__call__}[given_as]
    with config.patch({HOOK: installed}):
        compiled = torch.compile(ADALN, backend=fusewright.backend(**QUICK, codegen=codegen), options=options)
        assert ops_run_by(compiled) == {"adaln": 1}
        assert getattr(config, HOOK) == installed
    assert theirs.graphs == 1


def test_the_backend_honours_mode_and_options():
    seen = []
    options = {HOOK: lambda graph: seen.append(config.epilogue_fusion), "epilogue_fusion": False}
    ops_run_by(torch.compile(ADALN, backend=fusewright.backend(**QUICK), options=options))
    with config.patch({HOOK: lambda graph: seen.append(config.max_autotune)}):
        ops_run_by(torch.compile(ADALN, backend=fusewright.backend(**QUICK), mode="max-autotune-no-cudagraphs"))
    assert seen == [False, True]
    with pytest.raises(Exception, match="no_such_option"):
        ops_run_by(torch.compile(ADALN, backend="fusewright", options={"no_such_option": 1}))


def test_twelve_equal_backends_compile_once():
    counters.clear()
    fn, inputs = chain("adaln")
    for place in range(12):
        only = ["rope", "adaln"][:: 1 if place % 2 else -1]
        assert_matches(torch.compile(fn, backend=fusewright.backend(**ALWAYS, only=only))(*inputs), fn(*inputs))
    assert counters["stats"]["unique_graphs"] == 1
    assert ops_run_by(torch.compile(fn, backend=fusewright.backend(**ALWAYS, only="glu"))) == {}


def traced(inputs, mode):
    # Twice, because rms_norm shows its in-place step only once it is decomposed.
    decomposed = make_fx(block, tracing_mode=mode)(*inputs)
    return make_fx(functionalize(decomposed), tracing_mode=mode)(*inputs)


TRACERS = {
    "real": lambda inputs: traced(inputs, "real"),
    "symbolic": lambda inputs: traced(inputs, "symbolic"),
    "export": lambda inputs: exported(block, inputs).graph_module,
    "core ATen": lambda inputs: exported(block, inputs).run_decompositions().graph_module,
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_the_pass_on_a_graph(trace):
    inputs = block_inputs()
    module = trace(inputs)
    fusewright.FusionPass(policy="always", skip="projections")(module.graph)
    assert ops_in(module.graph) == ["adaln", "glu", "qk_rope", "residual_adaln", "residual_gate"]
    assert_matches(module(*inputs), block(*inputs))


def test_an_exported_detach_still_stops_the_gradient():
    def fn(x, gate, branch):
        return x + gate.detach() * branch

    inputs = [x.requires_grad_() for x in chain("residual_gate")[1]]
    module = exported(fn, inputs).module()
    fusewright.FusionPass(policy="always")(module.graph)
    assert ops_in(module.graph) == ["residual_gate"]
    assert_matches(*(torch.autograd.grad(run(*inputs).sum(), inputs, allow_unused=True) for run in (module, fn)))


def exported_in_half():
    def upcasting(x, scale, shift):
        return ADALN(x.float(), scale.float(), shift.float()).to(x.dtype)

    inputs = chain("adaln", dtype=torch.bfloat16)[1]
    return exported(upcasting, inputs).run_decompositions().graph_module, inputs, upcasting(*inputs)


def test_a_fused_graph_keeps_exports_checks_of_its_inputs():
    module, (x, *others), expected = exported_in_half()
    fusewright.FusionPass(policy="always")(module.graph)
    module.graph.lint()
    assert ops_in(module.graph) == ["adaln"]
    assert_matches(module(x, *others), (expected,))
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        module(x.half(), *others)


def test_a_graph_with_nothing_to_fuse_keeps_all_of_exports_checks():
    module, _, _ = exported_in_half()
    before = [(node.target, node.kwargs) for node in module.graph.nodes]
    fusewright.FusionPass(only="rope")(module.graph)
    assert (torch.ops.aten._assert_tensor_metadata.default, mock.ANY) in before
    assert [(node.target, node.kwargs) for node in module.graph.nodes] == before


def test_the_pass_says_what_a_graph_lacks():
    module = torch.fx.symbolic_trace(lambda x: x + 1)
    with pytest.raises(ValueError, match=r'meta\["val"\]'):
        fusewright.FusionPass()(module.graph)
    with pytest.raises(TypeError, match=r"takes a torch\.fx\.Graph"):
        fusewright.FusionPass()(module)


@pytest.mark.parametrize(
    ("settings", "families"),
    [
        ({"only": "rope"}, ["rope"]),
        ({"only": ["glu", "adaln"], "skip": ("glu",)}, ["adaln"]),
        ({"skip": {"rope", "adaln", "projections"}}, ["glu", "residual_gate"]),
        ({"only": []}, []),
    ],
)
def test_only_and_skip(settings, families):
    report = rewritten(block, *block_inputs(), **settings)
    assert report.counts == {family: BLOCK_SITES[family] for family in families}
    assert bool(fused_ops(report)) == bool(families)


@pytest.mark.parametrize("way_in", ["backend", "FusionPass", "installed", "explain"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"polcy": "always"}, "unknown setting 'polcy'; choose from only, skip, policy"),
        ({"only": ["rotary"]}, "unknown family 'rotary'; choose from rope, glu"),
        ({"skip": 3}, "skip takes a family or several"),
        ({"policy": "never"}, "unknown policy 'never'; choose from profitable, measured, always"),
        ({"provider": "hip"}, "unknown provider 'hip'; choose from triton"),
        ({"codegen": None}, "unknown codegen None"),
    ],
)
def test_a_bad_setting_is_named(way_in, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(fusewright, way_in)(*[block] * (way_in == "explain"), **settings)


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_under_cuda_graphs_inductor_can_still_move_a_host_scalar(cudagraphs):
    def fn(x, scale, eps):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + scale)

    inputs = *torch.empty(2, 3, 8, device="meta"), torch.tensor(0.5, dtype=torch.float64)
    graph = make_fx(fn, tracing_mode="fake")(*inputs).graph
    with config.patch({"triton.cudagraphs": cudagraphs, "graph_partition": True}):
        fusewright.FusionPass(policy="always")(graph)
    eps = graph.find_nodes(op="placeholder")[-1]
    assert ops_in(graph) == ["adaln"]
    assert (eps in ConstructorMoverPass("meta", True, True).find_movable_constructors(graph, [eps])) == cudagraphs
