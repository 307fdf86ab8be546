"""Tokenizes a source once, and only as far as a run needs. The cache only grows."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, islice
from pathlib import Path

from eftdist.data import hub
from eftdist.data.chat_template import with_template
from eftdist.data.coverage import warn_of_lost_text
from eftdist.data.documents import Document
from eftdist.data.encoding import Encoder
from eftdist.data.local.files import file_stat
from eftdist.data.sources import READING, Part, Source, find_source
from eftdist.data.store import MANIFEST, Appender, Store, StoredSplit, discard
from eftdist.data.tokenizer import load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput, gist
from eftdist.reporter import Reporter
from eftdist.storage import NewerFormat, digest, file_digest, require_unused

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
    txt_documents: str = "line"
    reading: int = READING  # lower for a run that an earlier release began
    chat_template: str | None = None  # in place of the tokenizer's own


def is_prepared(data: str) -> bool:
    """Any two of its files are enough, so that a half-copied folder is reported as damaged and not read as text."""
    return sum(Path(data, name).is_file() for name in (MANIFEST, "tokenizer.json", "validation.ends")) >= 2


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "eftdist")


@lru_cache(1)
def _file_hash(path: Path, *stat: int) -> str:
    """Hashes a file. The last hash is cached, since each member of an archive asks for the archive's in turn."""
    try:
        return file_digest(path)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def _still_current(store: Store, source: Source) -> bool:
    """Whether each file that the store has read from has the content that it had then."""
    for name, split in store.splits.items():
        parts = source.train if name == "train" or store.held_out else source.validation
        for index, known in split.files.items():
            path = parts[int(index)].path
            if path and known["stat"] != (stat := file_stat(path)) and known["sha256"] != _file_hash(path, *stat):
                return False
    return True


def _unread(split: StoredSplit, parts: list[Part], held_out: bool | None, vocabulary: int) -> Iterator[Document]:
    """Yields the documents that `split` has yet to take, and advances its position. If validation documents are held
    out of the training files, `held_out` says whether to yield those or the rest."""
    while split.part < len(parts):
        part = parts[split.part]
        if part.path and str(split.part) not in split.files:
            stat = file_stat(part.path)
            split.files[str(split.part)] = {"stat": stat, "sha256": _file_hash(part.path, *stat)}
        for text in islice(part.documents(), split.read_in_part, None):
            if held_out and split.read >= HOLD_OUT_AMONG:
                return
            if isinstance(text, list) and (wrong := [each for each in text if not 0 <= each < vocabulary]):
                raise BadInput(
                    f"{part.name}: document {split.read_in_part + 1:,} has the token id {wrong[0]}, and the "
                    f"tokenizer's ids end at {vocabulary - 1}. Give the --tokenizer that made these ids."
                )
            chosen = split.read % HOLD_OUT_EVERY == 0 and split.read < HOLD_OUT_AMONG
            split.read, split.read_in_part = split.read + 1, split.read_in_part + 1
            if held_out is None or chosen == held_out:
                yield text
        split.part, split.read_in_part = split.part + 1, 0


def _grow(store: Store, name: str, rows: int, parts: list[Part], encoder: Encoder, reporter: Reporter) -> None:
    split, task = store.splits[name], f"Tokenizing {name} rows"
    unread = _unread(split, parts, name == "validation" if store.held_out else None, encoder.tokenizer.size)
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
            appender.append(*encoder.encode(batch, store, split))
            if time.monotonic() - committed > _COMMIT_SECONDS or store.covers(name, rows):
                appender.commit()
                committed = time.monotonic()
    reporter.progress(task, store.rows(name), store.rows(name))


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


def _find(request: Request, reporter: Reporter) -> Source:
    return find_source(
        request.data,
        request.val_data,
        request.text_column,
        reporter,
        for_training=request.train_rows > 0,
        txt_documents=request.txt_documents,
        reading=request.reading,
    )


def describe_source(request: Request, reporter: Reporter) -> None:
    """Says which files would be read, and refuses what `prepare` would, short of reading them."""
    if not is_prepared(request.data):
        _find(request, reporter)


