"""`LocalSteps` around an optimizer over FSDP2's parameters."""

import pytest
import torch
import torch.distributed as dist

from eftdist.exchange import LocalSteps
from eftdist.optim import EFToM
from tests.harness import on_ranks

INPUTS = torch.randn(10, 2, 6, 20, generator=torch.Generator().manual_seed(1))  # step, node, row, feature


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(20, 19), torch.nn.Tanh(), torch.nn.Linear(19, 3))
    model[0].bias.requires_grad_(False)
    return model


def train(model, node, rows, offload=False):
    optimizer = LocalSteps(EFToM(model.parameters(), lr=0.02), sync_every=4, outer_beta=0.5, offload=offload)
    for step, batch in enumerate(INPUTS):
        optimizer.zero_grad()
        model(batch[node, rows]).square().mean().backward()
        optimizer.step()
        if step == 5:
            with optimizer.shared_weights(), torch.no_grad():
                halfway = model(INPUTS[0, 0])
                getattr(model, "reshard", lambda: None)()
    optimizer.finish()
    return halfway, model(INPUTS[0, 0]).detach()


def whole_nodes(rank, size):
    return train(network(rank), rank, slice(None))


def sharded_nodes(rank, size):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    node = int(rank == 2)
    group = [dist.new_group([0, 1]), dist.new_group([2])][node]
    model = fully_shard(network(node), mesh=DeviceMesh.from_group(group, "cpu"))
    return train(model, node, slice(None) if node else slice(rank, None, 2), offload=True)


@pytest.mark.slow
def test_nodes_of_two_ranks_and_of_one_give_what_unsharded_nodes_do():
    expected = on_ranks(2, whole_nodes)[0]
    assert not torch.allclose(*expected, atol=0.01)
    for outputs in on_ranks(3, sharded_nodes):
        torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-4)
