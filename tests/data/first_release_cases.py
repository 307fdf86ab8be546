"""Corpora whose rows under the first release are recorded in first_release.json. Add to both; change neither."""

import bz2
import json


def lines(word, form="%s"):
    return "".join(form % f"{word} number {index}" + "\n" for index in range(25))


def named(*names):
    return {name: lines(name) for name in names}


RECORDS = '{"text": "%s", "score": NaN}'
# The files, --data, and --val-data.
CASES = {
    "plain text": (named("a.txt", "b/c.txt", "README.txt"), ".", None),
    "splits": ({name: lines(name, RECORDS) for name in ("train.jsonl", "val.json", "test.jsonl")}, ".", None),
    "articles": (named("harbour.txt", "nuclear-test-ban.txt", "val-kilmer.txt", "web-dev-tips.txt"), ".", None),
    "held-out names": (named("train.txt", "eval.txt", "holdout.txt", "testset.txt"), "*.txt", None),
    "test and valid": (named("test.txt", "valid.txt"), ".", None),
    "paperwork": (named("data.txt", "LICENSE-CC-BY.txt", "README_en.txt", "notice.txt", "license/a.txt"), "*", None),
    "new formats": (named("a.txt", "b.md", "c.txt.xz", "d.zip", "e.feather"), ".", None),
    "twice": (
        named("a.txt") | {"a.txt.bz2": bz2.compress(lines("a.txt").encode()), "b.txt": ("link", "a.txt")},
        ".",
        None,
    ),
    "loop": (named("a.txt") | {"up": ("link", ".")}, ".", None),
    "pointer": (named("a.txt") | {"b.txt": "version https://git-lfs.github.com/spec/v1\nsize 12\n"}, ".", None),
    "open quote": ({"a.tsv": "id\ttext\n" + lines("a", "1\t%s") + '1\t"open\n2\tand\n3\tshut"\n'}, "a.tsv", None),
    "joined tables": ({"a.csv": ("id; text\n" + lines("a", "1; %s")) * 2}, ".", None),
    "val-data": (named("a/x.txt", "a/dev.txt", "b/train.txt", "b/test.txt"), "a", "b"),
    "val-data inside": (named("a.txt", "b.txt"), ".", "b.txt"),
    "loose array": ({"a.json": "[" + lines("a", RECORDS + ",") + r'"\ude00 half \ud83d\u00e9",]'}, ".", None),
    "loose lines": ({"a.jsonl": lines("a", RECORDS) + '"x y"\ufeff' + json.dumps({"text": "z"}, indent=1)}, ".", None),
}
