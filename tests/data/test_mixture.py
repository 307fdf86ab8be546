"""Mixtures, and branches that go on from a parent's place in each source."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from eftdist.data.mixture import lowest_terms, rows_by_source
from eftdist.data.seen import trained_on
from eftdist.data.stream.position import DataPosition
from eftdist.data.tokenizer import load_tokenizer
from eftdist.errors import BadInput
from tests.data.helpers import (
    Heard,
    all_rows,
    corpus_of,
    jsonl,
    prepared,
    request_for,
    texts,
    texts_of_steps,
    windows_of,
    write,
)

SIZES = {"a": 200, "b": 40, "c": 11}
TRAINABLE = {"a": 190, "b": 38, "c": 10}


def corpus(name, size):
    return jsonl(f"{name}{index:03}" + "." * (index % 7) for index in range(size))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Source a has many windows, b has two, and c has one."""
    with windows_of(25):
        yield write(tmp_path_factory.mktemp("mix"), {f"{name}.jsonl": corpus(name, n) for name, n in SIZES.items()})


def make(folder, mix, steps, batch_size, seed=0, parent=None, reporter=None, **changes):
    """`mix` gives each source's weight, by its letter or its path."""
    paths = [folder / f"{name}.jsonl" if isinstance(name, str) else name for name in mix]
    request = request_for(paths, folder / "cache", **changes)
    return corpus_of(request, steps, batch_size, seed, list(mix.values()), reporter, parent=parent)


def run_of(made, steps):
    return [text[:4] for text in texts_of_steps(made.stream(), steps)]


def position_after(made, step):
    stream = made.stream()
    if step > made.position.step:
        stream.rows_at_once(step)
    return stream.position(step)


MIXES = st.dictionaries(st.sampled_from("abc"), st.sampled_from([1, 2, 3, 0.35, 50]), min_size=1)
SEEDS, BATCHES = st.integers(0, 3), st.integers(1, 9)


@given(st.lists(st.integers(1, 50) | st.integers(1, 10**9), min_size=1, max_size=12), st.sampled_from([0, 10**15]))
@example([1, 1, 2, 3, 5, 8, 13, 21, 34, 55], 0)
@example([20] + [1] * 20, 0)
def test_every_prefix_keeps_the_proportions(weights, start):
    before = rows_by_source(weights, start)
    for rows in range(start + 1, start + 150):
        counts = rows_by_source(weights, rows)
        assert sorted(np.subtract(counts, before)) == [0] * (len(weights) - 1) + [1] and sum(counts) == rows
        errors = [abs(n - Fraction(rows * weight, sum(weights))) for n, weight in zip(counts, weights, strict=True)]
        assert max(errors) <= (1 if len(weights) <= 3 else 2)
        before = counts


def test_weights_are_one_mixture_however_they_are_spelled():
    assert lowest_terms([0.75, 0.25], 2) == lowest_terms([30, 10], 2) == lowest_terms([0.3, 0.1], 2) == [3, 1]
    assert lowest_terms(None, 3) == [1, 1, 1]
    for weights in ([1], [1, 0], [1, -1], [1, float("nan")], [1, float("inf")]):
        with pytest.raises(BadInput, match="--mix"):
            lowest_terms(weights, 2)


@given(MIXES, st.integers(2, 25), BATCHES, SEEDS, st.data())
def test_a_branch_with_nothing_changed_has_its_parents_rows(folder, mix, steps, batch_size, seed, data):
    root = branch = make(folder, mix, steps, batch_size, seed)
    for at in sorted(data.draw(st.lists(st.integers(0, steps - 1), min_size=1, max_size=2))):
        branch = make(folder, mix, steps, batch_size, seed, position_after(branch, at))
        assert run_of(branch, range(at + 1, steps + 1)) == run_of(root, range(at + 1, steps + 1))
        assert position_after(branch, steps) == position_after(root, steps)


@given(st.lists(st.tuples(MIXES, st.integers(1, 12), BATCHES, SEEDS), min_size=1, max_size=4))
def test_no_row_comes_again_while_its_source_has_one_that_came_less_often(folder, generations):
    seen, position, step = {name: Counter() for name in SIZES}, None, 0
    for mix, length, batch_size, seed in generations:
        made = make(folder, mix, step + length, batch_size, seed, position)
        stream, before = made.stream(), {name: seen[name].total() for name in mix}
        for number in range(step + 1, step + length + 1):
            for text in texts(stream.rows_at_once(number)):
                seen[text[0]][text] += 1
            for name in mix:
                passes, rest = divmod(seen[name].total(), TRAINABLE[name])
                assert Counter(seen[name].values()) == +Counter(
                    {passes + 1: rest, passes: passes and TRAINABLE[name] - rest}
                )
        step += length
        position = stream.position(step)
        for name in mix:
            assert abs(seen[name].total() - before[name] - length * batch_size * mix[name] / sum(mix.values())) <= 2
        if "c" in mix:
            assert made.epochs(step)[str(folder / "c.jsonl")] == seen["c"].total() / TRAINABLE["c"]


