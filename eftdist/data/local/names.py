"""What a file's name says that it is for. A word in a title says nothing: `val-kilmer.txt` is an article."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from eftdist.data.local.files import is_archive
from eftdist.data.reading.formats import format_suffix, is_compressed

# The words that `datasets` knows, and "holdout".
_SPLITS = {
    "train": "training|train",
    "validation": "validation|valid|val|dev",
    "test": "testing|test|evaluation|eval|hold[-_ ]?out|held[-_ ]?out",
}
_ANY_SPLIT = "|".join(f"(?P<{split}>{words})" for split, words in _SPLITS.items())
_WORD = re.compile(rf"(?<![a-z])(?:{_ANY_SPLIT})(?:[-_ ]?(?:set|split|data))?(?![a-z])")
_NUMBERING = re.compile(r"\d{5}-of-\d{5}.*|\d+")
_SHARDED = re.compile(r"[-_. ]\d{5}-of-\d{5}")
# These mean a split even with no `train` beside them. A lone `dev` or `evaluation` is as likely a topic.
_UNMISTAKABLE = re.compile(r"val|test(?!ing)|h[oe]ld")

_LANGUAGE = r"(?:ar|cn|cs|de|en|es|fa|fr|hi|id|it|ja|jp|ko|nl|pl|pt|ru|sv|th|tr|uk|vi|zh)(?:[-_][a-z]{2,4})?"
_LICENCES = r"(?:cc|cc0|mit|apache|[al]?gpl|bsd|mpl|odc|odbl|data|code|model)(?![a-z]).*"
_PAPER = re.compile(
    rf"(?:readme|licen[cs]es?|copying|notices?)(?:[-_. ](?:{_LANGUAGE}|{_LICENCES}))?"
    r"|(?:md5|sha\d*|b2|check)[-_]?sums?|.*\.(?:md5|sha\d+)|requirements(?:[-_](?:dev|test|docs))?"
    r"|changelog|contributing|code_of_conduct|citation|authors|copyright|manifest|data(?:set)?[-_]?(?:card|sheet)",
    re.I,
)
_SHOUTED_PAPER = re.compile(r"README(?![A-Za-z]).*")
_METADATA = re.compile(r"dataset[-_](?:infos?|dict|metadata)|croissant|config|manifest", re.I)


def _stem(name: PurePath) -> str:
    return PurePath(name.stem if is_compressed(name) else name.name).stem


def is_paperwork(name: PurePath) -> bool:
    if format_suffix(name) == ".json":
        return bool(_METADATA.fullmatch(_stem(name)))
    if format_suffix(name) in (".txt", ".md", ".markdown"):
        return bool(_PAPER.fullmatch(_stem(name)) or _SHOUTED_PAPER.fullmatch(_stem(name)))
    return not format_suffix(name) and (name.name == "_SUCCESS" or bool(_PAPER.fullmatch(name.stem)))


def readme_corpus(names: list[PurePath]) -> set[PurePath]:
    """Gives the readmes, if they are themselves the corpus: when they lie in several folders, and in more than twice
    as many as there are data files other than Markdown. A data set's own readmes are far fewer."""
    readmes = {
        name for name in names if is_paperwork(name) and format_suffix(name) and name.name.lower().startswith("readme")
    }
    data_files = sum(format_suffix(name) not in ("", ".md", ".markdown") and not is_paperwork(name) for name in names)
    return readmes if len({name.parent for name in readmes}) > max(1, 2 * data_files) else set()


@dataclass(frozen=True)
class _Mention:
    """A split's name, such as `val`, in one component of a path."""

    split: str
    frame: tuple[str, ...]  # the folders above, and what stands before and after the word but for numbers
    bare: bool  # nothing but numbers stands beside it
    certain: bool  # it needs no training files beside it to mean a split


def _mentions(name: PurePath) -> list[_Mention]:
    steps = [PurePath(step).stem if is_archive(PurePath(step)) else step for step in name.parent.parts]
    if format_suffix(name) not in (".md", ".markdown"):  # `training.md` and `testing.md` are pages
        steps.append(_stem(name))
    mentions = []
    for depth, step in enumerate(step.lower() for step in steps):
        for word in _WORD.finditer(step):
            around = [_NUMBERING.sub("", text).strip("-_. ") for text in (step[: word.start()], step[word.end() :])]
            on_top = all(is_archive(PurePath(above)) or above == "data" for above in name.parts[:depth])
            bare = not any(around)
            certain = bool(_SHARDED.match(step, word.end()) or (bare and on_top and _UNMISTAKABLE.match(word[0])))
            mentions.append(_Mention(str(word.lastgroup), (*steps[:depth], *around), bare, certain))
    return mentions


def splits_of(names: list[PurePath]) -> list[str | None]:
    """Gives each file's split, or None if the layout gives it none. `names` are relative to the given folder."""
    mentions = [_mentions(name) for name in names]
    framed = defaultdict(set)
    for mention in (mention for each in mentions for mention in each):
        framed[mention.frame].add(mention.split)

    def plain(mention: _Mention) -> bool:
        """Whether the word clearly names a split, as `wiki.valid` does beside `wiki.train`."""
        beside = framed[mention.frame]
        return mention.certain or ("train" in beside and (len(beside) > 1 or mention.bare))

    def split(mentions: list[_Mention]) -> str | None:
        """`train/val.txt` beside `train/train.txt` is for validation."""
        held_back = (mention.split for mention in mentions if mention.split != "train")
        return next(held_back, "train") if mentions else None

    splits = [split([mention for mention in each if plain(mention)]) for each in mentions]
    if "train" in splits and all(mentions):  # every file names a split, as `val_small` does beside `train`
        return [known or split(each) for known, each in zip(splits, mentions, strict=True)]
    return splits
