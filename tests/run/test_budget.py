"""`--budget`. Whether a run ends on time is tested on a simulated clock."""

import json
import time
from dataclasses import replace
from itertools import pairwise

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eftdist.rounds.budget import Budget, BudgetClock, Ending, Moment
from eftdist.run.checkpoint.format import newest_manifest, saved_steps
from eftdist.run.config.asked import Asked
from eftdist.run.config.schedule import LrSchedule, as_it_ends, saved_budget
from eftdist.run.config.settings import Settings

BUDGET = 1000.0
PLANNED = Settings(steps=20_000, budget=BUDGET, warmup=120, lr=1.0, schedule="wsd", decay_steps=10_000, min_lr=0.0)


def simulate(step_seconds, lead=0, planned=PLANNED, time_of_day=lambda now: now, earliest_end=0):
    """Returns the time and the rate of each step. `lead` is how many steps ahead an ending is fixed."""
    schedule = LrSchedule(planned)
    clock = BudgetClock(Budget(BUDGET, BUDGET / 2, schedule.state.ending, earliest_end))
    clock.start(Moment("boot", 0.0, time_of_day(0.0)))
    step, now, curve = 0, 0.0, []
    while step < schedule.last_step:
        step, now = step + 1, now + step_seconds(step, now)
        curve.append((now, schedule.rate(step)))
        if step % 4 == 0:
            before = schedule.state.ending
            ending = clock.ending(before, step, step + lead, Moment("boot", now, time_of_day(now)))
            assert ending[:2] == before[:2] or min(ending.step, before.step) > step + lead
            schedule.follow(ending, step)
    return curve


@given(st.lists(st.floats(0.15, 0.8), min_size=1, max_size=5), st.sampled_from([0, 10]))
def test_a_run_ends_on_time_and_its_rate_never_jumps_while_boxes_come_and_go(speeds, lead):
    def step_seconds(step, now):
        return 60.0 if step in (0, 900) else speeds[min(int(now / BUDGET * len(speeds)), len(speeds) - 1)]

    curve = simulate(step_seconds, lead)
    assert curve[-1][0] == pytest.approx(BUDGET, rel=0.01) and curve[-1][1] == 0
    rates = [rate for _, rate in curve[PLANNED.warmup :]]
    assert all(abs(before - after) < 0.02 for before, after in pairwise(rates))
    assert next(now for now, rate in curve[PLANNED.warmup :] if rate < 1) == pytest.approx(BUDGET / 2, abs=70)


def test_a_run_that_comes_back_after_its_deadline_still_decays():
    curve = simulate(lambda step, now: 5000.0 if step == 500 else 0.25)
    assert curve[-1][0] - curve[500][0] == pytest.approx(0.2 * BUDGET / 2, rel=0.05)
    assert max(before - after for (_, before), (_, after) in pairwise(curve)) < 0.01


def test_a_run_far_slower_than_planned_decays_within_its_warm_up():
    curve = simulate(lambda step, now: 1.0, planned=replace(PLANNED, steps=600_000, warmup=12_000))
    assert curve[-1] == (pytest.approx(BUDGET, rel=0.01), 0)


@pytest.mark.parametrize("jump", [-7200, 7200])
def test_a_jump_of_the_time_of_day_does_not_move_the_end(jump):
    jumping = simulate(lambda step, now: 0.5, time_of_day=lambda now: now + jump * (now > 300))
    assert jumping == simulate(lambda step, now: 0.5)


def test_the_time_of_day_counts_only_across_a_reboot():
    clock = BudgetClock(Budget(BUDGET, 1.0, None), seconds_left=600, as_of=Moment("first", 50, 10_000))
    assert clock.seconds_left(Moment("first", 150, 0)) == 500
    assert clock.seconds_left(Moment("second", 5, 10_200)) == 400
    assert clock.seconds_left(Moment("second", 5, 0)) == 600


