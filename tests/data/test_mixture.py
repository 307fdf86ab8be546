import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from eftdist.data.cache import prepare
from eftdist.data.mixture import lowest_terms, prepare_mixture, rows_by_source
from eftdist.data.position import position_in_one_source, trained_on
from eftdist.data.rows import Rows
from eftdist.data.tokenizer import load_tokenizer
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from tests.data.helpers import Heard, listed, request_for, write

SIZES = {"a": 200, "b": 40, "c": 11}
TRAINABLE = {name: sum(index % 20 > 0 for index in range(size)) for name, size in SIZES.items()}


def corpus(name, size):
    return "\n".join(f"{name}{index:03}" + "." * (index % 7) for index in range(size))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mix"), {f"{name}.txt": corpus(name, size) for name, size in SIZES.items()})


def make(folder, mix, steps, batch_size, seed=0, parent=None, reporter=None, **changes):
    """`mix` gives each source's weight, by its letter or its path."""
    paths = [folder / f"{name}.txt" if isinstance(name, str) else name for name in mix]
    requests = [request_for(path, folder / "cache", **changes) for path in paths]
    run = {"steps": steps, "batch_size": batch_size, "seed": seed, "parent": json.loads(json.dumps(parent))}
    return prepare_mixture(requests, list(mix.values()), reporter or Reporter(), **run)


def texts(mixture, step, batch_size, seed=0):
    return [bytes(row[:4]).decode() for row in listed(mixture, mixture.of_step(step, batch_size, seed))]


def run_of(mixture, steps, batch_size, seed=0):
    return [text for step in steps for text in texts(mixture, step, batch_size, seed)]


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


@given(st.sampled_from("abc"), st.integers(1, 30), BATCHES, SEEDS, st.booleans())
def test_one_source_gives_the_rows_that_it_gives_alone(folder, name, steps, batch_size, seed, pack):
    request = request_for(folder / f"{name}.txt", folder / "cache", pack=pack, train_rows=steps * batch_size)
    store = prepare(request, Reporter())
    rows, mixture = (
        Rows(store, "train", request.train_rows),
        make(folder, {name: 5}, steps, batch_size, seed, pack=pack),
    )
    assert (mixture.count, mixture.seq_len) == (rows.count, rows.seq_len)
    assert mixture.ingredients[0].trail.fingerprint == store.checksum("train", rows.count)
    for step in (*range(1, steps + 2), 10**12):
        assert mixture.of_step(step, batch_size, seed).tolist() == rows.of_step(step, batch_size, seed).tolist()


@given(MIXES, st.integers(2, 25), BATCHES, SEEDS, st.data())
def test_a_branch_with_nothing_changed_has_its_parents_rows(folder, mix, steps, batch_size, seed, data):
    root = branch = make(folder, mix, steps, batch_size, seed)
    for at in sorted(data.draw(st.lists(st.integers(0, steps - 1), min_size=1, max_size=2))):
        branch = make(folder, mix, steps, batch_size, seed, branch.position(at))
        rest = range(at + 1, steps + 1)
        assert run_of(branch, rest, batch_size, seed) == run_of(root, rest, batch_size, seed)
        assert branch.position(steps) == root.position(steps)


@given(st.lists(st.tuples(MIXES, st.integers(1, 12), st.integers(0, 12), BATCHES, SEEDS), min_size=1, max_size=4))
def test_no_row_comes_twice_until_its_source_runs_out_and_the_run_knows_when(folder, generations):
    seen, position, step = {name: Counter() for name in SIZES}, None, 0
    for mix, length, unrun, batch_size, seed in generations:
        last = step + length + unrun
        mixture = make(folder, mix, last, batch_size, seed, position)
        ahead, repeats = {name: seen[name].copy() for name in SIZES}, {}
        for number in range(step + 1, last + 1):
            batch = texts(mixture, number, batch_size, seed)
            assert len(batch) == batch_size
            for text in batch:
                ahead[text[0]][text] += 1
            for name in {text[0] for text in batch if ahead[text[0]][text] > 1}:
                assert len(ahead[name]) == TRAINABLE[name]
                repeats.setdefault(name, number)
            if number == step + length:
                reached = {name: ahead[name].copy() for name in SIZES}
        assert mixture.runs_out() == [repeats.get(name) for name in mix]
        for name, each in zip(mix, mixture.ingredients, strict=True):
            assert each.taken == ahead[name].total() - seen[name].total()
            assert abs(each.taken - (last - step) * batch_size * mix[name] / sum(mix.values())) <= 2
            assert name not in repeats or each.epochs == ahead[name].total() / TRAINABLE[name]
        seen, step = reached, step + length
        position = mixture.position(step)


