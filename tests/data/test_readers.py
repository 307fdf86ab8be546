import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.data.documents import MAX_DOCUMENT
from eftdist.errors import BadInput
from tests.data.helpers import read, write, zipped

DOCUMENTS = ['He said "hi", twice; then left.', "Größe\u2028大小 🙂", "NA", "007"]
ROWS = [{"id": 1, "text": DOCUMENTS[0]}, {"text": None}, {"text": " "}]
ROWS += [{"id": "x", "text": text, "more": {"a": []}} for text in DOCUMENTS[1:]]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["id", "Text"], *[[1, row["text"]] for row in ROWS], []])
    return file.getvalue().encode("utf-8-sig")


def as_parquet(save=pq.write_table, **columns):
    file = io.BytesIO()
    save(pa.table(columns or {"text": [row["text"] for row in ROWS]}), file)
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
    "titled.csv": b"Stories of 2024,\r\n,\r\n" + as_csv(",")[3:],
    "titled semicolons.csv": b"Stories, as exported\r\n" + as_csv(";")[3:],
    "a.csv": as_csv(","),
    "semicolons.csv": as_csv(";"),
    "spaced.csv": as_csv(";").replace(b"1;", b"1; ").replace(b"id;", b"id; "),
    "a.tsv": as_csv("\t"),
    "a.parquet": as_parquet(),
    "a.feather": as_parquet(pyarrow.feather.write_feather),
    "feather.arrow": as_parquet(pyarrow.feather.write_feather),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.zip": zipped({"in/a.jsonl.gz": gzip.compress(LINES.encode()), "README.md": "x", "__MACOSX/in/a.txt": "x"}),
    "parquet.ZIP": zipped({"a.parquet": as_parquet()}),
    "pretty.json": "".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "joined.jsonl": LINES.replace("null}\n", "null}").encode(),
    "marked.jsonl": LINES.replace("\n", "\n\ufeff").encode(),
    "nan.jsonl": LINES.replace('"x"', "NaN").encode(),
    "nan.json": json.dumps(ROWS).replace('"x"', "NaN").encode(),
    "gap.csv": b";;\ntext\n" + "\n".join('"' + text.replace('"', '""') + '"' for text in DOCUMENTS).encode(),
    "sep.csv": b"sep=|\r\n" + as_csv("|")[3:],
    "joined.csv": as_csv(",").replace(b"1,NA", b"id,Text\r\n1,NA"),
}


@pytest.mark.parametrize("name", FILES, ids=ascii)
def test_every_form_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == read(tmp_path) == DOCUMENTS


def test_save_to_disk_folders(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {name: Dataset.from_dict({"text": DOCUMENTS}) for name in ("train", "validation", "test")}
    DatasetDict(splits).save_to_disk(tmp_path)
    (tmp_path / "train/cache-1.arrow").write_bytes(b"stale")
    assert read(tmp_path) == read(tmp_path / "test") == DOCUMENTS


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.booleans(), st.sampled_from([0, 4090]))
def test_json_gives_back_what_was_written_after_any_white_space(tmp_path_factory, documents, array, padding):
    rows, path = [{"text": text} for text in documents], tmp_path_factory.getbasetemp() / "edge.json"
    path.write_text(" " * padding + (json.dumps(rows) if array else "\n".join(map(json.dumps, rows))))
    assert read(path) == documents