@pytest.mark.parametrize("batch_size", [2, 8])
def test_no_rank_is_left_with_one_source(folder, batch_size):
    own = run_of(make(folder, {"a": 1, "b": 1}, 100, batch_size), range(1, 101))[::2]
    assert 0.35 < np.mean([text[0] == "a" for text in own]) < 0.65


def test_a_source_is_known_again_when_moved_or_prepared(folder, tmp_path):
    parent = position_after(make(folder, {"b": 1}, 5, 4), 3)
    expected = run_of(make(folder, {"b": 1}, 9, 4, parent=parent), range(4, 10))
    write(tmp_path, {"moved.jsonl": corpus("b", 40)})
    prepared(request_for(folder / "b.jsonl", tmp_path), tmp_path / "prepared")
    for name in ("moved.jsonl", "prepared"):
        assert run_of(make(folder, {tmp_path / name: 1}, 9, 4, parent=parent), range(4, 10)) == expected
    assert str(folder) not in json.dumps(parent.as_json())


def test_a_branch_with_longer_rows_goes_on_with_text_that_its_parent_had_not_begun(folder):
    parent = make(folder, {"a": 1}, 20, 4)
    trained = run_of(parent, range(1, 11))
    branch = make(folder, {"a": 1}, 40, 4, parent=position_after(parent, 10), seq_len=32)
    assert not set(trained) & set(run_of(branch, range(11, 41)))


def test_a_changed_source_and_a_new_one_are_not_passed_off_as_the_parents(folder, tmp_path):
    heard, changed = Heard(), write(tmp_path, {"b.jsonl": corpus("b", 40).replace("b007", "B007")}) / "b.jsonl"
    make(folder, {changed: 1, "a": 1}, 9, 4, parent=position_after(make(folder, {"b": 1}, 5, 4), 3), reporter=heard)
    assert len(heard.warnings) == 1 and heard.warnings[0].startswith(f"{changed} has changed")
    assert any("a.jsonl is not a source of an earlier run" in note for note in heard.notes)


def test_what_cannot_be_mixed_or_branched_is_refused(folder, tmp_path):
    other = load_tokenizer("bytes")
    other.pipeline.add_tokens(["more"])
    other.pipeline.save(str(tmp_path / "alone.json"))
    for name, changes in {
        "long": {"seq_len": 32},
        "other": {"tokenizer": str(tmp_path / "alone.json")},
        "b": {},
    }.items():
        prepared(request_for(folder / "b.jsonl", tmp_path / "cache", **changes), tmp_path / name, rows=5)
    parent, run = position_after(make(folder, {"b": 1}, 5, 4), 3), partial(make, folder, steps=4, batch_size=2)
    for cause, mix, changes in [
        ("--seq-len 16 without --pack, and one of --seq-len 32", {"a": 1, tmp_path / "long": 1}, {}),
        ("different tokenizers", {"a": 1, tmp_path / "other": 1}, {}),
        ("the same source", {"b": 1, tmp_path / "b": 1}, {}),
        ("this run needs 36", {tmp_path / "b": 1}, {"parent": parent, "steps": 15}),
        ("--steps must be more", {"b": 1}, {"parent": parent, "steps": 3}),
    ]:
        with pytest.raises(BadInput, match=cause):
            run(mix, **changes)
    for damage in ({"sources": [{}]}, {"dealt": -1}, {"weights": [1, 1]}):
        with pytest.raises(BadInput, match="position in the data is damaged"):
            DataPosition.from_json(parent.as_json() | damage)


@pytest.mark.parametrize("seq_len", [6, 16])
def test_scored_rows_that_were_trained_on_are_counted(folder, tmp_path, seq_len):
    cache = {"cache_dir": tmp_path / "cache"}
    root = make(folder, {"a": 1, "b": 1}, 20, 4, **cache)
    branch = make(folder, {"a": 1}, 30, 4, parent=position_after(root, 5), **cache)
    trained = set(run_of(root, range(1, 6)) + run_of(branch, range(6, 16)))
    write(tmp_path, {"scored.jsonl": corpus("b", 30) + corpus("z", 9) + corpus("a", 90)})
    request = request_for(tmp_path / "scored.jsonl", tmp_path / "cache", seq_len=seq_len, eval_rows=999)
    rows, position = all_rows(request), position_after(branch, 15)
    assert 10 < sum(text[:4] in trained for text in texts(rows)) == trained_on(rows, position, request)
    assert trained_on(branch.validation[0][0].rows, position_after(branch, 30), request) == 0
    shutil.rmtree(tmp_path / "cache")
    assert trained_on(rows, position, replace(request, data=[])) == 0
