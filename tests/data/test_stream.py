"""Rows as a stream: windows, positions, the cache, and the documents that are held out."""

import gzip
import json
import pickle
import shutil
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.data.shuffle import shuffled
from eftdist.data.stream import streamed
from eftdist.data.stream.producer import Producer
from eftdist.errors import BadInput, SourceUnavailable
from tests.data.helpers import (
    Heard,
    corpus_of,
    first_window,
    jsonl,
    listed,
    request_for,
    texts,
    texts_of_steps,
    validation_rows,
    windows_of,
    write,
)

DOCUMENTS = [f"text {index:03}" + "!" * (index % 7) for index in range(200)]


@pytest.fixture
def request_(tmp_path):
    write(tmp_path / "corpus", {f"{part}.jsonl": jsonl(DOCUMENTS[part::3]) for part in range(3)})
    with windows_of(20):
        yield request_for(tmp_path / "corpus", tmp_path / "cache", eval_rows=99)


@pytest.fixture
def made_windows():
    """The number of each window that is made."""
    numbers, make = [], streamed.make_window

    def counting(reader, start, *rest):
        numbers.append(start.number)
        return make(reader, start, *rest)

    with mock.patch.object(streamed, "make_window", counting):
        yield numbers


@given(st.integers(1, 3000), st.text(st.characters(codec="ascii")))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(np.arange(count), count, key)) == list(range(count))


@pytest.mark.parametrize("pack", [False, True])
def test_a_row_is_one_cut_document_or_documents_end_to_end(tmp_path, pack):
    write(tmp_path, {"a.jsonl": jsonl(DOCUMENTS), "v.txt": "held out"})
    rows = listed(first_window(request_for(tmp_path / "a.jsonl", tmp_path, tmp_path / "v.txt", seq_len=12, pack=pack)))
    documents = [[*text.encode(), 256] for text in DOCUMENTS]
    stream = [token for document in documents for token in document]
    packed = [stream[start : start + 12] for start in range(0, len(stream) - 1, 12)]
    assert rows == (packed if pack else [document[:12] for document in documents])