def file_roles(request: Request) -> list[dict[str, str]]:
    """Lists each local file that the request reaches, with its `path`, its `role` (train, validation or left out)
    and the `reason`. A prepared folder has none."""
    choices = [] if is_prepared(request.data) else _find(request, Reporter()).files
    return [{"path": str(choice.file.name), "role": choice.role, "reason": choice.reason} for choice in choices]


class Prepared:
    """A prepared folder, which is only read."""

    def __init__(self, request: Request) -> None:
        self.request, self._store = request, Store.open(Path(request.data))
        if request.val_data:
            raise BadInput(f"{request.data} holds its own validation rows; give --val-data to `eftdist prepare`")
        self.tokenizer = saved_tokenizer(self._store.folder)
        self.seq_len, self.pack = self._store.seq_len, self._store.pack
        asked = with_template(self.tokenizer, request.chat_template)
        other_chats = self._store.chat_template and asked.chat_template != self.tokenizer.chat_template
        if other_chats or asked.size > self.tokenizer.size:
            raise BadInput(f"{request.data} was not prepared with this --chat-template; give it to `eftdist prepare`")
        self.tokenizer = asked

    def has_line_breaks(self) -> bool:
        return False  # it was warned of when the folder was prepared

    def can_cover(self, train_rows: int) -> bool:
        return self._store.covers("train", train_rows)

    def store(self, train_rows: int) -> Store:
        """Refuses a folder with too few rows, because repeating them would give another result than its source does."""
        wanted = {"train": train_rows, "validation": self.request.val_rows}
        for name, rows in wanted.items():
            if not self._store.covers(name, rows):
                raise BadInput(
                    f"{self.request.data} holds {self._store.rows(name):,} {name} rows, and this run needs {rows:,}. "
                    "Extend it by the `eftdist prepare` that made it, with its source as --data and this folder as "
                    "--out, and with this run's --steps, --batch-size and --eval-rows."
                )
        self._store.check(wanted)
        return self._store


