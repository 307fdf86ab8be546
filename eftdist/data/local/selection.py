"""Which files are trained on, which are validated on, and why the others are left out."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Literal

from eftdist.data.local.files import LocalFile, check_fetched, find_files, is_archive
from eftdist.data.local.names import is_paperwork, readme_corpus, splits_of
from eftdist.data.local.source_code import is_binary, is_source_code, is_tree_of_code
from eftdist.data.reading.formats import FORMATS, PROSE_SUFFIXES, format_suffix, is_compressed
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.units import counted, show_bytes

FileUse = Literal["train", "validation", "left out"]
_SHARD = re.compile(r"(.*?)(\d{5})-of-(\d{5})")
_EMPTY, _UNKNOWN, _NO_SPLIT = "empty", "of unknown format", "in none of the folder's splits"
_NAMED_AS = {"train": "named as training data", "validation": "named as validation data", "test": "named as test data"}


@dataclass(frozen=True)
class Choice:
    file: LocalFile
    role: FileUse
    reason: str


def _left_out(choice: Choice, reason: str) -> Choice:
    return replace(choice, role="left out", reason=reason)


def _roles(splits: Sequence[str | None], role: FileUse) -> dict[str | None, FileUse]:
    """Decides what each split is used for, when the files were given for `role`."""
    present = set(splits)
    if len(present) == 1:
        return dict.fromkeys(present, role)
    if role == "validation":
        held_back = [split for split in ("validation", "test") if split in present]
        return dict.fromkeys(held_back[:1] or present, role)
    roles: dict[str | None, FileUse] = {"train": "train", "validation": "validation"}
    # A stray file beside a set of splits is often all of them joined, or a vocabulary.
    strays = "train" in present and len(present) > 2 and 2 * splits.count(None) < len(splits)
    return roles if strays else roles | {None: "train"}


def _choose_code(files: list[LocalFile], role: FileUse) -> list[Choice]:
    """In a tree of code, `test` names no split, and a .json is configuration."""
    choices = []
    for file in files:
        is_text = is_source_code(file.name) or format_suffix(file.name) in PROSE_SUFFIXES
        if is_paperwork(file.name) and not file.name.name.lower().startswith("readme"):
            choices.append(Choice(file, "left out", "paperwork"))
        elif not is_text or not file.size or is_binary(file):
            choices.append(Choice(file, "left out", "not source code or text"))
        else:
            choices.append(Choice(file, role, "source code"))
    return choices


def _choose_data(pattern: str, corpus: list[LocalFile], is_named: bool, role: FileUse) -> list[Choice]:
    root = Path(pattern)
    if not root.is_dir():
        root = Path(os.path.commonpath([file.name.parent for file in corpus]))
    splits = [None] if is_named else splits_of([file.name.relative_to(root) for file in corpus])
    roles = _roles(splits, role)
    choices = []
    for file, split in zip(corpus, splits, strict=True):
        if split:
            reason = _NAMED_AS[split]
        elif is_named:
            reason = "given by name"
        else:
            reason = "found" if None in roles else _NO_SPLIT
        choice = Choice(file, roles.get(split, "left out"), reason)
        if choice.role != "left out":
            check_fetched(file.path)
            if not file.size:
                choice = _left_out(choice, _EMPTY)
        choices.append(choice)
    if any(choice.role == role for choice in choices):
        return choices
    empty = [choice.file.name for choice in choices if choice.reason == _EMPTY]
    if empty:
        raise BadInput(f"{empty[0]} is empty, as a failed download would be. Fetch the file again.")
    raise BadInput(f"{pattern} has only validation and test files. To train on one of them, name that file as --data.")


def _choose(pattern: str, role: FileUse) -> list[Choice]:
    files = find_files(pattern)
    is_named = [file.name for file in files] == [Path(pattern)]
    readable = [file for file in files if format_suffix(file.name)]
    code = [file for file in files if is_source_code(file.name)]
    if is_tree_of_code(code, [file for file in readable if not is_paperwork(file.name)]):
        return _choose_code(files, role)
    readmes = readme_corpus([file.name for file in files])
    corpus = [file for file in readable if is_named or file.name in readmes or not is_paperwork(file.name)]
    if not corpus:
        aside = ", but for paperwork such as a readme" if readable else ""
        raise BadInput(f"{pattern} has no file that ends in {FORMATS}{aside}")
    chosen = {choice.file.name: choice for choice in _choose_data(pattern, corpus, is_named, role)}
    for file in files:
        chosen.setdefault(file.name, Choice(file, "left out", "paperwork" if is_paperwork(file.name) else _UNKNOWN))
    return [chosen[file.name] for file in files]


def _places(file: LocalFile) -> list[Hashable]:
    """Gives keys that copies of one file share: its inode, and the path that unpacking it would give."""
    stat, name = file.path.stat(), file.path.parent.resolve() / file.path.name
    places: list[Hashable] = [(stat.st_dev, stat.st_ino, file.member and file.member.header_offset)]
    unpacked = [name]
    if file.member:
        unpacked = [folder / file.name.relative_to(file.path) for folder in (name.parent, name.with_suffix(""))]
    return places + [path.with_suffix("") if is_compressed(path) else path for path in unpacked]


def _without_repeats(choices: list[Choice]) -> list[Choice]:
    """Keeps one copy of each file, preferring a validation file to a training one, and then the uncompressed."""

    def rank(index: int) -> tuple[bool, bool, bool]:
        choice = choices[index]
        return choice.role == "train", choice.file.member is not None, is_compressed(choice.file.name)

    choices = list(choices)
    kept: dict[Hashable, list[LocalFile]] = defaultdict(list)
    for index in sorted((index for index, choice in enumerate(choices) if choice.role != "left out"), key=rank):
        file = choices[index].file
        places = _places(file)
        candidates = (other for place in places for other in kept.get(place, ()))
        twin = next((other for other in candidates if other.head(2**20) == file.head(2**20)), None)
        if twin:
            choices[index] = _left_out(choices[index], f"repeats: the same as {twin.name}")
        else:
            for place in places:
                kept[place].append(file)
    return choices


def choose_for_validation(pattern: str) -> list[Choice]:
    return _without_repeats(_choose(pattern, "validation"))


def choose_for_training(pattern: str, given_validation: Sequence[Choice] | None) -> list[Choice]:
    """Decides on every file that `pattern` reaches. `given_validation` is None unless there is --val-data."""
    choices = _choose(pattern, "train")
    validated = [choice for choice in given_validation or () if choice.role == "validation"]
    if given_validation is not None:
        replaced = "named as validation data, which --val-data replaces"
        names = {choice.file.name for choice in validated}
        choices = [choice for choice in choices if choice.file.name not in names]
        choices = [_left_out(choice, replaced) if choice.role == "validation" else choice for choice in choices]
    choices = _without_repeats([*choices, *validated])[: len(choices)]
    if not any(choice.role == "train" for choice in choices):
        raise BadInput(f"{pattern} has only validation files, which are never trained on")
    return choices


def _listed(files: list[LocalFile]) -> str:
    more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
    return ", ".join(str(_short(file)) for file in files[:3]) + more


def _short(file: LocalFile) -> PurePath:
    return PurePath(file.path.name, file.name.name) if is_archive(file.path) else PurePath(*file.name.parts[-2:])


def _warn_of_gaps(files: list[LocalFile], reporter: Reporter) -> None:
    """A prefix of the shards is a choice. A hole among them is more likely a failed download."""
    series = defaultdict(set)
    for file in files:
        match = _SHARD.match(file.name.name)
        if match:
            series[file.name.parent / match[1]].add(int(match[2]))
    for stem, numbers in series.items():
        missing = set(range(min(numbers), max(numbers))) - numbers
        if missing:
            reporter.warn(f"shard {min(missing):05} of {stem}* is missing")


def report_choices(choices: list[Choice], reporter: Reporter) -> None:
    for role, doing in (("train", "Training"), ("validation", "Validating")):
        files = [choice.file for choice in choices if choice.role == role]
        if files:
            size = show_bytes(sum(file.size for file in files))
            reporter.note(f"{doing} on {counted(len(files), 'file')} ({size}): {_listed(files)}.")
    left_out = defaultdict(list)
    for choice in choices:
        if choice.role == "left out":
            left_out[choice.reason.partition(":")[0]].append(choice.file)
    for reason, files in left_out.items():
        text = f"{counted(len(files), 'file')} ({reason}): {_listed(files)}"
        if reason in (_EMPTY, _UNKNOWN, _NO_SPLIT):
            reporter.warn(f"leaving out {text}")
        else:
            reporter.note(f"Leaving out {text}.")
    _warn_of_gaps([choice.file for choice in choices if format_suffix(choice.file.name)], reporter)
