"""Text stays as it was written, and token ids as they were made."""

import io
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.data.reading.formats import Slice
from eftdist.data.reading.text import read_whole
from eftdist.data.tokenizer import load_tokenizer
from eftdist.errors import BadInput
from eftdist.run.batches import predicted_bytes
from tests.data.helpers import all_rows, corpus_of, first_window, jsonl, listed, read, request_for, texts, write
from tests.data.test_tokenizer import byte_level

CODE = "def f(x):\n    if x:\n\n\n        return 1\n\tpass  \n" * 400
VERSE = "The ferry left at dawn.\nThe wind had turned.\n" * 400


@pytest.mark.parametrize("text", [CODE, VERSE, "大小" * 9000], ids=["code", "verse", "no spaces"])
def test_a_text_file_is_kept_whole_and_gets_one_end_token(tmp_path, text):
    write(tmp_path, {"a.txt": text.replace("\n", "\r\n").encode("utf-8-sig"), "v.txt": "held out"})
    rows = first_window(request_for(tmp_path / "a.txt", tmp_path, tmp_path / "v.txt", pack=True))
    assert rows.tokens.tolist() == [*text.encode(), 256] and rows.ends.tolist() == [len(rows.tokens)]


def test_one_text_file_is_validated_on_stretches_that_training_leaves_out(tmp_path):
    words = [f"w{index:04}" for index in range(5000)]
    write(tmp_path, {"a.txt": " ".join(words)})
    request = request_for(tmp_path / "a.txt", tmp_path / "cache", pack=True, seq_len=64, eval_rows=99)
    trained, held_out = (
        " ".join(bytes(x for x in rows.tokens if x < 256).decode().replace("w", " w").split()).split()
        for rows in (first_window(request), corpus_of(request).validation[0][0].rows)
    )
    assert sorted(trained + held_out) == words and 0.02 < len(held_out) / len(words) < 0.1


