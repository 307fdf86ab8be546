"""The judgement of a run's health, on made-up curves and on real ones.

curves.json holds the losses of real runs of a one-layer model on the built-in corpus, each with its flags.
"""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.health import Facts, Loss, Reason, assess, smoothed_loss

CURVES = json.loads(Path(__file__).with_name("curves.json").read_text())


def real_facts(name, every):
    """A run that logs every tenth step has each fifth of these losses."""
    curve = CURVES[name]
    losses = [Loss(curve["first_step"] + 2 * index, value) for index, value in enumerate(curve["losses"])]
    parent = curve.get("parent_with_the_same_data")
    return Facts(
        losses=losses[:: every // 2],
        validations=[Loss(*each) for each in curve["validations"]],
        warmup_end=curve["warmup_end"],
        start_loss=parent and smoothed_loss(real_facts(parent, every).losses),
    )


def as_it_went(facts, every=1):
    """Yields each step at which a loss came in, with the health that was known then."""
    for count in range(1, len(facts.losses) + 1, every):
        step = facts.losses[count - 1].step
        validations = [each for each in facts.validations if each.step <= step]
        yield step, assess(replace(facts, step=step, losses=facts.losses[:count], validations=validations))


def falling(steps, noise=0.02, seed=0, every=10, floor=2.5):
    draw = random.Random(seed)
    return [Loss(t, (floor + 8 / (1 + t / 50) ** 0.7) * math.exp(draw.gauss(0, noise))) for t in range(1, steps, every)]


def scaled(losses, factor_at):
    return [Loss(step, value * factor_at(step)) for step, value in losses]


@pytest.mark.parametrize("every", [2, 10])
@pytest.mark.parametrize("name", ["adamw", "muon", "one-row", "high-rate", "warmed-up-again", "harder-data"])
def test_a_healthy_real_run_is_never_said_to_worsen(name, every):
    facts = real_facts(name, every)
    assert {health.state for _, health in as_it_went(facts, 10 // every)} == {"improving"}
    assert assess(replace(facts, is_finished=True)).summary == "Finished"


@pytest.mark.parametrize("every", [2, 10])
@pytest.mark.parametrize("name", ["rate-raised-far", "sign-blow-up"])
def test_a_real_blow_up_is_found_within_200_steps_and_does_not_end_as_done(name, every):
    facts = real_facts(name, every)
    step, health = next((step, health) for step, health in as_it_went(facts) if health.should_go_back)
    assert health.since_step < step <= facts.losses[0].step + 200
    assert all(health.should_go_back for later, health in as_it_went(facts, 5) if later > step)
    assert assess(replace(facts, is_finished=True)).state == "diverged"


def test_a_real_stage_that_settles_above_its_parent_stays_worsening():
    healths = [health for step, health in as_it_went(real_facts("rate-raised", 10)) if step > 750]
    assert {health.state for health in healths} == {"worsening"}


def test_a_real_run_that_memorizes_is_worsening_but_should_not_go_back():
    facts = real_facts("memorizing", 10)
    assert not any(health.should_go_back for _, health in as_it_went(facts))
    health = assess(facts)
    assert health.state == "worsening" and "by heart" in health.advice
    assert health.since_step == min(facts.validations, key=lambda each: each.value).step


@given(
    seed=st.integers(0, 10**6),
    noise=st.floats(0, 0.15),
    round_steps=st.sampled_from([1, 8, 44, 200]),
    spikes=st.lists(
        st.tuples(st.integers(0, 9), st.floats(1, 1e6) | st.just(math.nan), st.integers(1, 60)), max_size=5
    ),
)
def test_no_spike_of_up_to_60_steps_sends_a_run_back(seed, noise, round_steps, spikes):
    def factor_at(step):
        return next((height for at, height, steps in spikes if 0 <= step - 100 - 300 * at < steps), 1)

    facts = Facts(losses=scaled(falling(3000, noise, seed), factor_at), round_steps=round_steps)
    assert not any(health.should_go_back for _, health in as_it_went(facts, 5))


@given(
    seed=st.integers(0, 10**6),
    noise=st.floats(0, 0.08),
    at=st.integers(500, 2000),
    factor=st.floats(2, 1e30) | st.sampled_from([math.nan, math.inf]),
    round_steps=st.sampled_from([1, 8, 44]),
)
def test_a_lasting_blow_up_is_found_and_the_step_to_go_back_to_is_just_before_it(seed, noise, at, factor, round_steps):
    losses = scaled(falling(at + 250, noise, seed), lambda step: factor if step >= at else 1)
    health = assess(Facts(losses=losses, round_steps=round_steps))
    assert health.should_go_back and health.state == ("worsening" if math.isfinite(factor) else "diverged")
    assert at - 150 <= health.since_step < at


@given(
    values=st.lists(st.floats() | st.floats(0, 10), max_size=80),
    validations=st.lists(st.floats() | st.floats(0, 10), max_size=8),
    start=st.none() | st.floats(),
    is_finished=st.booleans(),
    gave_up=st.sampled_from([None, "of a fault"]),
)
def test_any_numbers_get_an_answer_in_words(values, validations, start, is_finished, gave_up):
    facts = Facts(
        losses=[Loss(10 * index + 10, value) for index, value in enumerate(values)],
        validations=[Loss(100 * index, value) for index, value in enumerate(validations)],
        start_loss=None if start is None else Loss(0, start),
        is_finished=is_finished,
        gave_up=gave_up,
    )
    health = assess(facts)
    assert health.cause.endswith(".") and not {"nan", "inf"} & set(health.cause.replace(",", " ").split())
    assert not health.should_go_back or (health.advice and health.since_step is not None)


def test_a_spike_that_fades_is_shown_while_it_lasts_and_then_forgotten():
    losses = scaled(falling(3000), lambda step: 1 + 2 * math.exp((1000 - step) / 100) if step >= 1000 else 1)
    healths = dict(as_it_went(Facts(losses=losses)))
    assert not any(health.should_go_back for health in healths.values())
    assert [healths[step].state for step in (991, 1051, 1501)] == ["improving", "worsening", "improving"]


def test_a_slow_climb_is_worsening_long_before_it_is_far_worse():
    losses = scaled(falling(9000), lambda step: 1 + max(0, step - 4000) / 6000)
    healths = list(as_it_went(Facts(losses=losses), 10))
    noticed = next(step for step, health in healths if health.state == "worsening")
    assert 4000 < noticed < 5000 < next(step for step, health in healths if health.should_go_back) < 7000


def test_a_stage_is_held_against_its_parent_only_on_the_same_data():
    losses = [Loss(step, 6.0) for step in range(1010, 1300, 10)]
    assert assess(Facts(losses=losses)).state == "improving"
    health = assess(Facts(losses=losses, start_loss=Loss(1000, 3.0), warmup_end=2000, is_project=True))
    assert health.should_go_back and "--from-step 1000" in health.advice


def test_a_warm_up_may_lift_the_loss_by_a_fifth():
    losses = [Loss(step, 3 + 0.6 * min(1, max(0, step - 200) / 300)) for step in range(10, 1500, 10)]
    assert {health.state for _, health in as_it_went(Facts(losses=losses, warmup_end=500))} == {"improving"}
    assert assess(Facts(losses=losses)).state == "worsening"


@pytest.mark.parametrize(("validation_after", "should_go_back"), [(2.9, False), (4.4, True)])
def test_validation_tells_harder_rows_from_a_worse_model(validation_after, should_go_back):
    losses = scaled(falling(3000), lambda step: 1.5 if step > 2100 else 1)
    validations = [Loss(1000, 3.4), Loss(2000, 3.0), Loss(2500, validation_after)]
    assert assess(Facts(losses=losses, validations=validations)).should_go_back == should_go_back


def test_a_standstill_is_told_by_its_cause_and_never_hides_a_blow_up():
    running = Facts(step=991, losses=falling(1000), idle_seconds=90, slow=Reason("Ann is slow."))
    assert assess(replace(running, usual_idle_seconds=30)).state == "improving"
    assert assess(replace(running, is_starting=True)).summary == "Starting"
    stalled = assess(running)
    assert (stalled.state, stalled.cause, stalled.since_step) == ("stalled", "No step for 90 s. Ann is slow.", 991)
    assert assess(replace(running, idle_seconds=5, stuck=Reason("Ann is silent."))).state == "stalled"
    waiting = replace(running, waiting=Reason("Nobody is here."))
    assert assess(waiting).state == "waiting"
    assert assess(replace(waiting, losses=scaled(running.losses, lambda step: 1 + 9 * (step > 700)))).should_go_back
    gave_up = assess(replace(waiting, losses=[*running.losses, Loss(1001, math.nan)], gave_up="of overflow"))
    assert (gave_up.state, gave_up.since_step) == ("diverged", 991) and "because of overflow" in gave_up.cause
