"""Two fast ways to generate with a pretrained model: through `generate`, and in a loop that never waits for the device.

Both need a static cache, so that a step can be replayed as a CUDA graph. Without a GPU nothing gets faster, so there
the loop has every site rewritten, and its tokens are compared with eager's.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, StaticCache

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("Why is the sky blue?", "Name three rivers in Europe, and say which is the longest.")
NEW_TOKENS = 40
ON_GPU = torch.cuda.is_available()
SETTINGS = {} if ON_GPU else {"policy": "always", "codegen": "none"}


def through_generate(model: Any, prompts: dict[str, Tensor], cache: StaticCache) -> Tensor:
    """On a GPU, transformers compiles the steps. It waits after each, to see whether all the texts have ended."""
    cache.reset()
    how = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "compile_config": CompileConfig(backend="fusewright")}
    return model.generate(**prompts, past_key_values=cache, **how)[:, prompts["input_ids"].shape[1] :]


def next_token(model: Any, tokens: Tensor, positions: Tensor, mask: Tensor, cache: StaticCache) -> Tensor:
    out = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
    return out.logits.argmax(-1)


def mask_for(prompts: dict[str, Tensor]) -> Tensor:
    """One mask serves every step, since causality hides the slots that are still empty."""
    return torch.nn.functional.pad(prompts["attention_mask"], (0, NEW_TOKENS), value=1)


def without_waiting(model: Any, prompts: dict[str, Tensor], cache: StaticCache, step: Callable[..., Tensor]) -> Tensor:
    """The host reads no token until the end, so it queues a step while the device runs the one before."""
    cache.reset()
    positions = (prompts["attention_mask"].cumsum(1) - 1).clamp(min=0)
    mask = mask_for(prompts)
    tokens = [next_token(model, prompts["input_ids"], positions, mask, cache)]
    for count in range(1, NEW_TOKENS):
        token = step(model, tokens[-1], positions[:, -1:] + count, mask, cache)
        tokens.append(token.clone())  # the next replay overwrites it
    return torch.cat(tokens, 1)


def timed(write: Callable[[], Tensor]) -> tuple[list[list[int]], float]:
    write().tolist()  # which compiles
    start = time.perf_counter()
    tokens = write().tolist()
    return tokens, (time.perf_counter() - start) / len(tokens[0])


@torch.no_grad()
def main(name: str = MODEL) -> None:
    """Takes a chat model's name on the Hugging Face Hub, or its folder."""
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts = prompts.to(device)
    cache = StaticCache(config=model.config, max_cache_len=prompts["input_ids"].shape[1] + NEW_TOKENS)

    def until_its_end(tokens: list[int]) -> list[int]:
        return tokens[: tokens.index(tokenizer.eos_token_id)] if tokenizer.eos_token_id in tokens else tokens

    step = torch.compile(next_token, backend=fusewright.backend(**SETTINGS), mode="reduce-overhead" if ON_GPU else None)
    ways = {"generate": lambda: through_generate(model, prompts, cache)}
    ways["the loop"] = lambda: without_waiting(model, prompts, cache, step)
    written = {}
    for way, write in ways.items():
        tokens, seconds = timed(write)
        written[way] = list(map(until_its_end, tokens))
        print(
            f"{way}, {seconds * 1000:.1f} ms a token with the prompt:",
            *tokenizer.batch_decode(written[way]),
            sep="\n> ",
        )

    token = prompts["input_ids"][:, -1:].clone()  # for the cache's last slot
    print(fusewright.explain(next_token, **SETTINGS)(model, token, token * 0, mask_for(prompts), cache))
    if not ON_GPU:
        if written["the loop"] != written["generate"]:
            raise SystemExit("Eager wrote something else.")
        print("These are the tokens that eager writes.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
