import gc
import importlib.util
import os

import pytest
import torch
from torch._subclasses import FakeTensorMode

# These are read when a kernel or a pass is first used, so they are set before any test is imported.
os.environ["FUSEWRIGHT_STRICT"] = "1"
os.environ["TORCHINDUCTOR_SHAPE_PADDING"] = "0"  # on a GPU, a timing decides whether a tiny matmul is padded
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # each core has a worker, and an idle thread spins
    # torch 2.11 keeps its stand-in for CUDA in the first thread to enter this mode, and crashes once that has ended.
    with FakeTensorMode():
        pass

    if importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.patch_the_language_once_a_launch()
        interpreter.skip_overflow_checks()
        interpreter.round_like_a_gpu()

# Tracing allocates so fast that, by default, a tenth of the time goes to walking the heap.
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def fresh_state():
    from fusewright.lowerings.providers import direct  # not before the variables above are set

    direct.KEPT.clear()
    torch._dynamo.reset()
    torch.manual_seed(0)
