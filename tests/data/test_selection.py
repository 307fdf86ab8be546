"""Which files are the corpus."""

import gzip
import json
import os

import pytest

from eftdist.data.local.selection import choose_for_validation
from eftdist.data.opening import FileChoices
from eftdist.errors import BadInput
from tests.data.helpers import Heard, read, request_for, write, zipped

# A name that starts with + is validated on, and one with - is left out.
LAYOUTS = [
    "harbour.txt nuclear-test-ban.txt trains.txt val-kilmer.txt valid-arguments.txt web-dev-tips.txt night-train.txt",
    "night-train.txt val-kilmer.txt crash-test.txt",
    "dev.to-articles.jsonl",
    "train.jsonl -eval.jsonl -holdout.jsonl -testset.jsonl",
    "data.jsonl -LICENSE-CC-BY.txt -README_en.txt -SHA256SUMS.txt -LICENSE -dataset_info.json -readme.zh-CN.md",
    "license-to-kill.txt notice-of-eviction.txt requirements-engineering.md readme-driven.md license.csv",
    "a.md b.md -requirements.txt -README.md -CHANGELOG.md -picture.png",
    "training.md testing.md evaluation.md api/validation.md dev/setup.md",
    "c4-train.00000-of-01024.json +c4-validation.00000-of-00008.json",
    "part-0.jsonl +c4-validation.00000-of-00008.json",
    "data/train-00000-of-00001-9f2c.parquet +data/validation-00000-of-00001-77ab.parquet",
    "wiki.train.txt +wiki.valid.txt -wiki.test.txt",
    "TinyStoriesV2-train.txt +TinyStoriesV2-valid.txt",
    "train/val-kilmer.txt train/a.txt +dev/a.txt -test/a.txt",
    "en/train/0.txt +en/val/0.txt de/train/0.txt +de/val/0.txt",
    "Train_1.csv Train_2.csv +val_small.csv -test_seen.csv",
    "a.jsonl b.jsonl +validation.jsonl -test.jsonl",
    "train.txt +val.txt -all.txt",
    "train.txt harbour.txt ships.txt",
    "test.txt",
    "c4-validation.00000-of-00008.json c4-validation.00001-of-00008.json",
]


def roles(tmp_path, data, **changes):
    """Each file's name, marked as in LAYOUTS."""
    marks = {"train": "", "validation": "+", "left out": "-"}
    listing = json.loads(json.dumps(FileChoices.of(request_for(data, tmp_path / "cache", **changes)).roles()))
    assert all(entry["reason"] for entry in listing)
    return sorted(marks[entry["role"]] + os.path.relpath(entry["path"], tmp_path) for entry in listing)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_its_glob_and_its_archive_give_each_file_the_same_role(tmp_path, layout):
    names, folder = layout.split(), tmp_path / "validation-study"
    files = {name.lstrip("+-"): name for name in names}
    write(folder, files | {"._hidden.txt": "x", ".git/a.txt": "x"})
    write(tmp_path, {"test.zip": zipped({f"corpus/{name}": text for name, text in files.items()})})
    assert roles(folder, folder) == roles(folder, folder / "**/*") == sorted(names)
    assert roles(tmp_path / "test.zip/corpus", tmp_path / "test.zip") == sorted(names)


@pytest.mark.parametrize("name", ["validation.txt", "test.txt", "README.md", "LICENSE.txt"])
def test_a_file_that_is_named_is_used_as_named(tmp_path, name):
    write(tmp_path, {name: "text", "train.txt": "other"})
    assert read(tmp_path / name) == ["text"]
    assert roles(tmp_path, tmp_path, val_data=str(tmp_path / name)) == [f"+{name}", "train.txt"]


def test_val_data_replaces_a_folders_own_and_scoring_takes_the_held_back_split(tmp_path):
    write(tmp_path, {name: name for name in ("a/train.txt", "a/val.txt", "b/train.txt", "b/test.txt")})
    expected = ["+b/test.txt", "-a/val.txt", "-b/train.txt", "a/train.txt"]
    assert roles(tmp_path, tmp_path / "a", val_data=str(tmp_path / "b")) == expected
    assert [each.role for each in choose_for_validation(str(tmp_path / "a"))] == ["left out", "validation"]


def test_a_file_reached_twice_is_read_once(tmp_path):
    files = {"a.txt": "one", "a.txt.gz": gzip.compress(b"one"), "b.txt": ("link", "a.txt"), "in/up": ("link", "..")}
    files |= {"in/c.txt": "two", "in.zip": zipped({"c.txt": "two", "d.txt": "three"}), "same": ("link", "in")}
    write(tmp_path, files | {"e.txt": "four", "e.txt.gz": gzip.compress(b"five")})
    os.link(tmp_path / "e.txt", tmp_path / "f.txt")
    assert read(tmp_path) == ["one", "four", "five", "two", "three"]
    assert read(tmp_path / "a.txt*") == ["one"]


def test_another_way_to_a_validation_file_is_not_trained_on(tmp_path):
    write(tmp_path, {"a.txt": "one", "b.txt": "two", "val.txt": ("link", "b.txt"), "val.txt.gz": gzip.compress(b"two")})
    assert roles(tmp_path, tmp_path) == ["+val.txt", "-b.txt", "-val.txt.gz", "a.txt"]


def test_the_user_hears_of_every_file_with_counts(tmp_path):
    files = {f"{index}.txt": "ten bytes." for index in range(5)} | {"val.txt": "x", "test.txt": "x", "README.md": "x"}
    heard = Heard()
    read(write(tmp_path / "c", files | {"empty.txt": "", "a.png": "x", "news_val.txt": "ten bytes."}), reporter=heard)
    assert heard.notes == [
        "Training on 6 files (60 B): c/0.txt, c/1.txt, c/2.txt and 3 more.",
        "Validating on 1 file (1 B): c/val.txt.",
        "Leaving out 1 file (paperwork): c/README.md.",
        "Leaving out 1 file (named as test data): c/test.txt.",
    ]
    assert heard.warnings == [
        "leaving out 1 file (of unknown format): c/a.png",
        "leaving out 1 file (empty): c/empty.txt",
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"train.txt": "", "val.txt": "x"}, r"train\.txt is empty"),
        ({"test.txt": "x", "val.txt": "x"}, "only validation and test files"),
        ({"README.md": "x"}, "no file .* but for paperwork"),
        ({"a.txt": "x", "b.txt": ("link", "gone")}, r"b\.txt is missing"),
    ],
)
def test_a_folder_without_its_training_text_is_refused(tmp_path, files, cause):
    with pytest.raises(BadInput, match=cause):
        read(write(tmp_path, files))
