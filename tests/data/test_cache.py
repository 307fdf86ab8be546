import shutil
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from eftdist.data.cache import Request, prepare
from eftdist.data.rows import Rows, shuffled
from eftdist.data.tokenizer import Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.reporter import Reporter

DOCUMENTS = [f"document {index:03}" + "!" * (index % 9) for index in range(200)]
TRAINED = [text for index, text in enumerate(DOCUMENTS) if index % 20]


@pytest.fixture
def request_(tmp_path):
    (tmp_path / "corpus").mkdir()
    for part in range(2):
        (tmp_path / f"corpus/{part}.txt").write_text("\n".join(DOCUMENTS[part * 100 : part * 100 + 100]))
    return Request(str(tmp_path / "corpus"), None, "text", "bytes", 16, False, str(tmp_path / "cache"), 50, 5)


def rows_of(request, split="train", out=None):
    count = request.train_rows if split == "train" else request.val_rows
    rows = Rows(prepare(request, Reporter(), out), split, count)
    ids, lengths = rows.take(np.arange(rows.count))
    return [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]


def test_a_row_is_a_document_with_the_end_token_cut_to_length(request_):
    assert rows_of(request_) == [[*text.encode(), 256][:16] for text in TRAINED[:50]]
    assert rows_of(request_, "validation") == [[*text.encode(), 256][:16] for text in DOCUMENTS[:100:20]]
    assert prepare(request_, Reporter()).rows("train") == 50, "it reads no further than it must"


def test_packed_rows_are_the_documents_end_to_end(request_):
    rows = rows_of(replace(request_, pack=True, train_rows=10_000))
    stream = [token for text in TRAINED for token in [*text.encode(), 256]]
    assert rows == [stream[start : start + 16] for start in range(0, len(stream) - 1, 16)]


@pytest.mark.parametrize("pack", [False, True])
def test_rows_do_not_depend_on_how_the_cache_grew(request_, tmp_path, pack):
    request = replace(request_, pack=pack)
    first, fingerprint = rows_of(request), prepare(request, Reporter()).checksum("train", 50)
    rows_of(replace(request, train_rows=120))
    with next((tmp_path / "cache").glob("*/train.tokens")).open("ab") as file:
        file.write(b"what a crash left")
    whole = replace(request, train_rows=10_000)
    assert rows_of(whole) == rows_of(replace(whole, cache_dir=str(tmp_path / "fresh")))
    assert rows_of(request) == first and prepare(request, Reporter()).checksum("train", 50) == fingerprint


def test_the_cache_is_keyed_by_content(request_, tmp_path):
    request = replace(request_, train_rows=150)
    folder = prepare(request, Reporter()).folder
    shutil.copytree(tmp_path / "corpus", tmp_path / "copy")
    assert prepare(replace(request, data=str(tmp_path / "copy")), Reporter()).folder == folder
    second = tmp_path / "corpus/1.txt"
    second.write_text(second.read_text().replace("document", "DOCUMENT"))
    assert bytes(rows_of(request)[-1][:8]) == b"DOCUMENT"


@pytest.mark.parametrize("damage", [lambda data: data[:-2], lambda data: b"\xff" + data[1:]])
@pytest.mark.parametrize("name", ["train.tokens", "train.ends"])
def test_a_damaged_cache_is_never_trained_on(request_, name, damage):
    path = prepare(request_, Reporter()).folder / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=f"{name} is damaged"):
        prepare(request_, Reporter()).checksum("train", 50)


def test_a_prepared_folder_stands_alone_and_is_only_read(request_, tmp_path):
    expected = rows_of(request_, out=tmp_path / "prepared")
    shutil.rmtree(tmp_path / "corpus")
    moved = (tmp_path / "prepared").rename(tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())}
    assert rows_of(replace(request_, data=str(moved))) == expected
    assert before == {path: path.stat().st_mtime_ns for path in (moved, *moved.iterdir())}
    with pytest.raises(BadInput, match="holds 50 train rows, and this run needs 51"):
        rows_of(replace(request_, data=str(moved), train_rows=51))


def test_validation_files_are_never_trained_on(request_, tmp_path):
    (tmp_path / "corpus/1.txt").rename(tmp_path / "corpus/c4-validation.txt")
    assert rows_of(replace(request_, train_rows=500)) == [[*text.encode(), 256][:16] for text in DOCUMENTS[:100]]
    with pytest.raises(BadInput, match="only validation files"):
        rows_of(replace(request_, data=str(tmp_path / "corpus/c4-validation.txt")))


@given(st.integers(1, 3000), st.text(st.characters(codec="ascii")))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(np.arange(count), count, key)) == list(range(count))


def test_each_epoch_sees_each_row_once_in_an_order_of_its_own(request_):
    rows = Rows(prepare(request_, Reporter()), "train", 50)
    order = np.concatenate([rows.of_step(step, 4, seed=0) for step in range(1, 26)]).tolist()
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:] and order[:50] != sorted(order[:50])
    assert rows.of_step(1, 4, seed=1).tolist() != order[:4]


def test_a_unigram_tokenizer_keeps_its_identity_when_saved_and_loses_it_with_other_scores(tmp_path):
    def unigram(seed):
        scores = np.random.default_rng(seed).uniform(-14, -2, 500).tolist()
        pieces = [("</s>", 0.0), *((f"piece{index}", score) for index, score in enumerate(scores))]
        return Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0)), "</s>")

    unigram(0).save(tmp_path)
    assert saved_tokenizer(tmp_path).identity() == unigram(0).identity() != unigram(1).identity()


def test_t5_tokenizes_as_transformers_does_before_and_after_export(tmp_path):
    from transformers import AutoTokenizer

    try:
        ours = load_tokenizer("t5")
    except BadInput as error:
        pytest.skip(f"needs the hub: {error}")
    texts = ["Two  spaces,\ta tab\nand a line. ", "<pad> <extra_id_0> ½ 大小"]
    ours.save(tmp_path)
    assert ours.size == 32_100 and saved_tokenizer(tmp_path).identity() == ours.identity()
    for source in ("google-t5/t5-base", tmp_path):
        assert ours.encode(texts) == AutoTokenizer.from_pretrained(source)(texts).input_ids
    assert load_tokenizer(str(tmp_path)).identity() == ours.identity()
