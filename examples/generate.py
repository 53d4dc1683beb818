"""Generates text with a pretrained model whose RoPE and SwiGLU sites are all rewritten, and compares it with eager."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
SETTINGS = {"policy": "always", "codegen": "none"}  # every site, and no wait for Inductor's code generation


@torch.no_grad()
def main(name: str = MODEL) -> None:
    """Takes a chat model's name on the Hugging Face Hub, or its folder."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)

    def generate() -> str:
        tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
        return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)

    expected = generate()
    print(fusewright.explain(model, **SETTINGS)(**prompt), end="\n\n")

    model.forward = torch.compile(model.forward, backend=fusewright.backend(**SETTINGS), dynamic=True)
    text = generate()
    print(text, end="\n\n")
    if text != expected:
        raise SystemExit(f"Eager wrote something else:\n\n{expected}")
    print("This is the text that eager writes.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
