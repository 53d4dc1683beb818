"""Has Inductor write the launches of our kernels with no GPU, and then compiles them for an H100 or interprets them.

A script, because Triton must be imported with its interpreter off. It prints JSON.
"""

import copy
import functools
import json
import re
import sys
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch._dynamo.testing import rand_strided
from torch._inductor import async_compile, codecache, config
from torch._inductor.codegen import triton_utils
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

import fusewright
from benchmarks.options import Options
from benchmarks.workloads.models import diffusion
from benchmarks.workloads.serving import SERVING
from fusewright.kernels.triton import addressing
from fusewright.lowerings.providers.triton import TritonProvider, plan
from tests import decoders, interpreter, mixtures
from tests.passes.common import adaln, cat, interleave, pairs, rms_norm, rope, turn
from tests.passes.merging import neighbours
from tests.passes.quantize.spellings import in_float8
from tests.support import assert_matches

launched = []


class CompiledOnly:
    def __init__(self, kernel, configs, triton_meta, **_):
        self.kernel, self.meta = kernel, triton_meta
        self.options = {"num_warps": configs[0]["num_warps"], "debug": True, "sanitize_overflow": False}

    def run(self, *arguments, **options):
        meta = self.meta
        source = triton.compiler.ASTSource(self.kernel, meta["signature"], meta["constants"], meta["configs"][0])
        launched.append(triton.compile(source, GPUTarget("cuda", 90, 32), self.options).asm["ptx"])


@functools.cache
def interpreted(function):
    return InterpretedFunction(function)


def call_interpreted(function, *args, **named):
    return (addressing._interpreted_bound if function.__name__ == "bound" else interpreted(function.fn))(*args, **named)


class Interpreted(CompiledOnly):
    def run(self, *arguments, **options):
        given, (*_, programs, _, _), constants = iter(arguments), arguments, self.meta["constants"]
        values = [constants[name] if name in constants else next(given) for name in self.kernel.arg_names]
        interpreted(self.kernel.fn)[(programs,)](*values)