@given(
    st.lists(st.sampled_from(["word", " ", "\n", "\r\n", "大", "<|end|>", "<|end|>\n"]), max_size=300),
    st.integers(2, 5),
)
def test_the_slices_of_a_text_give_what_reading_it_from_its_start_gives(pieces, count):
    data = "".join(pieces).encode()

    def values(part):
        return [record.value for record in read_whole(io.BytesIO(data), len(data), part, 32, None, "strict")]

    count = min(count, max(1, len(data) // 32))
    assert [value for number in range(count) for value in values(Slice(number, count))] == values(Slice())


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize("count", [40, 4000])
def test_a_text_that_spells_the_end_token_has_its_documents_end_there(tmp_path, gap, count):
    stories = [gap.join([f"Story {number}.", "It rained.", "The end."]) + "\n" for number in range(count)]
    write(tmp_path, {"a.txt": "".join(f"{story}<|endoftext|>\n" for story in stories)})
    assert read(tmp_path, end_marker="<|endoftext|>") == stories


def test_bytes_keeps_htmls_strike_through(tmp_path):
    page = "<p>Was <s>9 crowns</s>, now 7.</p>"
    write(tmp_path, {"a.txt": page, "b.jsonl": jsonl([page])})
    for name in ("a.txt", "b.jsonl"):
        assert listed(all_rows(request_for(tmp_path / name, tmp_path / ".cache", seq_len=64))) == [
            [*page.encode(), 256]
        ]


def test_a_folder_of_source_code_trains_on_its_text_files(tmp_path):
    code = {"src/main.py": CODE, "src/lib.rs": "fn f() {}\n", "tests/test_a.py": "assert 1\n", "README.md": "# A\n"}
    write(tmp_path, code | {"package.json": "{}", "logo.png": b"\x89PNG\0", ".env": "KEY=1", "LICENSE": "MIT"})
    assert sorted(read(tmp_path)) == sorted(code.values())


def test_blocks_of_ids_get_no_end_tokens_and_attention_follows_those_inside_them(tmp_path):
    blocks = [[1, 2, 256, 3, 4, 5, 6, 7], [8, 9, 10, 256, 11, 256, 12, 13]]
    write(tmp_path, {"a.jsonl": jsonl({"input_ids": ids, "labels": ids} for ids in blocks)})
    request = request_for(tmp_path / "a.jsonl", tmp_path / "cache", text_column="input_ids", seq_len=8, pack=True)
    batch = all_rows(request).take_all()
    assert listed(batch) == blocks
    assert batch.document_numbers().tolist() == [[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1, 2, 2]]


@pytest.mark.parametrize("pack", [False, True])
def test_padding_among_token_ids_never_changes_the_rows(tmp_path, pack):
    documents = [[5, 6, 7, 256], [8, 9, 256]]
    layouts = {
        "plain": [{"input_ids": ids} for ids in documents],
        "masked": [{"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * len(ids)} for ids in documents],
        "ends": [{"input_ids": ids + [256] * 4} for ids in documents],
    }
    write(tmp_path, {f"{name}.jsonl": jsonl(rows) for name, rows in layouts.items()})
    requests = [request_for(tmp_path / f"{x}.jsonl", tmp_path, text_column="input_ids", pack=pack) for x in layouts]
    assert len({all_rows(request).fingerprint() for request in requests}) == 1


def test_token_ids_must_be_the_tokenizers(tmp_path):
    write(tmp_path, {"ids.jsonl": jsonl([{"ids": [1, 2]}, {"ids": [1, 70_000]}])})
    with pytest.raises(BadInput, match=r"ids\.jsonl.*token id 70000.*--tokenizer"):
        corpus_of(request_for(tmp_path / "ids.jsonl", tmp_path, text_column="ids"))


@given(st.lists(st.lists(st.sampled_from([0, 7]), min_size=2, max_size=30), min_size=1), st.booleans())
def test_documents_are_numbered_by_their_ends(tmp_path_factory, documents, pack):
    documents = [[*ids, 256] for ids in documents]
    folder = write(tmp_path_factory.mktemp("ids"), {"a.json": json.dumps(documents)})
    rows = all_rows(request_for(folder / "a.json", folder, seq_len=8, pack=pack, eval_rows=999))
    owners = [[number] * len(ids) for number, ids in enumerate(documents)]
    stream = [number for each in owners for number in each]
    cut = [stream[at : at + 8] for at in range(0, len(stream) - 1, 8)] if pack else [each[:8] for each in owners]
    expected = [[number - row[0] for number in (row + [row[-1] + 1] * 8)[:8]] for row in cut]
    assert rows.take(np.arange(rows.count)[::-1]).document_numbers().tolist() == expected[::-1]


@pytest.mark.parametrize("make", [byte_level, lambda: load_tokenizer("bytes")])
def test_bits_a_byte_count_real_bytes_where_a_row_cuts_a_character(tmp_path, make):
    tokenizer, text = make(), "".join(random.Random(0).choices("山川田木", k=50))
    tokenizer.save(tmp_path)
    write(tmp_path, {"a.jsonl": jsonl([text])})
    rows = all_rows(request_for(tmp_path / "a.jsonl", tmp_path, tokenizer=str(tmp_path), pack=True, eval_rows=99))
    assert predicted_bytes(rows, tokenizer) == 150 - rows.count, "each token is a byte, and no row's first is predicted"


def test_each_way_to_read_a_text_file_has_rows_of_its_own(tmp_path):
    write(tmp_path, {"a.txt": "one\ntwo\n\nsix"})
    requests = [request_for(tmp_path / "a.txt", tmp_path, txt_documents=x) for x in ("line", "paragraph", "auto")]
    expected = [["one", "two", "six"], ["one\ntwo", "six"], ["one\ntwo\n\nsix"]]
    assert [texts(all_rows(request)) for request in requests] == expected