class Cached:
    """A source whose files are found and whose tokenizer is loaded. Its tokens go to the cache, or else to `out`."""

    def __init__(self, request: Request, reporter: Reporter, out: Path | None = None) -> None:
        self.request, self._reporter, self._out = request, reporter, out
        self._source = _find(request, reporter)
        self.tokenizer = with_template(load_tokenizer(request.tokenizer, reporter), request.chat_template)
        self._encoder = Encoder(self.tokenizer, request.reading)
        self.seq_len, self.pack = request.seq_len, request.pack
        row_format = [request.text_column, request.seq_len, request.pack, *self._encoder.options]
        self.key = digest([1, self._source.identity, self.tokenizer.identity(), row_format])

    def has_line_breaks(self) -> bool:
        """Looks at the first documents of local files. A hub is not asked, since a warm run needs no network."""
        for part in (self._source.train or self._source.validation)[:1]:
            with suppress(BadInput):  # a fault past the rows that the run needs is not the run's concern
                return any(isinstance(text, str) and "\n" in text.strip() for text in islice(part.documents(), 20))
        return False

    def can_cover(self, train_rows: int) -> bool:
        return True

    def store(self, train_rows: int) -> Store:
        """Tokenizes as many rows as are asked for, or all that the source has."""
        request, out = self.request, self._out
        cache = Path(request.cache_dir or default_cache_dir())
        if out and not (out / MANIFEST).exists() and not (out / ".lock").exists():
            require_unused(out)
        wanted = {"validation": request.val_rows, "train": train_rows}
        try:
            # Sources with the same sizes and first megabyte may still differ further in; each gets the next folder.
            folders = [out] if out else (cache / f"{self.key}-{attempt}" for attempt in count())
            store = next(filter(None, (self._fill(folder, wanted) for folder in folders)), None)
        except OSError as error:
            raise BadInput(
                f"cannot write tokens to {out or cache}: {error.strerror or gist(error)}. "
                f"Choose another folder with {'--out' if out else '--cache-dir'}."
            ) from error
        if store is None:
            raise BadInput(
                f"{out} was prepared from other data, with other settings, or by a release that read these files by "
                "other rules. Choose another --out."
            )
        self._refuse_if_empty(store, train_rows)
        return store

    def _refuse_if_empty(self, store: Store, train_rows: int) -> None:
        request, split = self.request, store.splits["validation"]
        hint = ". Chats count only if the assistant answers within --seq-len." * bool(store.chat_template)
        # Packed rows may all end before the first answer.
        prompts_only = split.masked and store.arrays("validation")[2][1 : request.val_rows * store.seq_len].all()
        if not store.rows("validation") or prompts_only:
            raise BadInput(f"{request.val_data or request.data} has no text to validate on{hint}")
        if train_rows and not store.rows("train"):
            held_out = ", once a document is held out for validation" if store.held_out else ""
            raise BadInput(f"{request.data} has no text to train on{held_out}{hint}")

    def _new(self, folder: Path, revision: str | None = None) -> Store:
        discard(folder)
        request, dtype = self.request, "<u2" if self.tokenizer.size <= 2**16 else "<u4"
        return Store(folder, self.key, request.tokenizer, request.data, self.seq_len, self.pack, dtype, revision)

    def _open(self, folder: Path, wanted: dict[str, int]) -> Store | None:
        """Gives None if the folder holds another source. Damaged tokens are made again, from the same revision."""
        if not (folder / MANIFEST).exists():
            return self._new(folder)
        store = None
        try:
            store = Store.open(folder)
            if not any(split.documents for split in store.splits.values()):
                return self._new(folder)
            if store.key == self.key:
                store.check({name: store.rows(name) for name in wanted} if self._out else wanted)
        except BadInput as error:
            if isinstance(error, NewerFormat) or (self._out and store is None):  # not known to be of this source
                raise
            self._reporter.warn(f"the tokens in {folder} are damaged, so they are being made again")
            return self._new(folder, store.revision if store else None)
        # The template is no part of the key, since only reading a source shows whether it holds chats.
        same = store.key == self.key and store.chat_template in (None, self._encoder.template_hash)
        return store if same and _still_current(store, self._source) else None

    def _parts(self, store: Store) -> tuple[list[Part], list[Part]]:
        source = self._source
        if not source.hub_name:
            return source.train, source.validation
        store.revision = store.revision or hub.latest_revision(source.hub_name, self._reporter)
        shards = hub.open_shards(source.hub_name, store.revision, self.request.text_column, self._reporter)
        train, validation = ([Part(shard, source.hub_name) for shard in split] for split in shards)
        return train, source.validation or validation

    def _fill(self, folder: Path, wanted: dict[str, int]) -> Store | None:
        with _locked(folder, self._reporter):
            store = self._open(folder, wanted)
            if store is None:
                return None
            if not self.tokenizer.is_saved_in(folder):
                self.tokenizer.save(folder)
            if short := [name for name, rows in wanted.items() if not store.covers(name, rows)]:
                train, validation = self._parts(store)
                store.held_out = not validation
                if store.held_out and "validation" in short:
                    self._reporter.note(f"Validating on every {HOLD_OUT_EVERY}th document, which is not trained on.")
                for name in short:
                    parts = train if name == "train" else validation or train
                    _grow(store, name, wanted[name], parts, self._encoder, self._reporter)
            return store


def open_corpus(request: Request, reporter: Reporter, out: Path | None = None) -> Prepared | Cached:
    """Does the quick part of `prepare`, for a caller that checks several sources before it tokenizes any."""
    if not is_prepared(request.data):
        corpus = Cached(request, reporter, out)
        if out and (out / MANIFEST).exists() and (key := Store.open(out).key) != corpus.key:
            with suppress(BadInput):  # a folder that the last release began is extended by that release's rules
                earlier = Cached(replace(request, reading=2), Reporter(), out)
                return Cached(earlier.request, reporter, out) if earlier.key == key else corpus
        return corpus
    if out and out.resolve() != Path(request.data).resolve():
        raise BadInput(f"{request.data} is prepared already; copy the folder")
    return Prepared(request)


def prepare(request: Request, reporter: Reporter, out: Path | None = None) -> Store:
    """Gives a checked store with the rows asked for, or all that the source has. It is in `out`, or in the cache."""
    corpus = open_corpus(request, reporter, out)
    store = corpus.store(request.train_rows)
    warn_of_lost_text(request.data, store, corpus.tokenizer, corpus.has_line_breaks, reporter)
    return store