def test_a_mixture_prepares_only_what_it_takes_and_reads_rows_in_the_order_asked(folder, tmp_path):
    mixture = make(folder, {"a": 3, "b": 1}, 10, 4, cache_dir=str(tmp_path))
    assert [each.store.rows("train") for each in mixture.ingredients] == [30, 10]
    mixture = pickle.loads(pickle.dumps(make(folder, {"a": 3, "b": 1}, 10, 4, pack=True)))
    indices, (a, b) = np.array([31, 2, 39, 0, 30]), (each.train for each in mixture.ingredients)
    own = [(b, 1), (a, 2), (b, 9), (a, 0), (b, 0)]
    assert listed(mixture, indices) == [listed(rows)[index] for rows, index in own]
    assert mixture.spans(indices)[1].tolist() == [16] * 5 and mixture.sources(indices).tolist() == [1, 0, 1, 0, 1]
    numbers = [rows.document_numbers(np.array([index]))[0].tolist() for rows, index in own]
    assert mixture.document_numbers(indices).tolist() == numbers


@pytest.mark.parametrize("batch_size", [2, 8])
def test_no_rank_is_left_with_one_source(folder, batch_size):
    mixture = make(folder, {"a": 1, "b": 1}, 100, batch_size)
    own = np.concatenate([mixture.sources(mixture.of_step(step, batch_size, 0))[::2] for step in range(1, 101)])
    assert 0.35 < own.mean() < 0.65


def test_a_source_is_known_again_when_moved_prepared_or_grown(folder, tmp_path):
    parent = make(folder, {"b": 1}, 5, 4).position(3)
    expected = run_of(make(folder, {"b": 1}, 9, 4, parent=parent), range(4, 10), 4)
    write(tmp_path, {"moved.txt": corpus("b", 40), "grown.txt": corpus("b", 90)})
    prepare(request_for(folder / "b.txt", tmp_path), Reporter(), tmp_path / "prepared")
    for name in ("moved.txt", "grown.txt", "prepared"):
        assert run_of(make(folder, {tmp_path / name: 1}, 9, 4, parent=parent), range(4, 10), 4) == expected
    assert str(folder) not in json.dumps(parent)


def test_a_source_that_ran_out_and_has_grown_gives_its_new_rows_first(folder, tmp_path):
    parent = make(folder, {"c": 1}, 6, 4).position(6)
    branch = make(folder, {write(tmp_path, {"c.txt": corpus("c", 19)}) / "c.txt": 1}, 9, 4, parent=parent)
    assert sorted(run_of(branch, range(7, 9), 4)) == [f"c{index:03}" for index in range(11, 19)]
    assert branch.runs_out() == [9]


def test_a_changed_source_and_a_new_one_are_not_passed_off_as_the_parents(folder, tmp_path):
    heard, changed = Heard(), write(tmp_path, {"b.txt": corpus("b", 40).replace("b007", "B007")}) / "b.txt"
    make(folder, {changed: 1, "a": 1}, 9, 4, parent=make(folder, {"b": 1}, 5, 4).position(3), reporter=heard)
    assert len(heard.warnings) == 1 and heard.warnings[0].startswith(f"{changed} may be an earlier run's source")
    assert any("a.txt is not a source of an earlier run" in note for note in heard.notes)


