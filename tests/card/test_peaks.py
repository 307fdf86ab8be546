import pytest

from tests.card import peaks


@pytest.mark.slow
def test_the_estimate_for_llama_1b_is_above_the_counted_peak_and_within_15_percent():
    assert 1 < peaks.compare(*peaks.CASES[0]) < 1.15
