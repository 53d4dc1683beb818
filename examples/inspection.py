"""Asks what fusewright finds in a small Qwen3, checks each site's values, and saves the report as a page."""

import sys

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import fusewright

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = 2
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


@torch.no_grad()
def main(page: str = "report.html") -> None:
    model = Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=LAYERS, vocab_size=256, **SMALL)).to(DEVICE).eval()
    tokens = torch.randint(256, (1, 16), device=DEVICE)

    explain = fusewright.explain(model, verify=True, policy="always", codegen="none")
    report = explain(tokens, use_cache=False)

    print(report)
    report.to_html(page)
    print(f"\nOpen {page} to see each rewrite.")

    # In your own tests, these two lines catch an upgrade that loses a site or breaks one.
    report.require(rope=2 * LAYERS, glu=LAYERS)
    assert not report.mismatches


if __name__ == "__main__":
    main(*sys.argv[1:2])
