"""Opens the sources of `--data` and `--val-data`, and checks that they can be trained on together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from eftdist.data.chat_template import with_template
from eftdist.data.encoding import Encoder
from eftdist.data.local.selection import Choice
from eftdist.data.names import is_prepared
from eftdist.data.request import DataRequest
from eftdist.data.sources import Source, find_source, local_choices
from eftdist.data.stream.cache import RowCache
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import HeldOut
from eftdist.data.token_folder import TokenFolder
from eftdist.data.tokenizer import Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.data.validation import ValidationSet, choose_validation
from eftdist.errors import BadInput
from eftdist.reporter import Reporter

_VALIDATION_SHARE = 16  # validation rows get one part in so many of the cache, so that windows never evict them


@dataclass(frozen=True)
class OpenSource:
    name: str  # as the user gave it
    tokens: StreamedSource | TokenFolder
    tokenizer: Tokenizer
    validation: ValidationSet | None  # None where --val-data replaces the source's own

    @property
    def row_format(self) -> str:
        layout = self.tokens.manifest if isinstance(self.tokens, TokenFolder) else self.tokens.encoder
        return f"--seq-len {layout.seq_len} {'with' if layout.pack else 'without'} --pack"

    @property
    def original_name(self) -> str:
        """For a token folder, the name of the source that the folder was made from."""
        return self.tokens.manifest.source if isinstance(self.tokens, TokenFolder) else self.name


@dataclass(frozen=True)
class FileChoices:
    """What becomes of each local file, by the name of its source."""

    data: dict[str, list[Choice]]
    val_data: dict[str, list[Choice]]  # of the names that are not in --data too

    @classmethod
    def of(cls, request: DataRequest) -> "FileChoices":
        others = [name for name in request.val_data if name not in request.data]
        for name in filter(is_prepared, others):
            raise BadInput(f"--val-data takes files or a data set, and {name} is a prepared folder")
        val_data = {name: local_choices(name, None, validates=True) for name in others}
        given = [choice for choices in val_data.values() for choice in choices]
        data = {}
        for name in request.data:
            if not is_prepared(name):
                data[name] = local_choices(name, None if _validates_itself(name, request) else given)
        return cls(data, val_data)

    def roles(self) -> list[dict[str, str]]:
        """Lists each file with its `path`, its `role` (train, validation or left out) and the `reason`."""
        choices = [choice for group in (*self.data.values(), *self.val_data.values()) for choice in group]
        return [{"path": str(each.file.name), "role": each.role, "reason": each.reason} for each in choices]


@dataclass(frozen=True)
class OpenSources:
    sources: list[OpenSource]
    val_data: list[ValidationSet]  # in the order of --val-data
    val_data_ids: list[str]
    commits: dict[str, str]
    files: list[dict[str, str]]


def _validates_itself(name: str, request: DataRequest) -> bool:
    return not request.val_data or name in request.val_data


def window_cache(request: DataRequest) -> RowCache:
    return RowCache(request.cache_dir / "windows", request.cache_size - request.cache_size // _VALIDATION_SHARE)


def _validation_cache(request: DataRequest) -> RowCache:
    return RowCache(request.cache_dir / "validation", request.cache_size // _VALIDATION_SHARE)


def make_encoder(request: DataRequest, reporter: Reporter) -> Encoder:
    tokenizer = with_template(load_tokenizer(request.tokenizer, reporter), request.chat_template)
    return Encoder(tokenizer, request.seq_len, request.pack)


def open_prepared(name: str, request: DataRequest) -> OpenSource:
    folder = TokenFolder.open(Path(name))
    saved = saved_tokenizer(folder.path)
    tokenizer = with_template(saved, request.chat_template)
    has_other_chats = folder.findings.chats and tokenizer.chat_template != saved.chat_template
    if has_other_chats or tokenizer.size > saved.size:
        raise BadInput(f"{name} was not prepared with this --chat-template. Give the template to `eftdist prepare`.")
    validation = None
    if _validates_itself(name, request):
        validation = replace(folder.validation(request.eval_rows), name=name)
    return OpenSource(name, folder, tokenizer, validation)


def scored_rows(name: str, request: DataRequest, encoder: Encoder, reporter: Reporter) -> ValidationSet:
    """Gives rows for `eftdist eval`: all of local files, unless some of those are named as validation files."""
    choices = local_choices(name, None, validates=True)
    source = find_source(name, choices, request, encoder.tokenizer.end_marker, reporter)
    return choose_validation(source, encoder, request.eval_rows, _validation_cache(request), is_only_scored=True)


def _check_alike(sources: Sequence[OpenSource]) -> None:
    first = sources[0]
    for other in sources[1:]:
        both = f"{first.name} and {other.name}"
        if other.row_format != first.row_format:
            raise BadInput(f"cannot mix {both}: one has rows of {first.row_format}, and one of {other.row_format}")
        if other.tokenizer is not first.tokenizer and not other.tokenizer.gives_same_ids(first.tokenizer):
            raise BadInput(f"cannot mix {both}: they have different tokenizers. Prepare them with one --tokenizer.")


def _open_folders(request: DataRequest, reporter: Reporter, stored: Mapping[str, TokenFolder]) -> dict[str, OpenSource]:
    folders = {name: open_prepared(name, request) for name in request.data if is_prepared(name)}
    for name, folder in stored.items():
        validation = replace(folder.validation(request.eval_rows), name=name)
        folders[name] = OpenSource(name, folder, make_encoder(request, reporter).tokenizer, validation)
    return folders


def open_sources(request: DataRequest, reporter: Reporter, stored: Mapping[str, TokenFolder]) -> OpenSources:
    """`stored` has the tokens, validation rows included, that stand in for some of the sources."""
    for name in request.data:
        if request.data.count(name) > 1:
            raise BadInput(f"{name} is in --data twice. Name each source once, and weigh the sources with --mix.")
    opened = _open_folders(request, reporter, stored)
    rest = replace(request, data=[name for name in request.data if name not in stored])
    if stored:
        rest = replace(rest, val_data=())
    choices = FileChoices.of(rest)
    found: dict[str, Source] = {}
    validation = {name: source.validation for name, source in opened.items() if source.validation}
    if choices.data or choices.val_data:
        encoder = make_encoder(request, reporter)
        for name, files in (choices.data | choices.val_data).items():
            found[name] = find_source(name, files, request, encoder.tokenizer.end_marker, reporter)
        for name, source in found.items():
            if _validates_itself(name, rest):
                reporter.progress(f"Choosing validation rows of {Path(name).name}", 0, 1)
                validation[name] = choose_validation(source, encoder, request.eval_rows, _validation_cache(request))
                reporter.progress(f"Choosing validation rows of {Path(name).name}", 1, 1)
        given_hashes = frozenset[int]().union(*(validation[name].hashes for name in choices.val_data))
        for name in choices.data:
            own = validation.get(name)
            held_out = own.held_out if own else HeldOut()
            held_out = replace(held_out, hashes=held_out.hashes | given_hashes)
            streamed = StreamedSource(found[name], encoder, held_out, window_cache(request))
            opened[name] = OpenSource(name, streamed, encoder.tokenizer, own)

    sources = [opened[name] for name in request.data]
    _check_alike(sources)
    val_data_ids = [
        found[name].id if name in choices.val_data else str(request.data.index(name)) for name in rest.val_data
    ]
    commits = {name: source.commit for name, source in found.items() if source.commit}
    return OpenSources(sources, [validation[name] for name in rest.val_data], val_data_ids, commits, choices.roles())