class Tried(Interpreted):
    """Runs as Inductor does for the C++ wrapper: on new tensors, each only as large as its argument says."""

    def run(self, *arguments, **options):
        fresh = [rand_strided(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in arguments]
        spans = [(x.data_ptr(), x.untyped_storage().nbytes()) for x in fresh if torch.is_tensor(x)]

        def check(pointers, mask):
            used = pointers.data[mask.data]
            assert sum((used >= start) & (used < start + size) for start, size in spans).all(), self.kernel

        load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store
        with mock.patch.multiple(
            interpreter_builder,
            create_masked_load=lambda at, mask, *rest: check(at, mask) or load(at, mask, *rest),
            create_masked_store=lambda at, x, mask, *rest: check(at, mask) or store(at, x, mask, *rest),
        ):
            super().run(*fresh)
        launched.append(self.kernel.__name__)


def load(launcher, _, name, source, device_str=None):
    with mock.patch.object(triton_heuristics, "user_autotune", lambda **given: lambda k: launcher(k, **given)):
        return getattr(codecache.PyCodeCache.load(source), name)


def partial_rope(qkv, weight, cos, sin):
    q, k, _ = (rms_norm(x, weight) for x in qkv.unflatten(-1, (3, -1, 128)).unbind(2))
    return [cat(rope(x[..., :96], cos, sin), x[..., 96:]) for x in (q, k)]


def joined_streams(text, image, cos, sin):
    return interleave(*turn(*pairs(cat(rms_norm(text), rms_norm(image), dim=1)), cos, sin))


def gathered_gate(x, branch, table, index):
    gate, scale, shift = (part[index] for part in table.chunk(3, -1))
    x = x + gate * branch
    return x, adaln(x, scale, shift)


def int8_matmul(x, weight):
    return torch._int_mm(x, weight.T) * 0.5


def empty(*shapes, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


serving = SERVING["tp1-16"](Options("cpu"))
CHAINS = [
    (serving.function, serving.inputs()),
    (partial_rope, empty((2, 50, 3072), (128,), (50, 1, 96), (50, 1, 96))),
    (joined_streams, empty((2, 9, 6, 128), (2, 50, 6, 128), (59, 1, 64), (59, 1, 64))),
    (gathered_gate, [*empty((2, 50, 1160), (2, 50, 1160), (5, 3480)), torch.zeros(50, dtype=torch.int64)]),
    (int8_matmul, empty((50, 256), (128, 256), dtype=torch.int8)),
]


def other_kernels(function, dynamic):
    """Checks the values, and returns how many kernels Inductor adds to ours."""
    compiled = torch.compile(function, backend=fusewright.backend(policy="always", provider="triton"), dynamic=dynamic)
    ours = neighbours.inputs()
    eagers = [x.clone() for x in ours]
    out, (code,) = run_and_get_code(compiled, *ours)
    assert_matches((out, ours), (function(*eagers), eagers), torch.bfloat16)
    return len(re.findall(r"^ +cpp_fused", code, re.MULTILINE))


def launch_each_chain(dynamic):
    async_compile.AsyncCompile.triton = lambda *args, **_: load(CompiledOnly, *args)
    backend = fusewright.backend(policy="always", provider="triton")
    for function, inputs in CHAINS:
        torch.compile(function, backend=backend, dynamic=dynamic)(*inputs)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            narrower = *empty((2, 50, 99), (2, 50, 99), (5, 297)), CHAINS[3][1][-1]
            torch.compile(gathered_gate, backend=backend, dynamic=True)(*narrower)
    return launched


def interpret_with(launcher):
    async_compile.AsyncCompile.triton = lambda *args, **_: load(launcher, *args)
    triton.JITFunction.__call__ = call_interpreted
    interpreter.patch_the_language_once_a_launch()
    interpreter.skip_overflow_checks()
    interpreter.round_like_a_gpu()


def try_each_launch(dynamic):
    interpret_with(Tried)
    backend = fusewright.backend(policy="always", provider="triton")
    placed = [*neighbours.WRITES.values(), *(function for function, _ in neighbours.CATS.values())]
    for function, inputs in [*CHAINS, *((function, neighbours.inputs()) for function in placed)]:
        torch.compile(function, backend=backend, dynamic=dynamic)(*inputs)
    return launched


def count_copies(dynamic):
    interpret_with(Interpreted)
    writes = neighbours.WRITES | neighbours.TWO_WRITES | neighbours.NOT_IN_PLACE
    return {name: other_kernels(function, dynamic) for name, function in writes.items()}


@torch.no_grad()
def diffusion_models(dynamic):
    """Checks a small model of each kind against eager, and returns how many chains its wrapper launches."""
    interpret_with(Interpreted)
    found = {}
    for build in (diffusion.sd3, diffusion.cogvideox):
        task = build(Options("cpu", small=True))
        compiler = {"backend": fusewright.backend(policy="always", provider="triton"), "dynamic": dynamic}
        out, (code,) = run_and_get_code(task.bind(compiler))
        got, wanted = (tree_leaves(own)[0].float() for own in task.compare(out)["output"])
        assert (got - wanted).norm() < 0.01 * wanted.norm()
        found[build.__name__] = len(re.findall(r"^ +fusewright_\w+\.run", code, re.MULTILINE))
    return found


def float8_layer(dynamic):
    interpret_with(Interpreted)

    def fn(x, y, m):
        return (total := x + m * y), in_float8(adaln(total, m, m)), in_float8(y, torch.float8_e5m2)

    compiled = torch.compile(fn, backend=fusewright.backend(policy="always", provider="triton"), dynamic=dynamic)
    found, (code,) = run_and_get_code(compiled, *(inputs := neighbours.inputs()[:3]))
    for got, wanted in zip(*map(tree_leaves, (found, fn(*inputs))), strict=True):
        assert (got.float() - wanted.float()).abs().gt(1e-5).float().mean() < 0.01
    return len(re.findall(r"^ +cpp_fused", code, re.MULTILINE))


@torch.no_grad()
def strides_of_a_transposed_stream(dynamic):
    """Wan's stream starts as a contiguous copy of its patches' transpose. Returns the strides that it is given."""
    interpret_with(Interpreted)

    def fn(patches, m):
        return adaln(patches.transpose(1, 2).contiguous(), m, m)

    inputs = torch.randn(2, 48, 30), torch.randn(2, 1, 48)
    compiled = torch.compile(fn, backend=fusewright.backend(policy="always", provider="triton"), dynamic=dynamic)
    out, (code,) = run_and_get_code(compiled, *inputs)
    assert_matches(out, fn(*inputs))
    return sorted({*re.findall(r"empty_strided_cpu\(\(2, 30, 48\), \(([^)]*)\)", code)})


def rolled(cache, cos, sin, slots):
    cache[:, :, slots] = rope(cache, cos, sin)


@torch.no_grad()
def roll_a_cache(dynamic):
    """Each row is read from one slot and written to another, so that cannot be done in place."""
    interpret_with(Interpreted)
    ours = torch.randn(2, 2, 12, 16), torch.randn(12, 16), torch.randn(12, 16), torch.arange(12).roll(-1)
    eagers = copy.deepcopy(ours)
    compiled = torch.compile(rolled, backend=fusewright.backend(policy="always", provider="triton"), dynamic=dynamic)
    _, (code,) = run_and_get_code(compiled, *ours)
    assert_matches((None, ours), (rolled(*eagers), eagers))
    return "fusewright_rotary_chain" in code


def train(dynamic):
    """Checks each step's gradients, and returns how often the backward wrapper launches each of our kernels."""
    interpret_with(Interpreted)
    model = decoders.decoder("qwen3", torch.float32, "cpu").requires_grad_()
    backend = fusewright.backend(policy="always", provider="triton", skip="attention")
    compiled = torch.compile(model, backend=backend)

    def step(run, tokens):
        return torch.autograd.grad(run(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))

    tokens, later = (torch.randint(model.config.vocab_size, shape) for shape in ((3, 50), (2, 47)))
    torch._dynamo.maybe_mark_dynamic(tokens, [0, 1] * dynamic)
    found, (_, backward) = run_and_get_code(step, compiled, tokens)
    assert_matches(found, step(model, tokens))
    with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
        assert_matches(step(compiled, later), step(model, later))
    return Counter(re.findall(r"^ +fusewright_([a-z]+)_\w+\.run", backward, re.MULTILINE))


def gradient_allocations(dynamic):
    """How many tensors a backward pass allocates that are as large as the GELU's, and as the norm's."""
    interpret_with(Interpreted)

    def fn(x, weight, bias, scale, down):
        return F.gelu(F.linear(F.layer_norm(x, [32]) * scale, weight, bias), approximate="tanh") @ down

    def step(run):
        return torch.autograd.grad(run(*inputs), inputs, given)

    inputs = [
        torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, 75, 32), (96, 32), 96, (2, 1, 32), (96, 8))
    ]
    given = torch.randn(2, 75, 8).bfloat16()
    compiled = torch.compile(fn, backend=fusewright.backend(policy="always", provider="triton"))
    found, (_, backward) = run_and_get_code(step, compiled)
    assert_matches(found, step(fn))
    assert backward.count("fusewright_columns_chain_") >= 2
    return [len(re.findall(rf"= empty_strided_cpu\(\((150|2, 75), {width}\)", backward)) for width in (96, 32)]


