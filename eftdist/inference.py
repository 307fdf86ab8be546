"""Using a trained model: its loss on any corpus, and text from it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from eftdist.checkpoint.format import MANIFEST, find_weights, newest_manifest, read_manifest
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.config.overrides import data_requests, data_settings, sources
from eftdist.config_files import read_mapping
from eftdist.data.cache import default_cache_dir, prepare
from eftdist.data.position import trained_on
from eftdist.data.rows import Rows
from eftdist.data.tokenizer import Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.launcher import hardware
from eftdist.models.architectures import position_limit, token_ids_in
from eftdist.models.shapes import find_model
from eftdist.models.spec import ModelSpec, model_spec
from eftdist.reporter import Reporter
from eftdist.train.batches import Batcher, summed_loss
from eftdist.train.branch import position_of
from eftdist.units import counted

_PASS_TOKENS = 4096
_GREEDY_UP_TO = 1e-6  # a temperature; dividing by a far lower one overflows


def _load(folder: Path, seq_len: int = 0) -> tuple[ModelSpec, Any, Tokenizer]:
    """From a checked config, so that nothing in the folder chooses what runs."""
    saved, machine = read_mapping(folder / "config.json"), hardware.probe()
    shape, tokenizer = find_model(str(folder)), load_tokenizer(str(folder))
    spec = model_spec(shape, saved.get("vocab_size", 0), seq_len, tokenizer.end, token_ids_in(saved))
    spec.check_weights(folder)
    bf16 = machine.bf16 and "bfloat16" in (saved.get("dtype"), saved.get("torch_dtype"))
    device = torch.device("cuda" if machine.gpus else "cpu")
    return spec, spec.build(torch.bfloat16 if bf16 else torch.float32, device, 0, folder).eval(), tokenizer


def _predicted_bytes(rows: Rows, tokenizer: Tokenizer) -> int:
    """The UTF-8 length of what the predicted tokens decode to: each row, less its first token."""
    total = 0
    for index in range(rows.count):
        ids, lengths = rows.take(np.array([index]))
        whole, first = (tokenizer.to_bytes(ids[0, :length].tolist()) for length in (lengths[0], 1))
        total += len(whole) - len(first)
    return total


def _warn_of_trained_rows(rows: Rows, folder: Path, stored: dict[str, Any], reporter: Reporter) -> None:
    manifest = (
        read_manifest(folder) if (folder / MANIFEST).exists() else newest_manifest(RunFolder(folder.parent).checkpoints)
    )
    if not manifest:
        return
    cache = Path(stored.get("cache_dir") or default_cache_dir())
    folders = [*map(Path, sources(stored.get("data", []))), *cache.glob("*")]
    if seen := trained_on(rows, position_of(manifest), folders):
        reporter.warn(
            f"the run trained on at least {seen:,} of these {counted(rows.count, 'row')}, so they score too well"
        )


def evaluate(path: Path, flags: dict[str, Any], reporter: Reporter) -> dict[str, float]:
    """By default on a run's own validation rows. Local files given as `data` are all scored, unless some are named as
    validation files."""
    folder = find_weights(path, reporter)
    homes = (RunFolder(home) for home in (folder.absolute().parent, folder.absolute().parent.parent))
    stored = next((home.stored_settings() for home in homes if home.summary()), None) or {}
    if "data" not in flags and not stored:
        raise BadInput(f"{path} is not part of a run, so name a corpus with --data")
    if isinstance(flags.get("data"), list):
        raise BadInput("eval scores one corpus at a time, so give --data once")
    inherited = ["seq_len", "pack", "cache_dir", "eval_rows"]
    inherited += [] if "data" in flags else ["data", "val_data", "text_column", "txt_documents", "reading"]
    values = {name: stored[name] for name in inherited if name in stored} | flags | {"tokenizer": str(folder)}
    request, *others = data_requests(data_settings(None, values))
    if others:
        reporter.warn(
            f"the run mixed several sources, and this scores the first, {request.data}. --data names another."
        )
    # Asking for a training row makes a source split as it did for the run.
    request = replace(request, train_rows=0 if "data" in flags else 1)
    spec, model, _ = _load(folder, request.seq_len)
    store = prepare(request, reporter)
    rows = Rows(store, "validation", request.val_rows)
    _warn_of_trained_rows(rows, folder, stored, reporter)
    batcher = Batcher(
        0, 1, max(1, _PASS_TOKENS // rows.seq_len), pin=False, within_documents=bool(stored.get("document_attention"))
    )
    loss_of = spec.loss(model, compiled=False, recompute=False)
    loss, targets = summed_loss(lambda batch: loss_of(batch.to(model.device)), batcher, rows, reporter)
    bits_per_byte = loss / math.log(2) / max(1, _predicted_bytes(rows, saved_tokenizer(store.folder)))
    perplexity = torch.tensor(loss / targets, dtype=torch.float64).exp().item()
    scores = {"loss": loss / targets, "perplexity": perplexity, "bits_per_byte": bits_per_byte}
    return scores | {"rows": rows.count, "tokens": targets}


def generate(path: Path, prompt: str, tokens: int, temperature: float, seed: int, reporter: Reporter) -> str:
    """The prompt and its continuation. A temperature of 0 takes the likeliest token."""
    _, model, tokenizer = _load(find_weights(path, reporter))
    ids = tokenizer.encode([prompt.encode("utf-8", "replace").decode()])[0][:-1] or [tokenizer.end]
    if len(ids) + tokens > (limit := position_limit(model.config) or math.inf):
        raise BadInput(f"the prompt's {len(ids):,} tokens and {tokens:,} new ones pass this model's limit of {limit:,}")
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature > _GREEDY_UP_TO else {}
    padding = list(range(tokenizer.size, model.config.vocab_size)) or None  # rows of the tables that are no token
    start = torch.tensor([ids], device=model.device)
    ends = {"eos_token_id": model.config.eos_token_id, "pad_token_id": tokenizer.end}
    options = {"attention_mask": torch.ones_like(start), "suppress_tokens": padding} | ends | sampling
    ids = model.generate(start, max_new_tokens=tokens, **options)[0].tolist()
    return tokenizer.to_bytes(ids).decode(errors="replace")