DAMAGED = {
    "cut.jsonl": (LINES.encode()[:-9], "line 6: not valid JSON"),
    "broken.jsonl": (b'{"text": "a"}\n{"text" "b"}\n{"text": "c"}\n', "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS).encode()[:-1], "line 1: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-4], "ended before"),
    "cut.jsonl.zst": (FILES["\udcff.jsonl.zst"][:-4], "ended before"),
    "cut.parquet": (as_parquet()[:-4], "Parquet"),
    "cut.csv": (b'id,text\n1,"open', "line 2"),
    "ragged.csv": (b"id,text\n1,one, two\n", "line 2: the row has 3 fields"),
    "other.jsonl": (b'{"text": "a"}\n{"url": "", "content": "b"}', "line 2: no column .* 'url', 'content'"),
    "other.csv": (b"id,body\n1,a", "'id', 'body'. Choose one with --text-column"),
    "list.jsonl": (b'{"text": ["a"]}', "line 1: the text is a list"),
    "latin.txt": ("Größe".encode("latin-1"), "not UTF-8"),
    "wide.txt": ("text".encode("utf-16-le"), "not UTF-8"),
    "deep.json": (b"[" * 100_000, "recursion"),
    "broken.json": (b'[\n"a",\n"b",\nc\n]', "line 4: not valid JSON"),
    "two.json": (b'["a"]\n["b"]', "more follows the array"),
    "latin.json": (b"[\n" + b'"a",\n' * 9000 + '"Größe"]'.encode("latin-1"), "not UTF-8"),
    "cut.txt.xz": (lzma.compress(b"text")[:-4], "ended before"),
    "cut.zip": (zipped({"a.txt": "text"})[:-30], "not a zip file"),
    "cut.feather": (FILES["a.feather"][:-4], "Arrow"),
    "notepad.txt": ("text".encode("utf-16"), "not UTF-8.*iconv"),
    "excel.csv": ("id,text\n1,a".encode("utf-16"), 'not UTF-8.*"CSV UTF-8"'),
    "wide.jsonl": (LINES.encode("utf-16-be", "replace")[:40], "not UTF-8.*iconv"),
    "spelled.csv": (b"id,type,body\n1,text,a\n2,image,b", "the columns are 'id', 'type', 'body'"),
    "open.tsv": (
        b'id\ttext\n1\t"An opening\n2\tsecond\n3\ta pipe of 12"\n4\tlast\n',
        "line 4: the line closes a quote",
    ),
    "lfs.parquet": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"),
    "lfs.zip": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"),
    "nothing.jsonl": (b"", "is empty"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_an_error_with_the_file_and_the_cause(tmp_path, name):
    content, cause = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        read(tmp_path)


def test_the_limit_of_a_document(tmp_path):
    name, form = "a.jsonl", '{"text": "%s"}'
    (tmp_path / name).write_text(form % ("a" * MAX_DOCUMENT))
    assert len(read(tmp_path)[0]) == MAX_DOCUMENT
    (tmp_path / name).write_text(form % ("a" * (MAX_DOCUMENT + 1)))
    with pytest.raises(BadInput, match="longer than the limit"):
        read(tmp_path)


@pytest.mark.parametrize(
    "documents",
    [['"Hello," he said.', "plain"], ["plain", '"Never closed', "a, b"], ['a pipe of 12"', '"Yes," and', '"No."']],
)
@pytest.mark.parametrize(("header", "cell"), [("id\ttext", "1\t"), ("text", "")])
def test_a_tsv_written_without_quoting_keeps_its_quotes(tmp_path, documents, header, cell):
    write(tmp_path, {"a.tsv": "\n".join([header, *(cell + text for text in documents)])})
    assert read(tmp_path) == documents


@given(st.lists(st.text('ab ",;\n', min_size=1).filter(str.strip), min_size=1), st.sampled_from(["csv", "tsv"]))
def test_a_quoted_table_gives_back_what_was_written(tmp_path_factory, documents, suffix):
    path = tmp_path_factory.getbasetemp() / f"quoted.{suffix}"
    with path.open("w", newline="") as file:
        rows = [["id", "text", "score"], *([1, text, 2] for text in documents)]
        csv.writer(file, delimiter={"csv": ",", "tsv": "\t"}[suffix]).writerows(rows)
    assert read(path) == documents


BOOK = "A ferry left the quay at\ndawn.\n \n\nBy noon the wind had turned\nwest.\n"


@pytest.mark.parametrize(
    ("unit", "documents"),
    [
        ("line", [line for line in BOOK.split("\n") if line.strip()]),
        ("paragraph", BOOK.strip().split("\n \n\n")),
        ("file", [BOOK]),
        ("auto", [BOOK]),
    ],
)
def test_the_documents_of_a_text_file(tmp_path, unit, documents):
    write(tmp_path, {"a.txt": BOOK.replace("\n", "\r\n"), "b.md": "# Title\n\nbody\n  \n"})
    assert read(tmp_path, txt_documents=unit) == [*documents, "# Title\n\nbody\n  \n"]


IDS = {"input_ids": [[5, 6, 7], [0, 8, 9], []], "attention_mask": [[1, 1, 1], [0, 1, 1], []]}
ID_FILES = {
    "a.parquet": as_parquet(**IDS),
    "a.json": json.dumps([dict(zip(IDS, row, strict=True)) for row in zip(*IDS.values(), strict=True)]),
    "a.csv": 'input_ids,attention_mask\n"[5, 6, 7]","[1, 1, 1]"\n[0 8 9],[0 1 1]\n[],[]\n',
}


@pytest.mark.parametrize("name", ID_FILES)
def test_a_column_of_token_ids_is_read_without_its_padding(tmp_path, name):
    assert [each.ids for each in read(write(tmp_path, {name: ID_FILES[name]}), "input_ids")] == [[5, 6, 7], [8, 9]]
