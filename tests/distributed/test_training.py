"""A decoder's backward chains under the wrappers that share its gradients among ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fusewright
from tests.distributed.world import on_ranks
from tests.support import ALWAYS, assert_matches, executed_ops
from tests.zoo import VOCAB, ZOO


def replicated(model, backend):
    return torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.01), backend=backend)  # cut at each bucket


def sharded(model, backend):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.layers:
        layer.compile(backend=backend)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [replicated, sharded])
@on_ranks(2)
def test_gradients_are_the_mean_of_eagers(ranks, wrapper):
    torch.manual_seed(0)
    eager, _ = ZOO["qwen3"](device="cpu")
    model, tokens = copy.deepcopy(eager), torch.randint(VOCAB, (ranks, 2, 12))
    wrapped = wrapper(model, fusewright.backend(**ALWAYS))

    def loss(run, own):
        return run(own, use_cache=False).last_hidden_state.sin().sum()

    (sum(loss(eager, own) for own in tokens) / ranks).backward()
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000):
        own = loss(wrapped, tokens[dist.get_rank()])
    with executed_ops() as ran:
        own.backward()

    assert ran["chain"] >= 3
    found = [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]
    assert_matches(found, [weight.grad for weight in eager.parameters()])
