"""`eftdist export`: a model as a folder to publish."""

import shutil
from pathlib import Path

from eftdist.config_files import read_mapping
from eftdist.data.tokenizer import GPT2, load_tokenizer
from eftdist.errors import BadInput
from eftdist.models.older_keys import add_older_keys
from eftdist.models.side_files import converts_to_gguf, read_side_files, stopping_at
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.format import MANIFEST, MODEL_FILES, OPTIONAL_FILES, PARTIAL, find_weights, read_manifest
from eftdist.run.checkpoint.model_card import CARD, write_card
from eftdist.run.checkpoint.run_folder import RunFolder, stored_values
from eftdist.run.config.schedule import as_checkpoint_ends
from eftdist.storage import require_unused, write_json


def _add_card(source: Path, draft: Path) -> None:
    """A model that has a card keeps it, with whatever its owner has written there."""
    run = RunFolder.holding(source)
    if (source / CARD).is_file():
        shutil.copyfile(source / CARD, draft / CARD)
    elif (source / MANIFEST).is_file():
        manifest = read_manifest(source)
        if settings := stored_values(manifest.get("settings"), source) or (run and run.stored_settings()):
            settings = as_checkpoint_ends(settings, manifest)
            write_card(draft, settings, manifest["step"], manifest["progress"]["tokens"], run.metrics() if run else [])
    elif run:
        run.write_card(draft)


def _bring_up_to_date(source: Path, draft: Path) -> None:
    """Earlier releases closed prompts, could leave out an end token, and declared more context than was trained."""
    tokenizer, config = load_tokenizer(str(draft)), read_mapping(draft / "config.json")
    files = stopping_at(read_side_files(draft), config.get("eos_token_id"), [tokenizer.end])
    for name, content in (files if tokenizer.for_prompts is tokenizer.pipeline else files | tokenizer.files()).items():
        (draft / name).write_bytes(content)
    settings = (run := RunFolder.holding(source)) and run.stored_settings()
    is_plain = (config.get("rope_parameters") or {}).get("rope_type") == "default"
    if settings and "fork_from" not in settings and is_plain and "max_position_embeddings" in config:
        write_json(draft / "config.json", config | {"max_position_embeddings": settings["seq_len"]})
    add_older_keys(draft / "config.json")


def export(path: Path, out: Path, reporter: Reporter) -> Path:
    """Gives the folder that was copied."""
    source = find_weights(path, reporter)
    require_unused(out)
    if missing := [name for name in MODEL_FILES if not (source / name).is_file()]:
        raise BadInput(f"{source} has no {missing[0]}, so eftdist did not write it")
    draft = out.absolute().with_name(f".{out.absolute().name}{PARTIAL}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for name in (*MODEL_FILES, *(name for name in OPTIONAL_FILES if (source / name).is_file())):
        shutil.copyfile(source / name, draft / name)
    _bring_up_to_date(source, draft)
    _add_card(source, draft)
    if not converts_to_gguf(draft):
        reporter.warn(
            "llama.cpp's converter does not know this model's tokenizer, so the model will not convert for llama.cpp "
            f"or Ollama. transformers reads the model. A model that is trained with --tokenizer {GPT2} converts."
        )
    draft.replace(out.absolute())
    return source
