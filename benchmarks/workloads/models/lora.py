"""Blocks, single linears and decoders with a PEFT LoRA that is not merged."""

import dataclasses
from functools import partial

from torch import nn

from benchmarks.options import Options
from benchmarks.workloads import Builder
from benchmarks.workloads.models import Task, inference
from benchmarks.workloads.tensors import build, randn

RANK = 16


def block_with_lora(options: Options, builder: Builder) -> Task:
    workload = builder(options)
    return inference(workload.shape, _with_adapters(workload.function), workload.inputs())


def linear_with_lora(options: Options, rows: int, depth: int, columns: int) -> Task:
    """Its floor is the linear with no adapter."""
    rows, depth, columns = options.tokens(rows), options.width(depth), options.width(columns)
    linear, x = build(options, lambda: nn.Linear(depth, columns)), randn(options, rows, depth)
    task = inference(f"{rows} × {depth} × {columns}", _with_adapters(nn.Sequential(linear)), (x,))
    return dataclasses.replace(task, least_work=partial(linear, x))


def with_trainable_adapters(decoder: nn.Module) -> nn.Module:
    """PEFT's defaults: float32 adapters on a frozen base. They are random, or half of the gradients would be zero."""
    from peft import LoraConfig, get_peft_model

    how = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(decoder, LoraConfig(r=RANK, lora_alpha=RANK, **how))


def _with_adapters(module: nn.Module) -> nn.Module:
    """On every linear and in its dtype, as diffusers loads them. They are random, where a new LoRA adds zero."""
    from peft import LoraConfig, inject_adapter_in_model

    linears = [name for name, child in module.named_modules() if isinstance(child, nn.Linear)]
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=linears, init_lora_weights=False)
    return inject_adapter_in_model(config, module).eval().requires_grad_(False)
