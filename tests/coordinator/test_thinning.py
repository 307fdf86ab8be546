from hypothesis import given
from hypothesis import strategies as st

from eftdist.coordinator import thinning
from eftdist.rounds.costs import PERIODIC_SNAPSHOTS


@given(st.integers(1, 400), st.none() | st.integers(0, 100))
def test_few_snapshots_stay_and_going_back_a_little_costs_at_most_a_tenth_of_the_work(turn_steps, good_turn):
    kept, good = [], None
    for turn in range(0, 3000, 3):
        step = turn * turn_steps
        if thinning.is_due(step, max(kept, default=None)):
            kept.append(step)
            kept = sorted(set(kept) - set(thinning.steps_to_drop(kept, [], [good])))
        if good is None and good_turn is not None and turn >= good_turn:
            good = kept[-1]
        assert len(kept) <= PERIODIC_SNAPSHOTS and good in (None, *kept)
        if turn > 300:
            for share in (1, 0.95, 0.9):
                assert share * step - max(each for each in kept if each <= share * step) <= step / 10
            assert max(each for each in (0, *kept) if each <= step / 2) > step / 10
