"""`--share-data`: the files of a local corpus go to the coordinator, and from there to every node."""

import glob
import os
from pathlib import Path, PurePosixPath

from eftdist.data.names import is_prepared
from eftdist.data.opening import FileChoices
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.protocol import SharedFile
from eftdist.run.config.asked import data_request, sources
from eftdist.run.config.settings import Settings
from eftdist.storage import digest, file_digest

_MOST_FILES = 10_000  # their list must fit into one message


def source_number(setting: str, index: int) -> int:
    """Shared files number the names of --data from 0 up, and those of --val-data from -1 down."""
    return index if setting == "data" else -1 - index


def _files_read(name: str, used: set[Path]) -> list[Path]:
    """Gives a source's files that the run reads. What it leaves out, such as notes and keys, stays on this machine."""
    if is_prepared(name):
        return sorted(path for path in Path(name).iterdir() if path.is_file() and not path.name.startswith("."))
    roots = [Path(name)] if Path(name).exists() else list(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    return sorted(path for path in used if any(path.is_relative_to(root) for root in roots))


def list_files(s: Settings) -> dict[Path, list[SharedFile]]:
    """Returns the files by their path here. One may serve several sources."""
    entries = [entry for entry in FileChoices.of(data_request(s)).roles() if entry["role"] != "left out"]
    # A member of an archive is named by a path within the archive's.
    used = {next(x for x in (path, *path.parents) if x.exists()) for path in (Path(x["path"]) for x in entries)}
    local = {
        source_number(setting, index): name
        for setting in ("data", "val_data")
        for index, name in enumerate(sources(getattr(s, setting)))
    }
    found: dict[Path, list[SharedFile]] = {}
    for index, name in ((index, name) for index, name in local.items() if Path(name).is_absolute()):
        files = _files_read(name, used)
        root = Path(name) if Path(name).exists() else Path(os.path.commonpath([file.parent for file in files]))
        for file in files:
            entry = SharedFile(index, str(file.relative_to(root.parent)), file_digest(file), file.stat().st_size)
            found.setdefault(file, []).append(entry)
    if len(found) > _MOST_FILES:
        raise BadInput(f"--share-data takes {_MOST_FILES:,} files at most, and these are {len(found):,}. Zip them.")
    return found


class _Progress:
    def __init__(self, task: str, total: int, reporter: Reporter) -> None:
        self._task, self._done, self._total, self._reporter = task, 0, -(-total // 1000), reporter

    def add(self, size: int) -> None:
        self._done += size
        self._reporter.progress(self._task, min(self._done // 1000, self._total - 1), self._total)

    def end(self) -> None:
        if self._done:
            self._reporter.progress(self._task, self._total, self._total)


def upload(invite: Invite, files: dict[Path, list[SharedFile]], reporter: Reporter) -> None:
    progress = _Progress("Sharing the data, in kB", sum(entry.size for entry, *_ in files.values()), reporter)
    for path, (entry, *_) in files.items():
        visitor.upload_file(invite, path, entry.hash, progress.add)
    progress.end()


def download(invite: Invite, files: list[SharedFile], folder: Path, reporter: Reporter) -> dict[int, str]:
    """Returns the path of each source that the files make up. Those that are here already are kept."""
    for path in (PurePosixPath(file.path) for file in files):
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in str(path):
            raise BadInput("the run names a file outside its own folder, so its data is not taken")
    progress, roots = _Progress("Downloading the data, in kB", sum(file.size for file in files), reporter), {}
    for index in sorted({file.source for file in files}):
        own = [file for file in files if file.source == index]
        home = folder / digest([(file.path, file.hash) for file in own])
        for file in (file for file in own if not (home / file.path).exists()):
            (home / file.path).parent.mkdir(parents=True, exist_ok=True)
            visitor.download_file(invite, file, folder / ".draft", progress.add)
            (folder / ".draft").rename(home / file.path)
        roots[index] = str(home / PurePosixPath(own[0].path).parts[0])
    progress.end()
    return roots
