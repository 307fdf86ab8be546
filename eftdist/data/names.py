"""What kind of source a name in `--data` stands for. No source is opened here."""

from pathlib import Path

from eftdist.data import hub
from eftdist.data.local.files import is_archive
from eftdist.data.reading.formats import format_suffix

BUILTIN = "builtin"


def is_hub_id(name: str) -> bool:
    if not hub.NAME.fullmatch(name):
        return False
    path = Path(name)
    return not (Path(path.parts[0]).exists() or format_suffix(path) or is_archive(path))


def is_c4(name: str) -> bool:
    return name == "c4" or hub.without_revision(name) == hub.C4


def is_on_hub(name: str) -> bool:
    return name == "c4" or is_hub_id(name)


def is_prepared(name: str) -> bool:
    """Any two of these files are enough, so that a half-copied folder is reported as damaged and not read as text."""
    return sum(Path(name, file).is_file() for file in ("tokens.json", "tokenizer.json", "validation.ends")) >= 2
