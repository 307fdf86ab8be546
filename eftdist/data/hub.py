"""The Hugging Face hub: names, quick first questions, and the files of a data set. The hub's own client retries."""

import errno
import io
import queue
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from eftdist.data.reading.formats import FORMATS, format_suffix
from eftdist.errors import BadInput, Failure, SourceUnavailable, gist
from eftdist.reporter import Reporter
from eftdist.storage import digest, write_bytes

Answer = TypeVar("Answer")

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?(@[\w./-]+(:[\w.-]+)?)?")  # then a configuration, and a revision
_REVISION = re.compile(r"@([^:]+)")
C4 = "allenai/c4"
# Naming the files spares `datasets` from listing the 100 other configurations, which the hub rate-limits.
_C4_FILES = {"train": "en/c4-train.*.json.gz", "validation": "en/c4-validation.*.json.gz"}
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
OFFLINE_WAYS = (
    "Offline, pass --data builtin, local files or a folder from `eftdist prepare --out`, "
    "and --tokenizer bytes or a local folder."
)
_SLOW_SECONDS = 5
_ANSWER_SECONDS = 60
_REFUSED = (401, 403, 404)
_RATE_LIMITED = 429


def without_revision(name: str) -> str:
    return _REVISION.sub("", name)


def revision_in(name: str) -> str | None:
    found = _REVISION.search(name)
    return found[1] if found else None


def _status(error: BaseException | None) -> int | None:
    """Finds the HTTP status behind an error, if there was a response."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None)


def _outage(what: str, error: Exception, advice: str = "") -> SourceUnavailable:
    status = _status(error)
    if status == _RATE_LIMITED:
        return SourceUnavailable(f"cannot get {what}: the hub is busy (HTTP 429). `hf auth login` raises its limit.")
    if status:
        return SourceUnavailable(f"cannot get {what}: the hub answers with HTTP {status}.")
    return SourceUnavailable(f"cannot reach the hub for {what} ({gist(error)[:100]}). {advice}".rstrip())


def _with_deadline(what: str, question: Callable[[], Answer], reporter: Reporter) -> Answer:
    """A client's timeout doesn't cover looking up the hub's name, which can hang where there is no network."""
    answers: queue.Queue[Any] = queue.Queue()

    def put() -> None:
        try:
            answers.put(question())
        except Exception as error:
            answers.put(error)

    asking = threading.Thread(target=put, daemon=True)
    asking.start()
    asking.join(_SLOW_SECONDS)
    if asking.is_alive():
        reporter.note(f"Waiting up to {_ANSWER_SECONDS} s for the hub to answer about {what}.")
        asking.join(_ANSWER_SECONDS - _SLOW_SECONDS)
    answer = TimeoutError(f"no answer in {_ANSWER_SECONDS} s") if answers.empty() else answers.get()
    if isinstance(answer, Exception):
        raise answer
    return answer


def ask(what: str, question: Callable[[], Answer], reporter: Reporter | None = None) -> Answer:
    """Makes a first, small request, which fails at once with no network. The hub's own clients retry for minutes."""
    try:
        return _with_deadline(what, question, reporter or Reporter())
    except Exception as error:
        if _status(error) in _REFUSED:
            raise BadInput(
                f"{what} is not a local path, and the hub does not offer it (HTTP {_status(error)}). "
                f"Check the name, or run `hf auth login` if it is private. {OFFLINE_WAYS}"
            ) from error
        if isinstance(error, OSError) and error.filename:
            raise BadInput(f"cannot ask the hub for {what}: {explain(error)}") from error
        raise _outage(what, error, OFFLINE_WAYS) from error


def explain(error: Exception) -> str:
    """Adds a hint to a failed write: the hub's clients have a cache of their own, which --cache-dir does not move."""
    unwritable = isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENOSPC)
    return gist(error) + (". Set HF_HOME to a folder that you can write to." if unwritable else "")


