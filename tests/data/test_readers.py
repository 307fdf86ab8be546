import bz2
import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.data.files import find_files, split_files
from eftdist.data.readers import MAX_DOCUMENT, read_documents
from eftdist.errors import BadInput
from eftdist.reporter import Reporter

DOCUMENTS = ['He said "hi", twice; then left.', "Größe\u2028大小 🙂", "NA", "007"]
ROWS = [{"id": 1, "text": DOCUMENTS[0]}, {"text": None}, {"text": " "}]
ROWS += [{"id": "x", "text": text, "more": {"a": []}} for text in DOCUMENTS[1:]]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["id", "Text"], *[[1, row["text"]] for row in ROWS], []])
    return file.getvalue().encode("utf-8-sig")


def as_parquet():
    file = io.BytesIO()
    pq.write_table(pa.table({"text": [row["text"] for row in ROWS]}), file)
    return file.getvalue()


FILES = {
    "a.jsonl": LINES.encode(),
    "windows.JSONL": ("\n" + LINES.replace("\n", "\n\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "lines.json": LINES.strip().encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "a [1]*?::#.json.GZ": gzip.compress(LINES.encode()[:50]) + gzip.compress(LINES.encode()[50:]),
    "\udcff.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.txt": "\r\n\r\n".join(DOCUMENTS).encode("utf-8-sig"),
    "a.csv": as_csv(","),
    "semicolons.csv": as_csv(";"),
    "spaced.csv": as_csv(";").replace(b"1;", b"1; ").replace(b"id;", b"id; "),
    "a.tsv": as_csv("\t"),
    "a.parquet": as_parquet(),
}


def read(pattern):
    return [text for path in find_files(str(pattern), Reporter()).values() for text in read_documents(path, "text")]


@pytest.mark.parametrize("name", FILES, ids=ascii)
def test_every_form_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == read(tmp_path) == DOCUMENTS


def test_save_to_disk_folders(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": DOCUMENTS}) for name in ("train", "validation", "test")}
    DatasetDict(splits).save_to_disk(tmp_path)
    (tmp_path / "train/cache-1.arrow").write_bytes(b"stale")
    train, validation, test = split_files(find_files(str(tmp_path), Reporter()))
    assert [len(train), len(validation), len(test)] == [1, 1, 1]
    assert read(train[0].parent) == DOCUMENTS


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.booleans(), st.integers(65_500, 65_540))
def test_json_is_read_across_the_buffers_edge(tmp_path_factory, documents, array, padding):
    rows, path = [{"text": text} for text in documents], tmp_path_factory.getbasetemp() / "edge.json"
    path.write_text(" " * padding + (json.dumps(rows, indent=1) if array else "\n".join(map(json.dumps, rows))))
    assert read(path) == documents


DAMAGED = {
    "cut.jsonl": (LINES.encode()[:-9], "line 6: not valid JSON"),
    "broken.jsonl": (b'{"text": "a"}\n{"text" "b"}\n{"text": "c"}\n', "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS).encode()[:-1], "closing bracket"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-4], "Truncated"),
    "cut.jsonl.zst": (FILES["\udcff.jsonl.zst"][:-4], "Truncated"),
    "cut.parquet": (as_parquet()[:-4], "Parquet"),
    "cut.csv": (b'id,text\n1,"open', "line 2"),
    "ragged.csv": (b"id,text\n1,one, two\n", "line 2: it has 3 fields"),
    "other.jsonl": (b'{"text": "a"}\n{"url": "", "content": "b"}', "line 2: no column .* 'url', 'content'"),
    "other.csv": (b"id,body\n1,a", "'id', 'body'. Choose one with --text-column"),
    "list.jsonl": (b'{"text": ["a"]}', "line 1: the text is a list"),
    "latin.txt": ("Größe".encode("latin-1"), "not UTF-8"),
    "wide.txt": ("text".encode("utf-16-le"), "not UTF-8"),
    "deep.json": (b"[" * 100_000, "recursion"),
    "nothing.jsonl": (b"", "is empty"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_an_error_with_the_file_and_the_cause(tmp_path, name):
    content, cause = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "%s"), ("a.jsonl", '{"text": "%s"}')])
def test_the_limit_of_a_document(tmp_path, name, form):
    (tmp_path / name).write_text(form % ("a" * MAX_DOCUMENT))
    assert len(read(tmp_path)[0]) == MAX_DOCUMENT
    (tmp_path / name).write_text(form % ("a" * (MAX_DOCUMENT + 1)))
    with pytest.raises(BadInput, match="longer than the limit"):
        read(tmp_path)


def test_which_files_of_a_folder_are_trained_on(tmp_path):
    folder = tmp_path / "validation-study"
    names = ["c4-train.0.txt", "medieval.txt", "c4-validation.0.txt", "val/a.txt", "test.txt", "README.txt", "._a.txt"]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("text")
    for pattern in (folder, folder / "**/*.txt"):
        found = [[path.name for path in kind] for kind in split_files(find_files(str(pattern), Reporter()))]
        assert found == [["c4-train.0.txt", "medieval.txt"], ["c4-validation.0.txt", "a.txt"], ["test.txt"]]
