"""`--fork-from`: what a run takes from a trained model, and later from its own checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from eftdist.config_files import read_mapping
from eftdist.data.corpus import Corpus
from eftdist.data.tokenizer import Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.models import hub
from eftdist.models.architectures import TokenIds, token_ids_in
from eftdist.models.shapes import find_model, padded_vocabulary
from eftdist.models.side_files import GENERATION, SIDE_FILES, generation_settings, read_side_files
from eftdist.models.spec import ModelSpec
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.format import (
    MANIFEST,
    find_weights,
    read_manifest,
)
from eftdist.run.checkpoint.run_folder import RunFolder, stored_values
from eftdist.run.config.asked import Asked, Values, prepared_folder, read_config
from eftdist.run.config.identity import Identity, by_content
from eftdist.run.config.paper import fine_tuning_lr
from eftdist.run.config.rule_files import rule_name
from eftdist.run.config.settings import FIELDS, RULE, RULE_FILE, Settings, names_where
from eftdist.run.start import Start
from eftdist.storage import digest, file_digest


def find_source(fork_from: str, reporter: Reporter) -> str:
    """Finds the folder of `--fork-from`. A hub id is kept until `make_job`, so that planning downloads no weights."""
    return hub.hub_id(fork_from) or str(find_weights(Path(fork_from).absolute(), reporter))


def _source_folder(source: str, files: tuple[str, ...] = hub.ALL_BUT_WEIGHTS) -> Path:
    return Path(source) if Path(source).is_absolute() else hub.download(source, files)


def source_name(fork_from: str) -> str:
    """Names a source for the run's folder. A run's model or checkpoint goes by the run's name."""
    path = Path(fork_from).resolve()
    if path.parent.name == "checkpoints":
        return path.parent.parent.name
    return path.parent.name if path.name in ("model", "checkpoints") else path.name


def run_settings(source: Path) -> Values:
    """Gives the settings that a run, its model or its checkpoint was trained with. Any other source has none."""
    if (source / MANIFEST).is_file() and (stored := stored_values(read_manifest(source).get("settings"), source)):
        return stored
    run = RunFolder.holding(source) or RunFolder(source)
    stored = run.stored_settings() if run.checkpoints.is_dir() or run.model.is_dir() else None
    return stored or {}


def _optimizer_values(parent: Values, given: Values) -> Values:
    """Gives the parent's optimizer and all its settings, at the rate for a trained model."""
    if rule_name(given.get("opt") or parent["opt"]) != rule_name(parent["opt"]):
        return {}
    if any(RULE_FILE.fullmatch(parent.get(name, "")) and name not in given for name in names_where(RULE)):
        return {}  # only the command line names code to run
    left = ["schedule_start", "warmup", "decay_steps"]  # these count the parent's steps
    left.append("counts_padding")
    if "schedule" in given:
        left.append("min_lr")
    if parent["opt"] != "muon":  # Muon's lead belongs to its β. The other optimizers' default follows --exchange
        left.append("lead")
    names = [name for name in parent if FIELDS[name].metadata["group"] == "Optimizer" and name not in left]
    lr = given.get("lr") or fine_tuning_lr(parent)
    rates = {name: parent[name] * lr / parent["lr"] for name in ("min_lr", "rest_lr") if name in names}
    return {name: parent[name] for name in ("opt", *names)} | rates | {"lr": lr}


def with_fine_tuning_defaults(asked: Asked) -> Asked:
    """A model that eftdist did not train brings no optimizer and no rows of its own, so the recipe `finetune` gives
    them. The rows of a prepared folder stay as they are."""
    values = asked.values
    if "fork_from" not in values or "branch_from" in values:
        return asked
    folder = _source_folder(find_source(values["fork_from"], Reporter()))
    if run_settings(folder):
        return asked
    recipe = read_config("finetune")
    context = read_mapping(folder / "config.json").get("max_position_embeddings")
    if prepared_folder(values.get("data", "")):
        del recipe["seq_len"]
    elif isinstance(context, int):
        recipe["seq_len"] = min(recipe["seq_len"], context)
    return asked.with_recipe(recipe | {"may_cut_chats": "seq_len" in values})


def source_values(values: Values, reporter: Reporter) -> Values:
    """Takes the model's shape and its tokenizer from `--fork-from`, and from a run also its optimizer and its rows,
    unless others are given."""
    source = find_source(values["fork_from"], reporter)
    folder = _source_folder(source)
    inherited, parent = {"model": find_model(str(folder))}, run_settings(folder)
    if not prepared_folder(values.get("data", "")):
        inherited["tokenizer"] = str(folder)
        rows = {name: parent[name] for name in ("seq_len", "pack") if name in parent}
        inherited |= {name: value for name, value in rows.items() if value != getattr(Settings, name)}
    if parent and (optimizer := _optimizer_values(parent, values)):
        inherited |= optimizer
        reporter.note(
            f"The fork keeps its source's {rule_name(parent['opt'])}, at the learning rate {optimizer['lr']:g}."
        )
    return inherited | values | {"fork_from": source}


