"""What a run asks of its data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eftdist")


@dataclass(frozen=True)
class DataRequest:
    data: Sequence[str]
    tokenizer: str
    seq_len: int
    pack: bool
    eval_rows: int
    val_data: Sequence[str] = ()
    text_column: str = "text"
    txt_documents: str = "auto"
    chat_template: str | None = None  # in place of the tokenizer's own
    commits: Mapping[str, str] = field(default_factory=dict)  # of the data sets on the hub, once a run has begun
    may_cut_chats: bool = True  # the user has chosen `seq_len`
    cache_dir: Path = field(default_factory=default_cache_dir)
    cache_size: int = 8 * 10**9  # bytes
