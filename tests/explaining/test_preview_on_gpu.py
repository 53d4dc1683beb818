"""A preview, made in a process that sees no GPU, says what this GPU gets."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from fusewright.kernels.targets import target_of
from tests.explaining import previewed
from tests.support import CHECKOUT, sampled

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

USUAL = ("decode_step", "denoising_step")


def difference(real, preview):
    real, preview = Counter(real), Counter(preview)
    sides = ("only on the GPU", real - preview), ("only in the preview", preview - real)
    return [f"{side}: {count}× {what}" for side, counts in sides for what, count in counts.items()]


@pytest.mark.parametrize("name", sampled([*USUAL, "training_step", "checkpointed_step", "attentions"], *USUAL))
def test_the_preview_lists_the_sites_of_a_real_run(name):
    target = target_of(torch.device("cuda")).architecture
    command = [sys.executable, "-m", previewed.__name__, target, name]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=CHECKOUT, env=hidden, stdout=subprocess.PIPE, text=True) as other:
        real = previewed.summary(getattr(previewed, name), "cuda")
        printed, _ = other.communicate(timeout=300)
    assert other.returncode == 0
    preview = json.loads(printed.splitlines()[-1])[name]

    sites, ops = (difference(real[part], preview[part]) for part in ("sites", "ops"))
    print(name, f"{real['sites'].total()} sites", *sites, *ops, sep="\n")
    assert preview["back ends"] == real["back ends"] != []
    assert not sites, "\n".join(["The sites differ.", *sites, "The ops before the passes:", *ops])
    assert name == "attentions" or any("| fused |" in site for site in real["sites"])


@pytest.mark.exhaustive
def test_a_preview_for_another_gpu_leaves_this_one_as_it_was():
    step = previewed.attentions("cuda")
    before = step()
    assert "cudnn" not in previewed.summary(previewed.attentions, "cuda", target="gfx942")["back ends"]
    assert [own.shape for own in torch.compile(step, backend="aot_eager")()] == [own.shape for own in before]
