"""Tokenizes a source once, and only as far as a run needs. The cache only grows."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from eftdist.data import hub
from eftdist.data.sources import Part, Source, find_source
from eftdist.data.store import FORMAT_VERSION, MANIFEST, Appender, Split, Store
from eftdist.data.tokenizer import Tokenizer, load_tokenizer
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.storage import digest, file_digest, require_unused

# Where a source has no validation files, every 20th of its first 200,000 documents is held out. The rule must not
# depend on the source's size, which a stream doesn't tell.
HOLD_OUT_EVERY, HOLD_OUT_AMONG = 20, 200_000
_BATCH_DOCUMENTS, _BATCH_CHARACTERS = 2048, 2**21
_COMMIT_SECONDS = 5


@dataclass(frozen=True)
class Request:
    data: str
    val_data: str | None
    text_column: str
    tokenizer: str
    seq_len: int
    pack: bool
    cache_dir: str | None
    train_rows: int
    val_rows: int


def is_prepared(data: str) -> bool:
    return Path(data, MANIFEST).is_file() and Path(data, "tokenizer.json").is_file()


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eftdist")


def _stat(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


def _still_current(store: Store, source: Source) -> bool:
    """Whether each file that the store has read from has the content that it had then."""
    for name, split in store.splits.items():
        parts = source.train if name == "train" or store.held_out else source.validation
        for index, known in split.files.items():
            path = parts[int(index)].path
            if path and known["stat"] != _stat(path) and known["sha256"] != file_digest(path):
                return False
    return True


def _unread(split: Split, parts: list[Part], held_out: bool | None) -> Iterator[str]:
    """The documents that `split` has yet to take, moving its position along. Where validation documents are held
    out, `held_out` says whether it takes those or the rest."""
    while split.part < len(parts):
        part = parts[split.part]
        if part.path and str(split.part) not in split.files:
            split.files[str(split.part)] = {"stat": _stat(part.path), "sha256": file_digest(part.path)}
        for text in islice(part.documents(), split.read_in_part, None):
            if held_out and split.read >= HOLD_OUT_AMONG:
                return
            chosen = split.read % HOLD_OUT_EVERY == 0 and split.read < HOLD_OUT_AMONG
            split.read, split.read_in_part = split.read + 1, split.read_in_part + 1
            if held_out is None or chosen == held_out:
                yield text
        split.part, split.read_in_part = split.part + 1, 0


def _grow(store: Store, name: str, rows: int, parts: list[Part], tokenizer: Tokenizer, reporter: Reporter) -> None:
    split, task = store.splits[name], f"Tokenizing {name} rows"
    unread = _unread(split, parts, name == "validation" if store.held_out else None)
    with closing(Appender(store, name)) as appender:
        committed = time.monotonic()
        while not store.covers(name, rows):
            reporter.progress(task, store.rows(name), rows)
            batch, characters = [], 0
            for text in unread:
                batch.append(text)
                characters += len(text)
                if len(batch) == min(_BATCH_DOCUMENTS, rows - store.rows(name)) or characters > _BATCH_CHARACTERS:
                    break
            else:
                split.complete = True
            # A document of one token has nothing to predict.
            documents = [ids if store.pack else ids[: store.seq_len] for ids in tokenizer.encode(batch) if len(ids) > 1]
            appender.append(documents)
            if time.monotonic() - committed > _COMMIT_SECONDS or store.covers(name, rows):
                appender.commit()
                committed = time.monotonic()
    reporter.progress(task, store.rows(name), store.rows(name))


def _fill(store: Store, source: Source, tokenizer: Tokenizer, request: Request, reporter: Reporter) -> None:
    wanted = {"validation": request.val_rows, "train": request.train_rows}
    if all(store.covers(name, rows) for name, rows in wanted.items()):
        return
    train, validation = source.train, source.validation
    if source.hub_name:
        latest = hub.latest_revision(source.hub_name)
        store.revision = store.revision or latest
        shards = hub.open_shards(source.hub_name, store.revision, request.text_column, reporter)
        train, validation = [Part(shard) for shard in shards[0]], validation or [Part(shard) for shard in shards[1]]
    store.held_out = not validation
    if not store.splits["validation"].documents:
        tokenizer.save(store.folder)
    for name, parts in (("validation", validation or train), ("train", train)):
        if not store.covers(name, wanted[name]):
            _grow(store, name, wanted[name], parts, tokenizer, reporter)


@contextmanager
def _locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            reporter.note(f"Waiting for another process that is preparing {folder}.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _open_prepared(request: Request) -> Store:
    """Read-only. One that is too short is refused, because going round it again would be another run."""
    store = Store.open(Path(request.data))
    if request.val_data:
        raise BadInput(f"{request.data} holds its own validation rows; give --val-data to `eftdist prepare`")
    for name, rows in (("train", request.train_rows), ("validation", request.val_rows)):
        if not store.covers(name, rows):
            raise BadInput(
                f"{request.data} holds {store.rows(name):,} {name} rows, and this run needs {rows:,}. "
                "Run `eftdist prepare` on it again with this run's --steps, --batch-size and --eval-rows."
            )
    return store


def prepare(request: Request, reporter: Reporter, out: Path | None = None) -> Store:
    """The store that holds the rows asked for, or all that the source has: in the cache, or else in `out`."""
    if is_prepared(request.data):
        if out and out.resolve() != Path(request.data).resolve():
            raise BadInput(f"{request.data} is prepared already; copy the folder")
        return _open_prepared(request)
    for_training = request.train_rows > 0
    source = find_source(request.data, request.val_data, request.text_column, reporter, for_training=for_training)
    tokenizer = load_tokenizer(request.tokenizer)
    row_format = [request.text_column, request.seq_len, request.pack]
    key = digest([FORMAT_VERSION, source.identity, tokenizer.identity(), row_format])
    if out and not (out / MANIFEST).exists() and not (out / ".lock").exists():
        require_unused(out)
    # Sources whose outlines agree may still differ further in; each gets the next folder.
    for attempt in count():
        folder = out or Path(request.cache_dir or default_cache_dir(), f"{key}-{attempt}")
        with _locked(folder, reporter):
            store = Store.open(folder) if (folder / MANIFEST).exists() else None
            if store is None or not any(split.documents for split in store.splits.values()):
                dtype = "<u2" if tokenizer.size <= 2**16 else "<u4"
                store = Store(folder, key, request.tokenizer, request.data, request.seq_len, request.pack, dtype)
            if store.key == key and _still_current(store, source):
                _fill(store, source, tokenizer, request, reporter)
                break
        if out:
            raise BadInput(f"{out} was prepared from other data, or with other settings. Choose another --out.")
    assert store is not None
    if not store.rows("validation"):
        raise BadInput(f"{request.val_data or request.data} has no text to validate on")
    if for_training and not store.rows("train"):
        raise BadInput(f"{request.data} has no text to train on, once a document is held out for validation")
    return store