@pytest.mark.parametrize("name", ["a", "c"])
def test_a_checkpoint_that_holds_no_position_branches_alike(folder, name):
    root = make(folder, {name: 1}, 10, 4, seed=2)
    fingerprint = root.ingredients[0].trail.fingerprint
    old = position_in_one_source(fingerprint, step=6, batch_size=4, seed=2, seq_len=16, pack=False)
    one, other = (make(folder, {"b": 1, name: 2}, 20, 3, parent=parent) for parent in (old, root.position(6)))
    assert one.position(20) == other.position(20) and len(one.position(20)["trails"]) == 2


def test_what_cannot_be_mixed_or_branched_is_refused(folder, tmp_path):
    other = load_tokenizer("bytes")
    other.pipeline.add_tokens(["more"])
    other.save(tmp_path)
    request = request_for(folder / "b.txt", tmp_path / "cache")
    kinds = {"long": {"seq_len": 32}, "other": {"tokenizer": str(tmp_path / "alone.json")}, "short": {"train_rows": 5}}
    (tmp_path / "tokenizer.json").rename(tmp_path / "alone.json")
    (tmp_path / "tokenizer_config.json").unlink()
    for name, changes in kinds.items():
        prepare(replace(request, **changes), Reporter(), tmp_path / name)
    parent, run = make(folder, {"b": 1}, 5, 4).position(3), partial(make, folder, steps=4, batch_size=2)
    for cause, mix, changes in [
        ("--seq-len 16 without --pack, and one of --seq-len 32", {"a": 1, tmp_path / "long": 1}, {}),
        ("different tokenizers", {"a": 1, tmp_path / "other": 1}, {}),
        ("the same source", {"b": 1, tmp_path / "short": 1}, {}),
        ("holds 5 train rows, and this run needs 20", {tmp_path / "short": 1}, {"parent": parent}),
        ("keeps its parent's rows", {"b": 1}, {"parent": parent, "pack": True}),
        ("--steps must be more", {"b": 1}, {"parent": parent, "steps": 3}),
        ("position in the data is damaged", {"b": 1}, {"parent": parent | {"trails": [{}]}}),
        ("position in the data is damaged", {"b": 1}, {"parent": parent | {"dealt": -1}}),
    ]:
        with pytest.raises(BadInput, match=cause):
            run(mix, **changes)


@pytest.mark.parametrize("seq_len", [6, 16])
def test_scored_rows_that_were_trained_on_are_counted(folder, tmp_path, seq_len):
    cache = {"cache_dir": str(tmp_path / "cache")}
    root = make(folder, {"a": 1, "b": 1}, 20, 4, **cache)
    branch = make(folder, {"a": 1}, 30, 4, parent=root.position(5), **cache)
    trained = set(run_of(root, range(1, 6), 4) + run_of(branch, range(6, 9), 4))
    write(tmp_path, {"scored.txt": "\n".join([corpus("b", 30), corpus("z", 9), corpus("a", 25)])})
    request = request_for(tmp_path / "scored.txt", tmp_path / "cache", seq_len=seq_len, train_rows=0, val_rows=99)
    rows = Rows(prepare(request, Reporter()), "validation", 99)
    expected = sum(bytes(row[:4]).decode() in trained for row in listed(rows))
    folders = [tmp_path, *(tmp_path / "cache").iterdir()]
    assert 10 < expected == trained_on(rows, branch.position(8), folders)
    assert trained_on(branch.ingredients[0].validation, branch.position(30), folders) == 0
    shutil.rmtree(tmp_path / "cache")
    assert trained_on(rows, branch.position(8), folders) == 0


def test_packed_rows_count_if_any_of_their_documents_was_trained_on(folder):
    mixture = make(folder, {"a": 1}, 10, 2, pack=True)
    rows, folders = mixture.ingredients[0].train, [mixture.ingredients[0].store.folder]
    owners = [index for index, line in enumerate(corpus("a", 200).split()) if index % 20 for _ in range(len(line) + 1)]
    held = [set(owners[row * 16 : row * 16 + 16]) for row in range(20)]
    trained = set().union(*(held[row] for step in (1, 2) for row in mixture.of_step(step, 2, 0)))
    assert trained_on(rows, mixture.position(2), folders) == sum(bool(each & trained) for each in held) < 20
