"""The cases by name, and how each is measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks.options import Options
from benchmarks.suites.models.clocks import Clock, DeviceTime, HostTime, KernelTime, ReplayTime, TokenTime
from benchmarks.workloads import liger
from benchmarks.workloads.blocks import BLOCKS
from benchmarks.workloads.models import Task, decoders, diffusion, seq2seq
from benchmarks.workloads.models.decoders import Decoder, llama_1b, qwen3_8b, qwen3_600m, qwen3_moe
from benchmarks.workloads.models.decoding import decode_step
from benchmarks.workloads.models.float8 import block_in_float8, gelu_to_float8
from benchmarks.workloads.models.generating import generation
from benchmarks.workloads.models.lora import block_with_lora, linear_with_lora
from benchmarks.workloads.models.mixtures import MIXTURES, mixture_layer
from benchmarks.workloads.models.training import block_with_backward, prefill, training_step

TUNED = ("tuned", "tuned-fusewright")


@dataclass(frozen=True)
class Case:
    build: Callable[[Options], Task]
    effort: int  # to compile it, in layers of a decoder's forward pass; the greatest starts first
    clock: type[Clock] = KernelTime
    extra_contenders: tuple[str, ...] = ()
    package: str | None = None  # an optional one that it needs

    def contenders(self, asked: Sequence[str], device: str) -> list[str]:
        offered = ("eager", "stock", "fusewright", "measured", *self.extra_contenders)
        return [name for name in asked if name in offered and (name != "liger" or liger.can_run(device))]

    def clock_on(self, device: str) -> type[Clock]:
        return self.clock if device == "cuda" or self.clock.times_the_host else HostTime

    def obstacle(self, device: str) -> str | None:
        """Why it cannot run here."""
        if self.package and find_spec(self.package) is None:
            return f"{self.package} is not installed"
        if self.package == "torchao" and device != "cuda":
            return "torchao's float8 needs a GPU"
        return None


def _decode(decoder: Decoder, batch: int, cache_length: int, effort: int, **how: Any) -> Case:
    build = partial(decode_step, decoder=decoder, batch=batch, cache_length=cache_length, **how)
    return Case(build, effort, ReplayTime, TUNED)


def _beside_liger(decoder: Decoder, effort: int, **how: Any) -> Case:
    return Case(partial(training_step, decoder=decoder, **how), effort, DeviceTime, ("liger",))


def _moe_step(batch: int, spelling: str) -> Case:
    return _decode(partial(qwen3_moe, experts_implementation=f"{spelling}_mm"), batch, 256, effort=9)


def _moe_layer(name: str, batch: int) -> Case:
    """In the spelling that is faster under stock."""
    spelling = "batched_mm" if batch == 1 else "grouped_mm"
    return Case(partial(mixture_layer, mixture=MIXTURES[name], batch=batch, spelling=spelling), 2, ReplayTime)


_generation = partial(generation, decoder=qwen3_600m)
_shallow_training = partial(training_step, decoder=qwen3_600m, layers=8)

CASES: dict[str, Case] = {
    "decode-qwen3-0.6b-1": _decode(qwen3_600m, 1, 256, effort=28),
    "decode-qwen3-0.6b-16": _decode(qwen3_600m, 16, 2048, effort=28),
    "decode-llama-1b-1": _decode(llama_1b, 1, 2048, effort=16),
    "decode-qwen3-8b-1": _decode(qwen3_8b, 1, 2048, effort=36),
    "decode-qwen3-moe-1": _moe_step(1, "batched"),
    "decode-qwen3-moe-1-grouped": _moe_step(1, "grouped"),
    "decode-qwen3-moe-16": _moe_step(16, "grouped"),
    "decode-qwen3-moe-16-batched": _moe_step(16, "batched"),
    "decode-qwen2.5-0.5b-1": _decode(decoders.qwen2_500m, 1, 2048, effort=24),
    "decode-gemma3-1b-1": _decode(decoders.gemma3_1b, 1, 2048, effort=40),
    "decode-olmo2-1b-8": _decode(decoders.olmo2_1b, 8, 1024, effort=16),
    "decode-phi3-mini-1": _decode(decoders.phi3_mini, 1, 2048, effort=30),
    "decode-pythia-410m-4": _decode(decoders.pythia_410m, 4, 1024, effort=22),
    "decode-gpt2-1": _decode(decoders.gpt2, 1, 1024, effort=10),
    "decode-llama-1b-1x4": _decode(llama_1b, 1, 2048, effort=16, tokens=4),
    "decode-llama-1b-256-full": _decode(llama_1b, 256, 512, effort=16, is_full=True),
    "decode-olmo2-1b-16-full": _decode(decoders.olmo2_1b, 16, 2048, effort=16, is_full=True),
    "decode-gpt2-256-full": _decode(decoders.gpt2, 256, 512, effort=10, is_full=True),
    **{f"experts-{name}-{batch}": _moe_layer(name, batch) for name in MIXTURES for batch in (1, 4, 16, 64, 512)},
    "seq2seq-whisper-small": Case(seq2seq.whisper_small, 15, ReplayTime),
    "seq2seq-t5-base": Case(seq2seq.t5_base, 15, ReplayTime),
    "generate-1": Case(partial(_generation, batch=1, prompt=128), 28, TokenTime),
    "generate-16-padded": Case(partial(_generation, batch=16, prompt=1920, padded=True), 28, TokenTime),
    "generate-4": Case(partial(_generation, batch=4, prompt=512), 28, TokenTime),
    "generate-4-after-3": Case(partial(_generation, batch=4, prompt=512, after=(3, 40)), 80, TokenTime),
    "train-qwen3-0.6b": _beside_liger(qwen3_600m, effort=70),
    "train-qwen3-0.6b-padded": _beside_liger(qwen3_600m, effort=70, padded=True),
    "train-llama-1b": _beside_liger(llama_1b, effort=35),
    "train-qwen3-0.6b-checkpointed": Case(partial(_shallow_training, checkpointed=True), 28, DeviceTime),
    "train-qwen3-0.6b-lora": Case(partial(_shallow_training, lora=True), 32, DeviceTime, package="peft"),
    "train-qwen3-0.6b-autocast": Case(partial(_shallow_training, autocast=True), 24, DeviceTime),
    "prefill-llama-1b-padded": Case(partial(prefill, decoder=llama_1b), 14, DeviceTime),
    **{f"train-{name}-block": Case(partial(block_with_backward, builder=BLOCKS[name]), 20) for name in ("flux", "wan")},
    **{f"diffusion-{build.__name__}": Case(build, 12, extra_contenders=("always",)) for build in diffusion.FITTED},
    **{f"held-out-{build.__name__.replace('_', '-')}": Case(build, 12) for build in diffusion.HELD_OUT},
    **{
        f"lora-{name}": Case(partial(block_with_lora, builder=BLOCKS[name]), 6, package="peft")
        for name in ("flux", "qwen-image", "wan")
    },
    **{
        f"float8-{name}": Case(partial(block_in_float8, builder=BLOCKS[name]), 8, package="torchao")
        for name in ("flux", "qwen-image", "wan", "minimax-h3", "qwen3-8b-prefill")
    },
    **{
        f"gelu-float8-{width}": Case(partial(gelu_to_float8, rows=rows, width=width), 1)
        for rows, width in ((4608, 12288), (8190, 8960))
    },
    **{
        f"lora-linear-{k}-{n}": Case(partial(linear_with_lora, rows=m, depth=k, columns=n), 1, package="peft")
        for m, k, n in ((4608, 3072, 3072), (4608, 3072, 12288), (8190, 1536, 1536))
    },
}
