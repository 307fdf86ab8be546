"""`eftdist eval`: the loss of one or several models on the same corpus."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eftdist.data.corpus import validation_sets
from eftdist.data.coverage import check_validation, warn_of_lost_text
from eftdist.data.names import BUILTIN, is_prepared
from eftdist.data.opening import make_encoder, open_prepared, open_sources, scored_rows
from eftdist.data.reading.pieces import Cursor, Reader, Unreadable
from eftdist.data.request import DataRequest
from eftdist.data.rows import Rows
from eftdist.data.seen import trained_on
from eftdist.data.sources import find_source, local_choices
from eftdist.data.stream.position import DataPosition
from eftdist.data.tokenizer import Tokenizer
from eftdist.data.upgrade import stored_tokens
from eftdist.data.validation import ValidationSet
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.run.batches import Batcher, predicted_bytes, summed_loss
from eftdist.run.checkpoint.format import MANIFEST, find_weights, newest_manifest, read_manifest
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Values, data_draw, data_request, data_settings, sources
from eftdist.run.config.settings import ROWS, Settings, names_where
from eftdist.run.start import position_of
from eftdist.tools.inference.loading import Loaded, load
from eftdist.units import counted

_MICRO_BATCH_TOKENS = 4096
_INHERITED = (*names_where(ROWS), "document_attention", "eval_rows", "steps", "batch_size", "seed")
_SOURCE_SETTINGS = ("data", "mix", "val_data")


def _stored_settings(folder: Path) -> Values:
    run = RunFolder.holding(folder)
    return (run and run.stored_settings()) or {}


def _position_of(folder: Path) -> DataPosition | None:
    checkpoints = RunFolder(folder.parent).checkpoints
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else newest_manifest(checkpoints)
    return position_of(manifest) if manifest else None


def _warn_of_training_data(scored: ValidationSet, is_named: bool, folder: Path, reporter: Reporter) -> None:
    """Looks for the rows' documents among the run's tokens and, in case those are gone, for its files by name.
    `is_named` says that the user has named files to score."""
    run, stored, position = RunFolder.holding(folder), _stored_settings(folder), _position_of(folder)
    seen = trained_on(scored.rows, position, data_request(Settings(**stored))) if position else 0
    if seen:
        rows = counted(scored.rows.count, "row")
        reporter.warn(f"the run trained on at least {seen:,} of these {rows}, so they score too well")
    elif run and is_named and not is_prepared(scored.name):
        trained = {Path(entry["path"]).resolve() for entry in run.files() if entry["role"] == "train"}
        for choice in local_choices(scored.name, None, validates=True):
            if choice.role == "validation" and Path(choice.file.name).resolve() in trained:
                reporter.warn(f"the run trained on {choice.file.name}, so the loss on that file may be too low")
                break


def _validation(
    settings: Settings, folder: Path, whole_files: bool, reporter: Reporter
) -> tuple[list[tuple[ValidationSet, float]], Tokenizer]:
    request, weights = data_request(settings), data_draw(settings).weights
    if not whole_files:
        position = _position_of(folder)
        opened = open_sources(request, reporter, stored_tokens(request, position) if position else {})
        return validation_sets(opened, weights), opened.sources[0].tokenizer
    names = request.val_data or request.data
    encoder, sets = make_encoder(request, reporter), []
    for name, weight in zip(names, [1] * len(names) if request.val_data else weights, strict=True):
        if is_prepared(name):
            sets.append((open_prepared(name, request).validation, weight))
        else:
            sets.append((scored_rows(name, request, encoder, reporter), weight))
    return [(each, weight) for each, weight in sets if each], encoder.tokenizer


def _score_rows(
    loaded: Loaded, tokenizer: Tokenizer, rows: Rows, within_documents: bool, reporter: Reporter
) -> dict[str, Any]:
    batcher = Batcher(0, 1, max(1, _MICRO_BATCH_TOKENS // rows.seq_len), pin=False, within_documents=within_documents)
    loss_of = loaded.spec.loss(loaded.model, compiled=False, recompute=False)
    loss, targets = summed_loss(lambda batch: loss_of(batch.to(loaded.model.device)), batcher, rows, reporter)
    bits = loss / math.log(2) / max(1, predicted_bytes(rows, tokenizer))
    return _with_perplexity({"loss": loss / targets, "bits_per_byte": bits, "rows": rows.count, "tokens": targets})


def _with_perplexity(score: dict[str, Any]) -> dict[str, Any]:
    return score | {"perplexity": torch.tensor(score["loss"], dtype=torch.float64).exp().item()}


def _score(folder: Path, values: Values, whole_files: bool, reporter: Reporter) -> dict[str, Any]:
    settings = data_settings(None, values | {"tokenizer": str(folder)})
    loaded, fingerprints = load(folder, settings.seq_len), []
    validation, tokenizer = _validation(settings, folder, whole_files, reporter)
    by_source: list[dict[str, Any]] = []
    for each, _ in validation:
        check_validation(each, data_request(settings), reporter)
        if whole_files and each.name not in (BUILTIN, "c4"):
            warn_of_lost_text(each.name, each.rows, each.info.findings, tokenizer, reporter)
        if each.rows.largest_id() >= loaded.spec.vocabulary:
            raise BadInput(
                f"the rows have tokens that {folder} has no embedding for, as a new chat template's would be"
            )
        _warn_of_training_data(each, whole_files, folder, reporter)
        score = _score_rows(loaded, tokenizer, each.rows, bool(settings.document_attention), reporter)
        by_source.append({"data": each.name} | score)
        fingerprints.append(each.rows.fingerprint())
    weights = [weight for _, weight in validation]
    whole = {
        name: float(np.average([x[name] for x in by_source], weights=weights)) for name in ("loss", "bits_per_byte")
    }
    whole |= {name: sum(each[name] for each in by_source) for name in ("rows", "tokens")}
    about = {"seq_len": settings.seq_len, "pack": settings.pack, "fingerprint": tuple(fingerprints)}
    return _with_perplexity(whole) | about | ({"sources": by_source} if len(by_source) > 1 else {})


def _has_column(name: str, request: DataRequest) -> bool:
    if is_prepared(name):
        return True
    source = find_source(name, local_choices(name, None, validates=True), request, None, Reporter())
    first = next(Reader(source.validation or source.train, Cursor()).read(1), None)
    return not (first and isinstance(first.content, Unreadable))


def evaluate(paths: list[Path], flags: Values, reporter: Reporter) -> list[dict[str, Any]]:
    """Scores every model on the same rows. What `flags` leave open comes from the first of them that is part of a run,
    so the default is that run's validation rows, and other data is read as that run read its own. Local files given
    as `data` are all scored, unless some are named as validation files."""
    folders = [find_weights(path, reporter) for path in paths]
    stored = next(filter(None, map(_stored_settings, folders)), {})
    if "data" not in flags and not stored:
        raise BadInput(f"{paths[0]} is not part of a run, so name a corpus with --data")
    inherited = {name: stored[name] for name in _INHERITED if name in stored}
    if "data" in flags:
        inherited = {name: value for name, value in inherited.items() if name not in _SOURCE_SETTINGS}
        if inherited.get("text_column", "text") != "text" and not _has_column(
            sources(flags["data"])[0], data_request(Settings(**stored))
        ):
            del inherited["text_column"]
    scores = [_score(folder, inherited | flags, "data" in flags, reporter) for folder in folders]
    if len({each.pop("fingerprint") for each in scores}) > 1:
        reporter.warn("these models tokenize the text differently, so their rows differ. Compare their bits a byte.")
    return scores