def test_each_epoch_takes_every_row_once_in_an_order_of_its_own_and_no_validation_document(request_):
    corpus = corpus_of(request_, steps=57, batch_size=10)
    held_out, order = texts(corpus.validation[0][0].rows), texts_of_steps(corpus.stream(), range(1, 58))
    epochs = [order[start : start + 190] for start in (0, 190, 380)]
    assert len(held_out) == 10 and all(sorted(epoch + held_out) == DOCUMENTS for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert texts_of_steps(corpus_of(request_, 57, 10, seed=1).stream(), [1]) != order[:10]


def test_a_run_of_any_length_makes_one_window_before_its_first_step(request_, made_windows):
    corpus = corpus_of(request_, steps=10**9, batch_size=4)
    assert corpus.stream().load(1) and made_windows == [0]
    assert corpus.position.sources[0].epoch_rows == pytest.approx(190, rel=0.25)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("step", [1, 9, 31, 47, 48, 120])
def test_a_resume_goes_straight_to_its_window_with_no_cache(request_, made_windows, pack, step):
    request = replace(request_, pack=pack)
    stream = corpus_of(request, 200, 4).stream()
    stream.rows_at_once(step)
    position = stream.position(step)
    expected = texts_of_steps(stream, range(step + 1, step + 30))
    shutil.rmtree(request.cache_dir)
    made_windows.clear()
    resumed = pickle.loads(pickle.dumps(corpus_of(request, 200, 4, own=position))).stream()
    resumed.rows_at_once(step + 1)
    assert len(made_windows) <= 2 and len(json.dumps(position.as_json())) < 1000
    assert texts_of_steps(resumed, range(step + 1, step + 30)) == expected


def test_a_node_that_was_away_takes_anothers_landmark_and_a_run_can_go_back(request_, made_windows):
    corpus = corpus_of(request_, 200, 4)
    ahead, behind = corpus.stream(), corpus.stream()
    early, late = texts_of_steps(ahead, [3]), texts_of_steps(ahead, [40])
    shutil.rmtree(request_.cache_dir)
    made_windows.clear()
    behind.seek(39, ahead.position(39))
    assert texts_of_steps(behind, [40]) == late and len(made_windows) == 1
    assert texts_of_steps(corpus_of(request_, 200, 4, own=ahead.position(40)).stream(), [3]) == early


def test_rows_that_have_changed_under_a_run_are_refused(request_):
    position = corpus_of(request_, 9, 4).position
    (source,) = position.sources
    other = replace(source, landmark=replace(source.landmark, checksum=source.landmark.checksum ^ 1))
    with pytest.raises(BadInput, match="no longer gives the rows"):
        corpus_of(request_, 9, 4, own=replace(position, sources=(other,))).stream().rows_at_once(1)


def test_a_source_is_known_by_its_content(request_, tmp_path):
    def source_id(name):
        return corpus_of(replace(request_, data=[str(tmp_path / name)])).position.sources[0].source_id

    shutil.copytree(tmp_path / "corpus", tmp_path / "copy")
    assert source_id("copy") == source_id("corpus")
    write(tmp_path / "copy", {"2.jsonl": jsonl(DOCUMENTS[2::3]).replace("text 197", "TEXT 197")})
    assert source_id("copy") != source_id("corpus")


def test_the_cache_keeps_to_its_limit(request_):
    expected = texts_of_steps(corpus_of(request_, 48, 4).stream(), range(1, 48))
    folder = request_.cache_dir / "windows"
    assert sum(path.stat().st_size for path in folder.iterdir()) > 8000
    shutil.rmtree(folder)
    assert texts_of_steps(corpus_of(replace(request_, cache_size=5000), 48, 4).stream(), range(1, 48)) == expected
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 5000


@pytest.mark.parametrize("damage", [lambda data: data[:-2], lambda data: data[:-1] + b"\xff", lambda data: b""])
def test_a_damaged_cache_is_made_again(request_, damage):
    before = corpus_of(request_, 48, 4)
    expected = texts_of_steps(before.stream(), range(1, 48))
    for path in request_.cache_dir.glob("*/*.safetensors"):
        path.write_bytes(damage(path.read_bytes()))
    after = corpus_of(request_, 48, 4)
    assert texts_of_steps(after.stream(), range(1, 48)) == expected
    assert listed(after.validation[0][0].rows) == listed(before.validation[0][0].rows)


def test_a_cache_that_cannot_be_written_names_the_flag(request_, tmp_path):
    with pytest.raises(SourceUnavailable, match=r"cannot write rows to .*0\.jsonl.*--cache-dir"):
        corpus_of(replace(request_, cache_dir=tmp_path / "corpus/0.jsonl"))  # root may write to a read-only folder


def test_the_producer_says_that_the_caches_disk_is_full_and_goes_on_once_there_is_room(request_):
    stream, producer = corpus_of(request_, 48, 4).stream(), Producer()
    drafts = [request_.cache_dir / f"windows/.draft-{digit:x}" for digit in range(16)]
    for draft in drafts:
        draft.symlink_to("/dev/full")
    with closing(producer):
        producer.want(stream.demands(40))
        while not (trouble := producer.trouble):
            time.sleep(0.05)
        assert "No space left on device" in trouble and not stream.load(40)
        for draft in drafts:
            draft.unlink(missing_ok=True)
        while not stream.load(40):
            time.sleep(0.05)


SORTED = [f"{index // 1000:02} {index:05} " + "word " * 20 for index in range(20_000)]


def save_parquet(path):
    pq.write_table(pa.table({"text": SORTED}), path, row_group_size=200, compression=None)


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": lambda path: path.write_text(jsonl(SORTED))},
        {"a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl(SORTED).encode(), 0))},
        {"a.csv": lambda path: path.write_text("\n".join(["text", *SORTED]))},
        {"a.parquet": save_parquet},
        {f"{n:02}.json": lambda path, n=n: path.write_text(json.dumps(SORTED[n * 1000 :][:1000])) for n in range(20)},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_tenth_of_a_sorted_corpus_comes_from_all_over_it(tmp_path, files):
    (tmp_path / "c").mkdir()
    for name, save in files.items():
        save(tmp_path / "c" / name)
    with windows_of(3000):
        corpus = corpus_of(request_for(tmp_path / "c", tmp_path / "cache", eval_rows=200), 1, 2000)
        trained = {int(text[:2]) for text in texts_of_steps(corpus.stream(), [1])}
    assert len(trained) >= 6 and min(trained) < 5 and max(trained) >= 15
    assert len({text[:2] for text in texts(corpus.validation[0][0].rows)}) == 20


@given(st.lists(st.lists(st.integers(0, 60).map("text {}".format), min_size=1, max_size=60), min_size=1, max_size=3))
def test_no_copy_of_a_held_out_document_is_trained_on_and_nothing_else_is_lost(tmp_path_factory, files):
    files[0] += ["one", "another"]
    folder = write(tmp_path_factory.mktemp("copies"), {f"{n}.jsonl": jsonl(each) for n, each in enumerate(files)})
    request, whole = request_for(folder, folder / ".cache"), Counter(text for each in files for text in each)
    trained, held_out = Counter(texts(first_window(request))), texts(validation_rows(request))
    assert held_out and len(set(held_out)) == len(held_out)
    assert trained == {text: count for text, count in whole.items() if text not in held_out}


def test_the_held_out_documents_do_not_depend_on_the_rows(request_):
    kinds = [{}, {"eval_rows": 2}, {"seq_len": 64, "pack": True}]
    assert len({corpus_of(replace(request_, **kind)).validation[0][0].hashes for kind in kinds}) == 1


def test_a_validation_files_documents_are_not_trained_on_in_any_other_file(tmp_path):
    files = {"a.jsonl": ["one", "two ", "three"], "v.jsonl": ["two", "four"], "w.jsonl": ["three", "one"]}
    write(tmp_path, {name: jsonl(documents) for name, documents in files.items()})
    assert texts(first_window(request_for(tmp_path / "a.jsonl", tmp_path, tmp_path / "v.jsonl"))) == ["one", "three"]
    with pytest.raises(BadInput, match="no text to train on that is not validated on"):
        corpus_of(request_for(tmp_path / "a.jsonl", tmp_path, [tmp_path / "v.jsonl", tmp_path / "w.jsonl"]))


def test_val_data_may_name_a_source_beside_other_files(request_, tmp_path):
    write(tmp_path, {"general.jsonl": jsonl(["other words"])})
    corpus = corpus_of(replace(request_, val_data=[*request_.data, str(tmp_path / "general.jsonl")]))
    found = [(texts(each.rows), share) for each, share in corpus.validation]
    assert found == [(texts(validation_rows(request_)), 0.5), (["other words"], 0.5)]


def test_a_corpus_of_one_document_says_that_nothing_is_held_out(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(["again"] * 9)})
    assert first_window(request_for(tmp_path / "a.jsonl", tmp_path / "cache"), heard := Heard()).count == 9
    assert "none is held out" in heard.warnings[0]


@pytest.mark.parametrize("pack", [False, True])
def test_a_mixture_learns_nothing_from_a_document_that_another_source_validates_on(tmp_path, pack):
    write(tmp_path, {"a/train.jsonl": jsonl(["alpha"]), "a/val.jsonl": jsonl(["shared"]), "b/val.jsonl": '"z"'})
    write(tmp_path, {"b/train.jsonl": jsonl(["beta", "shared", "gamma"])})
    corpus = corpus_of(request_for([tmp_path / "a", tmp_path / "b"], tmp_path, pack=pack, seq_len=32), 1, 6)
    batch = corpus.stream().rows_at_once(1)
    learnt = bytes(token for token in batch.ids[batch.predicted] if token < 256).decode()
    assert "eta" in learnt and "amma" in learnt and "hared" not in learnt


def test_a_bad_record_is_an_error_in_the_first_window_and_is_passed_over_later(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(DOCUMENTS[:60]) + "{broken\n" + jsonl(DOCUMENTS[60:]), "v.txt": "held out"})
    with pytest.raises(BadInput, match="line 61"):
        corpus_of(request_for(tmp_path / "a.jsonl", tmp_path / "one", tmp_path / "v.txt"))
    with windows_of(20):
        stream = corpus_of(request_for(tmp_path / "a.jsonl", tmp_path / "two", tmp_path / "v.txt"), 50, 4).stream()
        assert sorted(texts_of_steps(stream, range(1, 51))) == DOCUMENTS
    assert sum(info.findings.unreadable for _, info in stream.take_news()) == 1
