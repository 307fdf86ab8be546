"""What a run tells its user about its nodes."""

from dataclasses import replace

import pytest

from eftdist.launcher.hardware import machine_with
from eftdist.models.spec import model_spec
from eftdist.rounds.stopwatch import Stopwatch
from eftdist.run.config.settings import Settings
from eftdist.run.node_plan import Plan
from eftdist.run.plan.advice import network_advice, rounds_advice


def plan(**settings):
    settings = Settings(**{"exchange": "local", "precision": "bf16", "nodes": 2, "batch_size": 32} | settings)
    return Plan(settings, machine_with("rtx4090"), model_spec("llama-9m", 384, 8), 2, 2, 1)


def line(speeds=(100, 100), share=None, **figures):
    members = [{"node": node, "rows": 16, "share": share, "rows_per_s": speed} for node, speed in enumerate(speeds)]
    return {"members": members, "waiting": 0.0, "waits_for": 1, "update_share": 0.02, "sync_every": 8} | figures


@pytest.mark.parametrize(
    ("settings", "measured", "says", "never"),
    [
        ({}, line(speeds=(100, 50), share=1, waiting=0.5), "Node 1 is the slowest, and --share auto", "--link"),
        ({}, line(speeds=(100, 50), waiting=0.4), "--batch-size 64", "--share"),
        ({}, line(speeds=(100, 50), share="auto", waiting=0.4), "--batch-size 64", "--share"),
        (
            {},
            line(waiting=0.4),
            "node 1's link. They would have more time in a new run or a branch with --link auto",
            "--share",
        ),
        ({"follow_link": True}, line(waiting=0.4), "--batch-size 64", "--link"),
        ({}, line(update_share=0.3), "update, which takes 30% of its time", "--link"),
        ({"follow_link": True}, line(sync_every=1000), "only 30 rounds", "--sync-every"),
    ],
)
def test_the_advice_names_the_largest_loss_and_no_flag_that_is_set(settings, measured, says, never):
    advice = rounds_advice(plan(**settings), measured)
    assert says in advice and never not in advice


def test_a_run_that_goes_well_gets_no_advice():
    assert rounds_advice(plan(), line(speeds=(100, 95), waiting=0.04)) is None


def test_no_advice_names_an_exchange_that_the_engine_refuses():
    pytest.importorskip("deepspeed")
    dense = plan(exchange="dense")
    zero = replace(dense, settings=replace(dense.settings, engine="deepspeed", zero_stage=1))
    assert "--exchange onebit" in network_advice(dense, 1.0, 0.9)
    assert "--exchange local" in network_advice(zero, 1.0, 0.9) and "onebit" not in network_advice(zero, 1.0, 0.9)


def test_the_speedup_counts_that_one_node_alone_would_update_only_once(monkeypatch):
    clock = {"now": 0.0, "waited": 0.0, "updating": 0.0}
    monkeypatch.setattr("time.perf_counter", lambda: clock["now"])
    watch = Stopwatch(lambda: clock["waited"], lambda: clock["updating"])
    for _ in range(5):  # each step has 6 s of passes on half the rows, an update of 3 s, and a wait of 1 s for node 7
        clock.update(now=clock["now"] + 10, waited=clock["waited"] + 1, updating=clock["updating"] + 3)
        watch.count_turn(slowest=7)
        watch.lap(steps=1, rows_a_step=16)
    assert watch.speedup(batch_size=32) == pytest.approx((2 * 6 + 3) / 10)
    assert (watch.waiting_share, watch.update_share, watch.waits_for) == pytest.approx((0.1, 0.3, 7))
