"""A node that came by `eftdist join` has never seen its stage's first weights.

A folder with the model's config and tokenizer stands in for their source, and a record in it says what they were.
"""

import json
from pathlib import Path
from typing import Any

from eftdist.storage import write_json

_RECORD = "joined.json"


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """`record` has the stage's `start` and `origin`, and the `data` and the `position` that the project states."""
    write_json(folder / _RECORD, record)


def read_record(source: str | None) -> dict[str, Any] | None:
    """Returns None unless `source`, the value of --fork-from or --branch-from, is a stand-in."""
    if source and Path(source, _RECORD).is_file():
        return json.loads(Path(source, _RECORD).read_bytes())
    return None
