"""Folders from `eftdist prepare --out`."""

import shutil
from dataclasses import replace

import pytest

from eftdist.errors import BadInput
from tests.data.helpers import Heard, corpus_of, listed, prepared, texts_of_steps
from tests.data.test_stream import request_  # noqa: F401

STORED = ["train.tokens", "train.ends", "validation.tokens", "tokens.json", "tokenizer.json"]


def on(folder, request):
    return replace(request, data=[str(folder)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("pack", [False, True])
def test_a_prepared_folder_stands_alone_is_only_read_and_gives_its_sources_rows(request_, tmp_path, pack):  # noqa: F811
    request = replace(request_, pack=pack)
    source = corpus_of(request, 99, 4)
    expected = texts_of_steps(source.stream(), range(1, 100))
    assert prepared(request, tmp_path / "tokens").is_whole_source
    for name in ("corpus", "cache"):
        shutil.rmtree(tmp_path / name)
    moved = (tmp_path / "tokens").rename(tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())}
    folder = corpus_of(on(moved, request), 99, 4, own=source.position)
    assert texts_of_steps(folder.stream(), range(1, 100)) == expected and folder.position == source.position
    assert listed(folder.validation[0][0].rows) == listed(source.validation[0][0].rows)
    assert before == {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())}


def test_a_short_folder_is_refused_and_is_extended_as_if_made_at_once(request_, tmp_path):  # noqa: F811
    rows = prepared(request_, tmp_path / "grown", rows=30).rows
    assert 30 <= rows < 60 and corpus_of(on(tmp_path / "grown", request_), rows, 1)
    with pytest.raises(BadInput, match=f"holds {rows} training rows, and this run needs {rows + 1}"):
        corpus_of(on(tmp_path / "grown", request_), rows + 1, 1)
    with (tmp_path / "grown/train.tokens").open("ab") as file:
        file.write(b"what a crash left")
    for name in ("grown", "fresh"):
        prepared(request_, tmp_path / name, rows=150)
    assert contents(tmp_path / "grown") == contents(tmp_path / "fresh")
    with pytest.raises(BadInput, match="prepared from other data, or with other settings"):
        prepared(replace(request_, seq_len=8), tmp_path / "grown")


@pytest.mark.parametrize("how", ["cut", "changed", "gone"])
@pytest.mark.parametrize("name", STORED)
def test_a_damaged_folder_is_refused_before_the_run_and_prepare_mends_it(request_, tmp_path, name, how):  # noqa: F811
    folder = prepared(request_, tmp_path / "tokens").folder
    sound = contents(folder)
    (folder / name).unlink()
    if how != "gone":
        (folder / name).write_bytes(sound[name][:-3] + (b"" if how == "cut" else b"\xff\xff\xff"))
    with pytest.raises(BadInput, match="is damaged"):
        corpus_of(on(folder, request_), 48, 4)
    if name != "tokens.json":
        prepared(request_, folder, reporter=Heard())
        assert contents(folder) == sound


def test_prepare_without_a_folder_fills_the_cache_as_far_as_the_cache_holds(request_):  # noqa: F811
    assert 100 <= prepared(request_, rows=100).rows < 150
    stream = corpus_of(request_, 25, 4).stream()
    assert all(stream.load(step) for step in range(1, 26))
    with pytest.raises(BadInput, match=r"more than the cache holds.*--out"):
        prepared(replace(request_, cache_size=2000))
