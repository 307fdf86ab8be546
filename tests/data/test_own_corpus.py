"""What happens to a corpus of one's own between its files and the rows."""

import json
import sys
from dataclasses import replace

import pytest
import tokenizers

from eftdist.data.cache import prepare
from eftdist.data.rows import Rows
from eftdist.data.tokenizer import Tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from tests.data.helpers import Heard, listed, read, request_for, write
from tests.data.test_tokenizer import trained

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def test_zstd_with_a_long_window_is_read_and_a_cut_one_is_refused(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})  # as `zstd --long=31`
    frame = compressor.compress(b'{"text": "one"}\n') + compressor.flush()
    write(tmp_path, {"a.jsonl.zst": frame * 2, "cut.jsonl.zst": frame + frame[:-4], "bad.jsonl.zst": b"no zstd"})
    assert read(tmp_path / "a.jsonl.zst") == ["one", "one"]
    for name in ("cut", "bad"):
        with pytest.raises(BadInput, match=rf"{name}\.jsonl\.zst: "):
            read(tmp_path / f"{name}.jsonl.zst")


@pytest.fixture
def with_start(tmp_path):
    trained("byte-level").save(tmp_path)
    write(tmp_path, {"a.txt": "held out\n<s>the object\nthe object\n"})
    return request_for(tmp_path / "a.txt", tmp_path / "cache", tokenizer=str(tmp_path))


def test_a_text_that_spells_the_start_token_gets_one_except_in_an_earlier_run(with_start):
    old, new = (listed(Rows(prepare(replace(with_start, reading=n), Reporter()), "train", 2)) for n in (2, 3))
    assert new == [old[1], old[1]] and old[0] == [0, *old[1]] and old[1].count(0) == 1


def test_a_folder_that_the_last_release_prepared_is_extended_by_its_rules(with_start, tmp_path):
    prepare(replace(with_start, reading=2, train_rows=1), Reporter(), tmp_path / "tokens")
    first, second = listed(Rows(prepare(with_start, Reporter(), tmp_path / "tokens"), "train", 2))
    assert first == [0, *second]


def test_a_saved_tokenizer_names_its_start_token(tmp_path):
    trained("byte-level").save(tmp_path)
    assert json.loads((tmp_path / "tokenizer_config.json").read_text())["bos_token"] == "<s>"
    assert saved_tokenizer(tmp_path).files() == trained("byte-level").files()


@pytest.mark.parametrize(
    ("names", "readmes_count"),
    [
        ("a/README.md b/README.md", True),
        ("README.md a/README.md b/README.md b/guide.md LICENSE.txt", True),
        ("README.md a/README.md b/README.md index.json", True),
        ("README.md README_zh.md guide.md", False),
        ("README.md en/README.md en/data.txt de/README.md de/data.txt", False),
    ],
)
def test_readmes_are_the_corpus_only_where_they_are_most_of_it(tmp_path, names, readmes_count):
    write(tmp_path, {name: json.dumps(name) for name in names.split()})
    assert any("README" in text for text in read(tmp_path)) == readmes_count


def test_an_earlier_run_still_leaves_readmes_out(tmp_path):
    write(tmp_path, {"a/README.md": "a", "b/README.md": "b", "guide.md": "guide"})
    assert read(tmp_path, reading=2) == ["guide"]


def warnings_of(tmp_path, text, **changes):
    write(tmp_path / "notes", {f"{number}.md": f"{number} {text}" for number in range(10)})
    prepare(request_for(tmp_path / "notes", tmp_path / "cache", **changes), heard := Heard())
    return " ".join(heard.warnings)


def test_cut_documents_are_warned_of(tmp_path):
    assert "9 of 9 documents in" in warnings_of(tmp_path, "word " * 9)
    assert not warnings_of(tmp_path, "word " * 9, pack=True) and not warnings_of(tmp_path, "thirteen long")


def test_unknown_tokens_and_lost_line_breaks_are_warned_of(tmp_path):
    words = ["</s>", "<unk>", "word", *"0123456789"]
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    Tokenizer(pipeline, "</s>").save(tmp_path)
    assert not warnings_of(tmp_path, "word word", tokenizer=str(tmp_path))
    heard = warnings_of(tmp_path, "word\n{", tokenizer=str(tmp_path))
    assert "25.0% of the tokens" in heard and "drops the line breaks" in heard
