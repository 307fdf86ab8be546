"""What counts as a document, in a record of any source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import compress
from typing import Any

import numpy as np

from eftdist.data.chat_rows import (
    CHAT_COLUMNS,
    TURN_COLUMNS,
    Chat,
    has_chat_columns,
    holds_messages,
    plain_name,
    read_chat,
)

MAX_DOCUMENT = 2**24  # characters or ids
TOO_LONG = f"a document is longer than the limit of {MAX_DOCUMENT:,} characters"

# Beside a column of ids, these columns tell the text from the padding, and say what counts in the loss.
_ATTENTION_MASK = "attention_mask"
_LABELS = "labels"
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
ID_EXTRAS = (_ATTENTION_MASK, _LABELS, *_LOSS_MASKS)


@dataclass(frozen=True)
class Stretch:
    """A part of a long text. Only the first part gets a start token, and only the last part gets the end token."""

    text: str
    is_first: bool
    is_last: bool

    def __len__(self) -> int:
        return len(self.text)


@dataclass(frozen=True)
class TokenIds:
    """Text that was tokenized elsewhere."""

    ids: list[int]
    ignored: np.ndarray  # [len(ids)] of uint8: 1 where the loss leaves the token out

    def __len__(self) -> int:
        return len(self.ids)


Document = str | Stretch | TokenIds | Chat


def document_hash(document: Document) -> int:
    """Gives 64 bits that all copies of a document share."""
    if isinstance(document, Chat):  # whatever tools, weights and call ids come with them, these are the same words
        turns = []
        for message in document.messages:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            turns.append((message["role"], message["content"], calls))
        text = repr(turns)
    elif isinstance(document, TokenIds):
        text = repr(document.ids)
    elif isinstance(document, Stretch):
        text = document.text.strip()
    else:
        text = document.strip()
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def _find_column(columns: Sequence[str], wanted: str) -> str | None:
    """Gives None for chat data that lacks the column, unless the user has named a column of their own."""
    matches = [name for name in columns if name == wanted]
    if not matches:
        matches = [name for name in columns if plain_name(name) == wanted.casefold()]
    if len(matches) == 1:
        return matches[0]
    if not matches and wanted in ("text", "messages") and has_chat_columns(columns):
        return None
    listed = ", ".join(repr(name[:40]) for name in columns[:20]) or "none"
    problem = "several columns" if matches else "no column"
    raise ValueError(f"{problem} named {wanted!r}; the columns are {listed}. Choose one with --text-column.")


def used_columns(columns: Sequence[str], wanted: str) -> list[str]:
    """Gives the columns of a table that `document` looks at."""
    found = _find_column(columns, wanted)
    return [name for name in columns if name == found or name in ID_EXTRAS or plain_name(name) in CHAT_COLUMNS]


def _token_ids(ids: list[Any], row: Mapping[str, Any]) -> TokenIds | None:
    if set(map(type, ids)) - {int}:
        raise ValueError("the text is a list, and not one of token ids or of messages")
    for name in (_ATTENTION_MASK, *_LOSS_MASKS):
        mask = row.get(name)
        if mask is not None and not (isinstance(mask, list) and len(mask) == len(ids)):
            raise ValueError(f"the {name} does not have one entry for each token id")
    ignored = np.zeros(len(ids), bool)
    for name in _LOSS_MASKS:
        if row.get(name):
            ignored |= np.logical_not(row[name])
    labels = row.get(_LABELS)
    if isinstance(labels, list) and len(labels) == len(ids):  # other kinds of label classify the whole text
        ignored |= np.array([label == -100 for label in labels], bool)
    is_real = row.get(_ATTENTION_MASK)
    if is_real:
        ids = list(compress(ids, is_real))
        ignored = ignored[np.array(is_real, bool)]
    if not ids:
        return None
    return TokenIds(ids, ignored.view(np.uint8))


def _content(row: Mapping[str, Any], column: str) -> Any:
    """Gives the row's text, ids or chat. Each row is judged by itself, since a file may mix layouts."""
    name = column if column in row else _find_column(list(row), column)
    if name is None:
        return read_chat(row)
    value = row[name]
    if holds_messages(value) and (isinstance(value, list) or column != "text"):
        if column == "prompt" and "completion" in row:
            return read_chat(row)
        return read_chat(row, name)
    if plain_name(column) in TURN_COLUMNS and isinstance(value, list | Mapping):
        return read_chat(row, name)
    if column in ("text", "messages") and not str(value or "").strip() and has_chat_columns(row):
        return read_chat(row)
    return value


def document(record: object, column: str) -> Document | None:
    """Gives the document in a row or a bare value, or None if the record has nothing to train on."""
    if isinstance(record, Stretch):
        return record
    row = record if isinstance(record, dict) else {column: record}
    value = _content(row, column)
    if value is None:
        return None
    if not isinstance(value, str | list | Chat):
        raise ValueError(f"the text is of type {type(value).__name__}, not a string or a list of token ids")
    if len(value) > MAX_DOCUMENT:
        raise ValueError(TOO_LONG)
    if isinstance(value, Chat):
        return value
    if isinstance(value, list):
        return _token_ids(value, row)
    if not value.strip():
        return None
    return value.encode("utf-8", "replace").decode()  # JSON can spell half a surrogate pair, which no tokenizer takes
