"""The planner's estimate of a GPU's memory, against a count of every tensor in a step, a turn, a validation and a save.

`python -m tests.card.peaks` prints the figures of every case. The test suite runs the first.
"""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from eftdist.launcher import hardware
from eftdist.models.architectures import empty_model
from eftdist.models.batch import Batch, MicroBatch
from eftdist.reporter import Reporter
from eftdist.run.assembly import Parts, assemble, rank_state
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import parse
from eftdist.run.job import configure, planned_model
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates
from eftdist.run.plan.fitting import fitted
from eftdist.tensor_files import save_tensors
from tests.card import stand_in
from tests.harness import on_ranks

RUN = {"model": "llama-1b", "opt": "muon", "exchange": "local", "seq_len": 2048, "batch_size": 128, "sync_every": 4}
CASES = [
    ({}, "rtx4090"),
    ({"model": "llama-3b"}, "rtx4090"),
    ({"offload": "outer", "activation_checkpointing": True, "micro_batch_size": 1}, "a100"),
    ({"offload": "none", "micro_batch_size": 8, "outer_beta": 0.5}, "a100"),
    ({"exchange": "onebit", "opt": "adamw", "sync_every": None, "batch_size": 4}, "rtx4090"),
]
ALONE = SimpleNamespace(rank=0, size=1, nodes=1, ranks_per_node=1, start_sum=lambda values: lambda: values)


def plan_for(values, gpu):
    machine = hardware.machine_with(gpu)
    settings = configure(Asked.read(None, parse(RUN | values)), machine, 1, Reporter())
    return fitted(Plan(settings, machine, planned_model(settings), 1, 1, 1))


def count(rank, size, values, gpu):
    plan, tally = plan_for(values, gpu), stand_in.Tally()
    estimate = estimates.memory(plan)
    stand_in.install(pytest.MonkeyPatch())
    ids = torch.ones(plan.micro_batch, plan.settings.seq_len, dtype=torch.int64)
    micro_batch = MicroBatch(ids, torch.arange(ids.numel()).view_as(ids)[:, :-1].flatten())
    model = empty_model(plan.model.config, torch.bfloat16, stand_in.GPU)
    with tally:
        with tally.phase("start"):
            for x in (*model.parameters(), *model.buffers()):
                x.data = x.data.clone()  # so that it is counted
            engine, peers = assemble(Parts(model, replace(plan, compiled=False), ALONE, None, Reporter()))
        with tally.phase("step"):
            engine.step(Batch([micro_batch], 1, 1), 0.01)
        with tally.phase("update alone"):
            engine.optimizer.step()
        if turns := getattr(peers, "turns", None):
            with tally.phase("turn"):
                signs = turns.compose(0, peers._status()).signs
                turns.state.step(turns.fragments[0], 0, [signs, signs], signs, [0.5, 0.5], 1.0, 0.5)
        with tally.phase("validation"), peers.showing_result(), torch.no_grad():
            engine.loss(micro_batch)
        with tally.phase("save"):
            save_tensors(rank_state(engine, peers, Path()), Path(os.devnull))
            with peers.showing_result():
                save_tensors(engine.weights(), Path(os.devnull))
    chosen = f"offload {plan.offload}, recompute {plan.recompute}, {plan.micro_batch} rows"
    return chosen, estimate, tally.peaks


def compare(values, gpu):
    """Returns the estimate over the counted peak."""
    [(chosen, estimate, peaks)] = on_ranks(1, count, values, gpu, timeout=900)
    print(f"\n{RUN | values} on {gpu}: {chosen}")
    for title, sizes in (("estimate", estimate | {"total": sum(estimate.values())}), ("counted", peaks)):
        print(f"  {title}, GB:", ", ".join(f"{name} {size / 1e9:.2f}" for name, size in sizes.items() if size))
    return sum(estimate.values()) / max(peaks.values())


def main():
    ratios = [compare(*case) for case in CASES]
    assert all(1 < ratio < 1.15 for ratio in ratios), ratios


if __name__ == "__main__":
    main()
