"""What happens to a corpus of one's own between its files and the rows."""

import json
import sys

import pytest
import tokenizers

from eftdist.data.tokenizer import Tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from tests.data.helpers import Heard, corpus_of, encode, jsonl, read, request_for, write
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


def test_a_text_that_spells_the_start_token_gets_only_one():
    spelled, plain = encode(trained("byte-level"), ["<s>the object", "the object"])
    assert spelled == plain and plain.count(0) == 1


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


def warnings_of(tmp_path, text, **changes):
    write(tmp_path / "notes", {f"{number}.md": f"{number} {text}" for number in range(10)})
    corpus_of(request_for(tmp_path / "notes", tmp_path / "cache", **changes), reporter=(heard := Heard()))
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
    write(tmp_path, {"chats.jsonl": jsonl({"prompt": str(number), "completion": "word\nword"} for number in range(9))})
    request = request_for(tmp_path / "chats.jsonl", tmp_path, tokenizer=str(tmp_path), chat_template="chatml")
    corpus_of(request, reporter=(of_chats := Heard()))
    assert any("drops the line breaks" in text for text in of_chats.warnings)
