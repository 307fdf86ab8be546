"""The benchmark's simulated nodes, against real ones."""

import math
from types import SimpleNamespace

import pytest
import torch
import yaml

from benchmarks.common import cost_to_reach
from benchmarks.nodes.gain import ONE_BOX, simulate
from benchmarks.nodes.methods import METHODS, round_to_e3m0
from tests.harness import nodes

MUON = {"opt": "muon", "beta": 0.96, "lead": 5, "steps": 24, "compile": False}
ROUNDS = {"sync_every": 4, "outer_lr": 1.7, "outer_beta": 0}


@pytest.mark.parametrize("count", [1, 2, 4])
def test_simulated_nodes_end_at_the_loss_of_real_ones(cli, count):
    """Two nodes get each other's messages, and four get the coordinator's two messages of the mean."""
    values = yaml.safe_load((cli.folder / "tiny.yaml").read_text()) | MUON | (ROUNDS if count > 1 else {})
    (cli.folder / "same.yaml").write_text(yaml.safe_dump(values))
    if count == 1:
        cli("pretrain --config same.yaml --out 0")
    else:
        folders = (f"--out {node}" for node in range(count))
        for node in nodes(cli, "pretrain --config same.yaml --exchange local --share 1", *folders):
            node.wait()
    values |= {"cache_dir": str(cli.folder / "cache")}
    simulated = simulate("local" if count > 1 else ONE_BOX, count, values)
    assert simulated == pytest.approx(cli.summary("0")["val_loss"], abs=5e-4)


@pytest.mark.parametrize("name", METHODS)
def test_each_method_carries_the_nodes_mean_change_to_the_shared_weights(name):
    torch.manual_seed(0)
    weights, change = torch.zeros(4, 64, 128), torch.randn(4, 64, 128)
    flat, settings = SimpleNamespace(real=torch.full((64,), 128, dtype=torch.int32)), SimpleNamespace(steps=300)
    replicas = SimpleNamespace(weights=weights, flat=flat, settings=settings, rows=[1] * 4, vocabulary=[slice(0, 16)])
    method = METHODS[name](replicas, 4, 1.0, 1.0 if name == "SparseLoCo" else 0.0)  # Its error buffer must not decay.
    for step in range(1, 301):
        weights += change / 300
        method.sync(step)
    assert (method.shared - change.mean(0)).norm() < 0.2 * change.mean(0).norm()  # Messages are rounded.


def test_four_bits_round_to_the_nearest_power_of_two():
    x = torch.tensor([[-8.0, 6.1, 5.9, -1.1, 0.07, 0.06, 0.0]])
    assert round_to_e3m0(x).tolist() == [[-8.0, 8.0, 4.0, -1.0, 0.125, 0.0, 0.0]]


def test_a_cost_is_interpolated_and_never_extrapolated():
    assert cost_to_reach(3.5, {4.0: 3.0, 1.0: 4.0}) == pytest.approx(2)
    assert math.isnan(cost_to_reach(2.9, {4.0: 3.0, 1.0: 4.0}))
