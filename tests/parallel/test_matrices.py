"""Ownership by whole matrices, on real gloo ranks."""

import copy
from itertools import accumulate

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eftdist.exchange import ShardedOptimizer
from eftdist.parallel import ownership
from eftdist.parallel.ownership import BucketMaker, blocks_in, bucket_blocks, length, matrix_weights
from tests.harness import on_ranks
from tests.reference import MuonReference, Reference, quantize

SHAPES = [(16, 16), (16, 16), (30, 7), (30, 7), (7, 30), (9,)]
SIZES, LR = [int(np.prod(shape)) for shape in SHAPES], 0.02


def noise(seed):
    return torch.randn(sum(SIZES), generator=torch.Generator().manual_seed(seed))


def as_tensors(flat):
    return [part.view(shape) for part, shape in zip(flat.split(SIZES), SHAPES, strict=True)]


def train(rank, size, options, steps=range(4), saved=None):
    params = [part.clone().requires_grad_() for part in as_tensors(saved[0][0] if saved else noise(0))]
    groups = [{"params": params[:-1]}, {"params": params[-1:], "rule": "adamw"}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ownership, "bucket_blocks", lambda *_: 6)
        optimizer = ShardedOptimizer(groups, "muon", LR, average=False, **options)
    if saved:
        optimizer.load_state_dict([state for _, state in saved])
    for step in steps:
        optimizer.zero_grad()
        with optimizer.overlap():
            sum((p * g).sum() for p, g in zip(params, as_tensors(noise(step + 1) / size), strict=True)).backward()
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params]), copy.deepcopy(optimizer.state_dict())


def expected(onebit_nodes=0):
    start = [part.numpy() for part in as_tensors(noise(0))]
    masters = [*map(MuonReference, start[:-1]), Reference("adamw", start[-1], lead=2 if onebit_nodes else 0)]
    replica, residual = noise(0).double().numpy(), 0
    for step in range(4):
        g = noise(step + 1).double().numpy()
        if onebit_nodes:  # whose gradients are all alike here
            residual = residual + g / onebit_nodes
            g = quantize(residual, SIZES) * onebit_nodes
            residual = residual - g / onebit_nodes
        moved = [each.step(part.numpy(), LR) for each, part in zip(masters, as_tensors(torch.tensor(g)), strict=True)]
        master = np.concatenate([part.ravel() for part in moved])
        replica = replica + quantize(master - replica, SIZES) if onebit_nodes else master
    return replica


def both_exchanges(rank, size, ranks_per_node):
    return [train(rank, size, {"exchange": name, "ranks_per_node": ranks_per_node})[0] for name in ("dense", "onebit")]


@pytest.mark.parametrize(("size", "ranks_per_node"), [(1, 1), (3, 1), (6, 2)])  # the last has more ranks than matrices
def test_muon_follows_its_reference_on_any_ranks(size, ranks_per_node):
    first, *others = on_ranks(size, both_exchanges, ranks_per_node)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    np.testing.assert_allclose(first[0], expected(), atol=2e-5)
    reference = expected(size // ranks_per_node)
    assert (
        np.isclose(first[1], reference, rtol=0, atol=0.02 * np.abs(reference - noise(0).numpy()).mean()).mean() > 0.97
    )


def test_it_resumes_on_another_number_of_ranks_with_a_second_moment_for_the_rest_alone():
    saved = on_ranks(3, train, {"exchange": "dense"}, range(2))
    assert sum(len(state["state"]["state.root"]) for _, state in saved) == 1
    weights, _ = on_ranks(2, train, {"exchange": "dense"}, range(2, 4), saved)[0]
    np.testing.assert_allclose(weights, expected(), atol=2e-5)


def owned(shapes, nodes, ranks_per_node, limit=None):
    """Each rank's matrices."""
    starts = [0, *accumulate(blocks_in(rows * columns) for rows, columns in shapes)]
    ranks, result = list(range(nodes * ranks_per_node)), []
    for rank in ranks:
        neighbours = [other for other in ranks if other // ranks_per_node == rank // ranks_per_node]
        peers = ranks[rank % ranks_per_node :: ranks_per_node]
        maker = BucketMaker(starts, limit or bucket_blocks(starts[-1], "cuda"), rank, neighbours, peers)
        spans = [bucket.own for bucket in maker.by_matrices(0, range(len(shapes)), shapes) if length(bucket.own)]
        result.append([i for span in spans for i in range(starts.index(span.start), starts.index(span.stop))])
    return result


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1),
    *[st.integers(1, 4)] * 2,
    st.integers(1, 99),
)
def test_every_matrix_has_one_owner(shapes, nodes, ranks_per_node, limit):
    assert sorted(sum(owned(shapes, nodes, ranks_per_node, limit), [])) == list(range(len(shapes)))  # noqa: RUF017


@pytest.mark.parametrize(("nodes", "ranks_per_node"), [(2, 1), (3, 1), (4, 1), (8, 1), (2, 2), (2, 4)])
def test_llama_60m_is_dealt_evenly(nodes, ranks_per_node):
    shapes = ([(512, 512)] * 4 + [(1376, 512)] * 2 + [(512, 1376)]) * 8
    loads = [sum(matrix_weights(shapes)[index] for index in each) for each in owned(shapes, nodes, ranks_per_node)]
    assert max(loads) < 1.2 * np.mean(loads)
