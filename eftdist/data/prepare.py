"""`eftdist prepare`: makes a source's first windows ahead of a run, in the cache or in a folder to copy."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from eftdist.data.coverage import check_first_rows, check_validation, sample_rows
from eftdist.data.opening import OpenSource, open_sources, window_cache
from eftdist.data.request import DataRequest
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import Window, WindowStart
from eftdist.data.token_folder import MANIFEST, CutFolder, Manifest, TokenFolder
from eftdist.data.validation import ValidationSet
from eftdist.errors import BadInput, gist
from eftdist.reporter import Reporter
from eftdist.storage import lock_folder, require_unused
from eftdist.units import show_bytes

_TASK = "Tokenizing training rows"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    rows: int
    tokens: int
    is_whole_source: bool
    validation_rows: int
    samples: list[str]  # the text of the first rows


def _fill_cache(
    source: OpenSource, stream: StreamedSource, rows: int, request: DataRequest, reporter: Reporter
) -> Iterator[Window]:
    start: WindowStart | None = WindowStart()
    made = size = 0
    keys: list[str] = []
    while start and made < rows:
        reporter.progress(_TASK, made, rows)
        window = stream.make(start, strict=True, keep=keys)
        keys.append(stream.key(start))
        if not start.number:
            check_first_rows(source, window, request, reporter)
            size = window.rows.tokens.nbytes * min(rows, window.info.epoch_rows) // window.info.rows
            if size > window_cache(request).limit:
                raise BadInput(
                    f"these rows of {source.name} take about {show_bytes(size)}, which is more than the cache holds. "
                    "A run makes its rows as it trains. For a machine with no network, give --out."
                )
        made, start = made + window.info.rows, window.info.next
        yield window
    reporter.progress(_TASK, made, made)


def _folder_for(out: Path, source: OpenSource, stream: StreamedSource, request: DataRequest) -> TokenFolder:
    if not (out / MANIFEST).exists():
        manifest = Manifest(request.tokenizer, source.name, request.seq_len, request.pack, stream.encoder.dtype.str)  # type: ignore[arg-type]
        manifest.source_id, manifest.rows_id, manifest.commit = stream.source.id, stream.rows_id, stream.source.commit
        manifest.windows = []
        return TokenFolder(out, manifest)
    folder = TokenFolder.open(out)
    if folder.manifest.windows is None:
        raise BadInput(f"an earlier release prepared {out}. Runs can use that folder as it is. Choose another --out.")
    if folder.manifest.rows_id != stream.rows_id:
        raise BadInput(f"{out} was prepared from other data, or with other settings. Choose another --out.")
    return folder


def _drop_damaged_windows(folder: TokenFolder, reporter: Reporter) -> None:
    for number, stored in enumerate(folder.manifest.windows or []):
        try:
            folder.load(stored.info.start)
        except BadInput:
            reporter.warn(f"the tokens in {folder.path} are damaged, so they are being made again")
            folder.keep_windows(number)
            return


def _fill_folder(
    out: Path,
    source: OpenSource,
    stream: StreamedSource,
    validation: ValidationSet,
    rows: int,
    request: DataRequest,
    reporter: Reporter,
) -> TokenFolder:
    out.mkdir(parents=True, exist_ok=True)
    with closing(lock_folder(out)):
        folder = _folder_for(out, source, stream, request)
        _drop_damaged_windows(folder, reporter)
        windows = folder.manifest.windows or []
        window = folder.load(WindowStart()) if windows else stream.read(WindowStart(), strict=True)
        check_first_rows(source, window, request, reporter)
        source.tokenizer.save(out)
        folder.write_validation(validation)
        if not windows:
            folder.append(window)
        while not folder.covers(rows):
            reporter.progress(_TASK, folder.train_rows, rows)
            following = (folder.manifest.windows or [])[-1].info.next
            assert following
            folder.append(stream.read(following, strict=True))
        reporter.progress(_TASK, folder.train_rows, folder.train_rows)
    return folder


def _describe_folder(folder: TokenFolder, source: OpenSource) -> Prepared:
    if folder.manifest.windows is None:
        first = CutFolder(folder, (folder.train_rows,), source.name).load(WindowStart())
    else:
        first = folder.load(WindowStart())
    train, validation_rows = folder.manifest.train, folder.whole_split("validation").count
    samples = sample_rows(first.rows, source.tokenizer)
    return Prepared(folder.path, folder.train_rows, train.tokens, train.is_complete, validation_rows, samples)


def prepare(request: DataRequest, rows: list[int], reporter: Reporter, out: Path | None = None) -> Iterator[Prepared]:
    """Makes at least `rows` rows of each source, or all that the source has."""
    if out and (len(request.data) > 1 or len(request.val_data) > 1):
        raise BadInput("--out holds one source and one --val-data. Prepare each source by itself, and mix the folders.")
    if out and not (out / MANIFEST).exists() and not (out / ".lock").exists():
        require_unused(out)
    opened = open_sources(request, reporter, stored={})
    for source, wanted in zip(opened.sources, rows, strict=True):
        validation = source.validation or opened.val_data[0]
        check_validation(validation, request, reporter)
        stream = source.tokens
        if isinstance(stream, TokenFolder):
            if out and out.resolve() != stream.path.resolve():
                raise BadInput(f"{source.name} is prepared already, so copy the folder")
            if not stream.covers(wanted):
                raise BadInput(f"{source.name} has too few rows. Give its source as --data, and the folder as --out.")
            yield _describe_folder(stream, source)
        elif out:
            try:
                folder = _fill_folder(out, source, stream, validation, max(1, wanted), request, reporter)
            except OSError as error:
                cause = error.strerror or gist(error)
                raise BadInput(f"cannot write tokens to {out}: {cause}. Choose another --out.") from error
            yield _describe_folder(folder, source)
        else:
            made = tokens = 0
            samples: list[str] = []
            for window in _fill_cache(source, stream, max(1, wanted), request, reporter):
                samples = samples or sample_rows(window.rows, source.tokenizer)
                made, tokens = made + window.info.rows, tokens + len(window.rows.tokens)
            yield Prepared(request.cache_dir, made, tokens, window.info.next is None, validation.rows.count, samples)