@torch.no_grad()
def decode(dynamic):
    """Checks each step, and returns the last wrapper's calls. A dynamic one serves later requests of other sizes."""
    interpret_with(Interpreted)
    model, codes = decoders.decoder("qwen3", torch.float32, "cpu"), []
    compiled = torch.compile(model, backend=fusewright.backend(policy="always", provider="triton"))
    for batch, length in ((3, 40), (2, 70), (4, 33)) if dynamic else ((1, 70),):
        eagers = copy.deepcopy(ours := decoders.step_arguments(model, batch, length=length))
        with mock.patch.object(GraphLowering, "save_output_code", codes.append):
            logits = compiled(**ours).logits
        assert_matches((logits, decoders.cached(ours)), (model(**eagers).logits, decoders.cached(eagers)))
    assert len(codes) == 1 + dynamic
    calls = codes[-1].partition("def call(")[2].partition("return (")[0]
    assert not re.search(r"empty_strided_cpu\(\(\w+, 2, (s\d+|70), 32\)", calls), "a cache is copied"
    return re.findall(r"^ +(cpp_fused|extern_kernels|fusewright_\w+)", calls, re.MULTILINE)


@torch.no_grad()
def mixture_layer(dynamic):
    """Checks a layer and its residual sum in both spellings, and returns the calls of each wrapper."""
    interpret_with(Interpreted)
    found = []
    for spelling in ("batched_mm", "grouped_mm"):
        layer = mixtures.layer("qwen3_moe", spelling, torch.float32, "cpu")
        compiled = torch.compile(layer, backend=fusewright.backend(policy="always", provider="triton"))
        x, later = (torch.randn(tokens, 1, mixtures.WIDTH) for tokens in ((3, 20) if dynamic else (1, 1)))
        torch._dynamo.maybe_mark_dynamic(x, [0] * dynamic)
        out, (code,) = run_and_get_code(compiled, x)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_matches((out, compiled(later)), (layer(x), layer(later)))
        calls = code.partition("def call(")[2].partition("return (")[0]
        found.append(re.findall(r"^ +(?:\w+ = )?(cpp_fused|extern_kernels|torch\.ops|fusewright_[a-z]+)", calls, re.M))
    return found


if __name__ == "__main__":
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    TritonProvider.prepare = lambda _, call: plan(call, call.chain.empty_outputs())
    TritonKernel.inductor_meta_common = staticmethod(dict)
    PythonWrapperCodegen.write_triton_header_once = PythonWrapperCodegen.write_get_raw_stream_header_once = lambda _: (
        None
    )
    PythonWrapperCodegen.write_get_raw_stream = lambda *_, **__: "None"
    triton_utils.is_unaligned_buffer = lambda _: False  # Inductor takes only a GPU's inputs to be aligned
    print(json.dumps(globals()[sys.argv[1]](dynamic=sys.argv[2] == "dynamic")))