class _Download(io.RawIOBase):
    """Each read is one request for just those bytes. A failed request must not pass for damage in the file."""

    def __init__(self, file: "HubFile") -> None:
        self._file, self._offset = file, 0
        self._remote: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub import HfFileSystem

        file = self._file
        wanted = min(len(buffer), file.size - self._offset)
        if wanted <= 0:
            return 0
        try:
            if self._remote is None:
                path = f"datasets/{file.repository}@{file.commit}/{file.path}"
                self._remote = HfFileSystem().open(path, "rb", cache_type="none", size=file.size)
            self._remote.seek(self._offset)
            data = self._remote.read(wanted)
            if len(data) != wanted:
                raise OSError(f"{wanted:,} bytes were asked for, and {len(data):,} came")
        except Exception as error:  # the hub's client has no common class for a failed request
            raise _outage(str(file.name), error) from error
        buffer[:wanted] = data
        self._offset += wanted
        return wanted


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    path: str
    size: int
    can_seek = True

    @property
    def name(self) -> PurePosixPath:
        return PurePosixPath(self.repository, self.path)

    def open_raw(self) -> Any:
        return _Download(self)


@dataclass(frozen=True)
class Listing:
    """A data set's files at one commit."""

    commit: str
    train: list[HubFile]
    validation: list[HubFile]


def _paths_by_split(name: str, commit: str) -> dict[str, list[str]]:
    """`datasets` knows how a data set's card and its file names make configurations and splits."""
    import datasets

    datasets.disable_progress_bars()
    repository, _, configuration = name.partition(":")
    choice = {"data_files": _C4_FILES} if name == C4 else {"name": configuration or None}
    builder = datasets.load_dataset_builder(repository, revision=commit, **choice)
    splits = builder.config.data_files.items()
    return {str(split): [url.partition(f"@{commit}/")[2] for url in urls] for split, urls in splits}


def _sizes(repository: str, commit: str, paths: list[str]) -> dict[str, int]:
    from huggingface_hub import HfApi

    sizes = {}
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        for entry in HfApi().list_repo_tree(repository, folder or None, revision=commit, repo_type="dataset"):
            sizes[entry.path] = getattr(entry, "size", 0)
    return sizes


def _list(name: str, commit: str) -> Listing:
    repository = name.partition(":")[0]
    try:
        splits = _paths_by_split(name, commit)
        if "train" not in splits:
            raise BadInput(f"{name} has no train split; its splits are {', '.join(splits)}")
        validation = next((splits[split] for split in _VALIDATION_SPLITS if split in splits), [])
        sizes = _sizes(repository, commit, splits["train"] + validation)
    except Failure:
        raise
    except Exception as error:  # the stack under `datasets` has no common class for its errors
        if (_status(error) or 0) >= _RATE_LIMITED:
            raise _outage(f"the files of {name}", error) from error
        hint = f" (write a configuration as {repository}:NAME)" if isinstance(error, ValueError) else ""
        raise BadInput(f"cannot open {name}{hint}: {explain(error)}") from error

    def files(paths: list[str]) -> list[HubFile]:
        unreadable = [path for path in paths if not format_suffix(PurePosixPath(path))]
        if unreadable:
            raise BadInput(
                f"cannot stream {unreadable[0]} of {name}. Download the data set with `hf download`, and give its "
                f"folder as --data; local files may end in {FORMATS}."
            )
        return [HubFile(repository, commit, path, sizes[path]) for path in paths]

    return Listing(commit, files(splits["train"]), files(validation))


def _kept(path: Path) -> Listing | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Listing)
    except (OSError, msgspec.DecodeError):
        return None


def list_data_set(name: str, commit: str | None, folder: Path, reporter: Reporter) -> Listing:
    """Lists the files at `commit`, or else at the revision in `name`, or else at the newest commit. Listings are kept
    in `folder`, so that a run whose rows are cached needs no network."""
    from huggingface_hub import HfApi

    plain_name = without_revision(name)

    def path_of(revision: str | None) -> Path:
        return folder / f"{digest([plain_name, revision])}.json"

    revision = commit or revision_in(name)
    listing = _kept(path_of(revision))
    if listing and listing.commit == revision:
        return listing
    # Without `expand`, the hub lists every file of the repository.
    question = partial(HfApi().dataset_info, plain_name.partition(":")[0], revision=revision, expand=["sha"])
    try:
        commit = str(ask(f"the data set {name}", question, reporter).sha)
    except SourceUnavailable:
        if listing is None:
            raise
        reporter.note(
            f"The hub does not answer, so {name} is read at commit {listing.commit[:8]}, as it was last time."
        )
        return listing
    listing = _kept(path_of(commit)) or _list(plain_name, commit)
    with suppress(OSError):  # writing the first rows will name a cache that cannot be written
        folder.mkdir(parents=True, exist_ok=True)
        for each in (revision, commit):
            write_bytes(path_of(each), msgspec.json.encode(listing))
    return listing