def test_a_run_that_reaches_its_steps_early_ends_there_with_its_whole_decay():
    planned = replace(PLANNED, steps=1000, decay_steps=500)
    plain = LrSchedule(replace(planned, budget=None))
    curve = simulate(lambda step, now: 0.25, planned=planned)
    assert [rate for _, rate in curve] == pytest.approx([plain.rate(step) for step in range(1, 1001)])


def test_a_run_that_went_back_ends_late_rather_than_with_fewer_steps_than_it_had():
    curve = simulate(lambda step, now: 1.0, earliest_end=1500)
    assert len(curve) == 1500 and curve[-1][1] == 0


def test_a_branch_sees_the_schedule_that_the_run_really_had():
    stored, ending = {"steps": 6000, "warmup": 120, "lr": 1.0, "schedule": "wsd", "budget": 9.0}, Ending(4100, 2000)
    plain, real = LrSchedule(Settings(**as_it_ends(stored, ending))), LrSchedule(Settings(**stored))
    real.follow(ending, 1)
    assert plain.state is None and all(plain.rate(n) == real.rate(n) for n in range(1, 4101))


def test_a_checkpoint_keeps_the_schedule_and_one_of_format_4_keeps_its_deadline():
    schedule = LrSchedule(PLANNED)
    schedule.follow(Ending(900, 400, 250.0), 500)
    assert saved_budget(json.loads(json.dumps(schedule.checkpoint_notes()))) == schedule.state
    old = saved_budget({"settings": {"deadline": [time.time() + 600, 50], "ending": [900, 400]}})
    assert old.ending_now() == (900, 400, pytest.approx(600, abs=5))


def test_a_budget_run_pauses_resumes_with_the_time_that_is_left_and_can_be_made_longer(cli):
    line = "pretrain --config micro.yaml --budget 4s --steps 100k --warmup 5 --schedule wsd --nproc 2"
    line += " --out run --resume"
    cli(f"{line} --stop-at 3")
    asked = yaml.safe_load((cli.folder / "run/config.yaml").read_text())
    paused = saved_budget(newest_manifest(cli.folder / "run/checkpoints"))
    cli(line)
    ended, summary = saved_budget(newest_manifest(cli.folder / "run/checkpoints")), cli.summary("run")
    assert yaml.safe_load((cli.folder / "run/config.yaml").read_text()) == asked and summary["status"] == "done"
    assert ended.ending_now().seconds_left == pytest.approx(paused.ending_now().seconds_left, abs=0.5)
    end = summary["step"]
    assert end == ended.ending.step < 100_000
    assert f"{end:,} of {end:,}" in (cli.folder / "run/model/README.md").read_text()
    assert cli.metrics("run")[-1]["lr"] == pytest.approx(0.001)
    before_the_decay = max(line["step"] for line in cli.metrics("run") if line["lr"] == 0.01)
    assert before_the_decay in saved_steps(cli.folder / "run/checkpoints")

    cli(f"pretrain --branch-from run --steps {end + 3} --out longer")
    assert cli.summary("longer")["step"] == end + 3


@pytest.mark.parametrize(("budget", "model"), [("2h", "qwen3-60m"), ("48h", "qwen3-350m"), ("30d", "qwen3-1b")])
def test_a_longer_budget_picks_a_larger_model_and_says_why(cli, budget, model):
    output = cli(f"pretrain --config modern --data c4 --budget {budget} --dry-run --gpu rtx4090")
    assert f"{model} should end lowest" in output and "Chinchilla" in output


def test_nodes_with_no_invite_must_be_given_one_plan(cli):
    output = cli("pretrain --budget 1h --nodes 2 --node-rank 0 --master-addr 127.0.0.1", expect=2)
    assert "--model and --tokens" in output


def test_another_runs_config_brings_its_budget_and_not_its_deadline(tmp_path):
    (config := tmp_path / "config.yaml").write_text("{budget: 60s, deadline: [1000, 30], ending: [50, 25]}")
    assert Asked.read(str(config), {}).values == {"budget": 60}
