"""Forward and backward with no optimizer, and the prefill of a padded batch."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.options import Options
from benchmarks.workloads import Builder, Inputs, liger
from benchmarks.workloads.models import Comparisons, Task, compile_with, in_float32, shape_of, upcast
from benchmarks.workloads.models.decoders import Decoder, random_tokens, right_padded_mask
from benchmarks.workloads.models.lora import with_trainable_adapters
from benchmarks.workloads.tensors import DTYPE

LENGTHS = (2048, 1900, 1500, 1100)  # of the sequences in a padded batch
IGNORED_LABEL = -100

Step = tuple[Any, tuple[Tensor, ...]]  # an output, which Liger does not give, and the gradients


def training_step(
    options: Options,
    decoder: Callable[..., Any],
    layers: int | None = None,
    padded: bool = False,
    checkpointed: bool = False,
    lora: bool = False,
    autocast: bool = False,
) -> Task:
    """`layers` cuts the decoder short. Under `autocast` its weights are float32."""
    model = (decoder(options, layers=layers) if layers else decoder(options)).requires_grad_()
    tokens, mask = _padded_batch(options, model)
    labels = tokens.masked_fill(mask == 0, IGNORED_LABEL) if padded else tokens
    model = model.float() if autocast else model
    model = (with_trainable_adapters(model) if lora else model).train()
    _set_checkpointing(model, checkpointed)
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    @torch.enable_grad()
    def call(forward: Callable[..., Any], autocast: bool = autocast) -> Any:
        with torch.autocast(tokens.device.type, DTYPE) if autocast else nullcontext():
            return forward(tokens, attention_mask=mask if padded else None, labels=labels, use_cache=False)

    @torch.enable_grad()
    def step(forward: Callable[..., Any], autocast: bool = autocast) -> Step:
        result = call(forward, autocast)
        loss, last_logits = result.loss, None if result.logits is None else result.logits[0, -1].detach().clone()
        del result  # the logits take gigabytes
        return last_logits, torch.autograd.grad(loss, trained)

    def compare(actual: Step) -> Comparisons:
        _set_checkpointing(model, True)  # or the activations would fill most of a GPU
        with in_float32(model):
            exact = step(model, autocast=False)
        _set_checkpointing(model, checkpointed)
        return {what: pair for what, pair in _side_by_side(actual, exact).items() if pair[0] is not None}

    return Task(
        f"{model.config.num_hidden_layers} layers, {shape_of(tokens)}" if layers else shape_of(tokens),
        lambda compiler: partial(step, compile_with(compiler, model)),
        compare,
        bind_liger=lambda: partial(step, liger.patched(model)),
        call_through=lambda wrap: call(wrap(model)),
    )


def prefill(options: Options, decoder: Decoder) -> Task:
    model = decoder(options)
    tokens, mask = _padded_batch(options, model)

    def last_logits(forward: Callable[..., Any]) -> Tensor:
        return forward(tokens, attention_mask=mask, use_cache=True, logits_to_keep=1).logits

    def compare(logits: Tensor) -> Comparisons:
        with in_float32(model):
            return {"output": (logits, last_logits(model))}

    return Task(shape_of(tokens), lambda compiler: partial(last_logits, compile_with(compiler, model)), compare)


def block_with_backward(options: Options, builder: Builder) -> Task:
    """As inside a model, the weights and the activations need gradients, and the rotary tables do not."""
    workload = builder(options)
    block, inputs = workload.function.train().requires_grad_(), workload.inputs()
    upstream = {x.shape: torch.randn_like(x) for x in _activations(inputs)}  # an output is shaped like an input

    @torch.enable_grad()
    def step(forward: Callable[..., Any], inputs: Inputs) -> Step:
        sources = [*(x.requires_grad_() for x in _activations(inputs)), *block.parameters()]
        outputs = tree_leaves(forward(*inputs))
        given = [upstream[output.shape].to(output.dtype) for output in outputs]
        return outputs, torch.autograd.grad(outputs, sources, given)

    def compare(actual: Step) -> Comparisons:
        with in_float32(block):
            return _side_by_side(actual, step(block, upcast(inputs)))

    return Task(workload.shape, lambda compiler: partial(step, compile_with(compiler, block), inputs), compare)


def _set_checkpointing(model: Any, enabled: bool) -> None:
    if enabled:
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()  # only reentrant checkpoints need that hook, and it breaks the graph
    else:
        model.gradient_checkpointing_disable()


def _activations(inputs: Inputs) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor)]  # the tables come as a pair


def _padded_batch(options: Options, model: Any) -> tuple[Tensor, Tensor]:
    longest = options.tokens(LENGTHS[0])
    tokens = random_tokens(model, len(LENGTHS), longest)
    return tokens, right_padded_mask(tokens, [length * longest // LENGTHS[0] for length in LENGTHS])


def _side_by_side(actual: Step, exact: Step) -> Comparisons:
    return {"output": (actual[0], exact[0]), "gradients": (actual[1], exact[1])}