def source_vocabulary(start: Start, tokenizer: Tokenizer) -> int:
    """Gives the rows of the source's embedding. Only added tokens may lie past them, as one of Gemma 3's does."""
    saved = start.checkpoint_with(["config.json"])
    config = (saved or _source_folder(str(start.source))) / "config.json"
    size = read_mapping(config).get("vocab_size", 0)
    if not isinstance(size, int) or any(token not in tokenizer.added_tokens for token in range(size, tokenizer.size)):
        raise BadInput(f"{config} has a vocabulary of {size}, and the tokenizer needs {tokenizer.size:,}")
    return size


def grown_vocabulary(settings: Settings, start: Start, size: int, corpus: Corpus, reporter: Reporter) -> int:
    """The embedding and the output head grow only if the chat template or the data has a token past their end."""
    tokens = corpus.tokenizer.size
    if tokens <= size or not (settings.chat_template or corpus.largest_id >= size):
        return size
    if not start.reads_trained_model:
        raise BadInput(f"the data or --chat-template has tokens past this model's {size:,}. --fork-from can add them.")
    reporter.note(f"The embedding and the output head grow from {size:,} rows to {padded_vocabulary(tokens):,}.")
    return padded_vocabulary(tokens)


def with_downloaded_weights(settings: Settings, reporter: Reporter) -> Settings:
    """Downloads the weights of a hub id. config.yaml then records their folder, and with it the hub's revision."""
    if not settings.fork_from or Path(settings.fork_from).is_absolute():
        return settings
    reporter.note(f"Fetching the weights of {settings.fork_from} into the hub's cache.")
    return replace(settings, fork_from=str(_source_folder(settings.fork_from, hub.WHOLE)))


def with_stored_shape(settings: Settings, weights: Path, planned: ModelSpec, reporter: Reporter) -> Settings:
    shape = planned.stored_shape(weights)
    if shape == planned.shape:
        return settings
    reporter.note("The source has an output head of its own, though its config ties the head. The two stay separate.")
    return replace(settings, model=find_model(shape))


def weights_entry(weights: Path, model: ModelSpec) -> Identity:
    """Checks and fingerprints the trained model that the run starts from."""
    model.check_weights(weights)
    hashes = [file_digest(path) for path in sorted(weights.glob("model*.safetensors"))]
    return {"start": by_content(str(weights), digest(hashes))}


def _from_source(
    source: Path, settings: Settings, tokenizer: Tokenizer, reporter: Reporter
) -> tuple[dict[str, bytes], TokenIds]:
    try:
        theirs = load_tokenizer(str(source))
    except BadInput:  # it holds weights alone, and the user has named a tokenizer
        return tokenizer.files(), {}
    if not theirs.pipeline.get_vocab().items() <= tokenizer.pipeline.get_vocab().items():
        reporter.warn(
            f"{source} was trained with another tokenizer than {settings.tokenizer}. Its embeddings will not fit the "
            "tokens at first, and its chat template and generation settings are not kept."
        )
        return tokenizer.files(), {}
    template: dict[str, Any] = {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    files = replace(tokenizer, settings=theirs.settings | template, sentencepiece=theirs.sentencepiece).files()
    files |= {GENERATION: (source / GENERATION).read_bytes()} if generation_settings(source) else {}
    return files, token_ids_in(read_mapping(source / "config.json"))


def inheritance(
    settings: Settings, start: Start, tokenizer: Tokenizer, reporter: Reporter
) -> tuple[dict[str, bytes], TokenIds]:
    """Gives the side files and the special token ids of the run's model."""
    if start.reads_trained_model:
        return _from_source(Path(str(start.source)), settings, tokenizer, reporter)
    listed = start.own.get("files", ())
    saved = start.checkpoint_with(["config.json", *(name for name in SIDE_FILES if name in listed)])
    if not saved:  # the resume will say what is damaged
        return tokenizer.files(), {}
    files, kept = read_side_files(saved), saved_tokenizer(saved)
    # A branch may bring a new template, and earlier releases saved a tokenizer that closed prompts.
    if settings.chat_template or kept.for_prompts is not kept.pipeline:
        template = {"chat_template": tokenizer.chat_template} if settings.chat_template else {}
        files |= replace(tokenizer, settings=kept.settings | template, sentencepiece=kept.sentencepiece).files()
    return files, token_ids_in(read_mapping(saved / "config.json"))
