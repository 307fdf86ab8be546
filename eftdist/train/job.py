"""All that a node makes ready before its ranks start: the settings, the model's spec, the tokens and the identity."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eftdist.checkpoint.format import find_weights, newest_manifest, newest_with, saved_steps
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.config.identity import Identity, by_content, check_unchanged, identity_settings
from eftdist.config.overrides import (
    Overrides,
    Values,
    data_requests,
    merge,
    prepared_folder,
    refuse_code_from_files,
    sources,
)
from eftdist.config.paper import TRAINED_MODEL_SHARE
from eftdist.config.resolve import resolve
from eftdist.config.rule_files import rule_name
from eftdist.config.settings import RULE_FILE, Settings
from eftdist.config_files import read_mapping
from eftdist.data.cache import file_roles
from eftdist.data.mixture import Mixture, prepare_mixture
from eftdist.data.rows import Rows
from eftdist.data.store import Store
from eftdist.data.tokenizer import T5_SIZE, Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.engines.kinds import ENGINES
from eftdist.errors import BadInput, require_package
from eftdist.launcher.hardware import Machine
from eftdist.models import hub
from eftdist.models.architectures import token_ids_in
from eftdist.models.shapes import find_model, model_label, model_type, padded_vocabulary
from eftdist.models.side_files import GENERATION, TOKENIZER_FILES, inherit, is_misread, read_side_files
from eftdist.models.spec import ModelSpec, model_spec
from eftdist.reporter import Reporter
from eftdist.storage import digest, file_digest
from eftdist.train import branch, joined


@dataclass(frozen=True)
class Job:
    settings: Settings
    machine: Machine
    mixture: Mixture
    model: ModelSpec
    side_files: dict[str, bytes]  # the tokenizer and the like; in memory, since their source may be deleted meanwhile
    identity: Identity
    origin: dict[str, Any] | None  # for a branch: its parent's identity, weights and position in the data
    files: list[dict[str, str]]  # each local file's path, role and reason

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.out))

    @property
    def store(self) -> Store:
        """The tokens of the first source."""
        return self.mixture.ingredients[0].store

    def rows(self, split: str) -> Rows:
        """Gives the rows of a run that has one source and is no branch."""
        return getattr(self.mixture.ingredients[0], split)


def _find_source(fork_from: str, reporter: Reporter) -> str:
    """Finds the folder of `--fork-from`. A hub id is kept until `make_job`, so that planning downloads no weights."""
    return hub.hub_id(fork_from) or str(find_weights(Path(fork_from).absolute(), reporter))


def _source_folder(source: str, files: tuple[str, ...] = hub.ALL_BUT_WEIGHTS) -> Path:
    return Path(source) if Path(source).is_absolute() else hub.download(source, files)


def _from_fork(values: Values, reporter: Reporter) -> Values:
    """Takes the model's shape and its tokenizer from `--fork-from`, unless others are given."""
    source = _find_source(values["fork_from"], reporter)
    folder = str(_source_folder(source))
    inherited = {"model": find_model(folder)}
    if not prepared_folder(values.get("data", "")):
        inherited["tokenizer"] = folder
    return inherited | values | {"fork_from": source}


def _from_stored(values: Values, stored: Values, folder: RunFolder, reporter: Reporter) -> Values:
    refuse_code_from_files(stored, values)
    if stored["tokenizer"].startswith("/") and not Path(stored["tokenizer"]).exists():  # the source model may be gone
        stored["tokenizer"] = str(newest_with(folder.checkpoints, TOKENIZER_FILES) or stored["tokenizer"])
    values = {name: value for name, value in values.items() if (name, value) != ("exchange", "auto")}
    if (source := values.pop("fork_from", None)) and not saved_steps(folder.checkpoints):
        values["fork_from"] = _find_source(source, reporter)
    values.pop("branch_from", None)  # the stored one is the checkpoint that it then meant
    return merge(stored, values)


def default_out(values: Values) -> str:
    if "branch_from" in values:
        parent = Path(values["branch_from"])
        run = parent.parent.parent if parent.parent.name == "checkpoints" else parent
        return str(Path("runs", f"{run.name}-branch"))
    published = "model" not in values and "fork_from" in values and hub.hub_id(values["fork_from"])
    model = Path(published).name if published else model_label(values.get("model", Settings.model))
    return str(Path("runs", f"{model}-{rule_name(values.get('opt', Settings.opt))}"))


def _trained_model_lr(values: Values, machine: Machine, ranks: int, reporter: Reporter) -> float:
    from_scratch = resolve(values, machine, ranks, Reporter()).lr
    lr = float(f"{from_scratch * TRAINED_MODEL_SHARE:g}")
    reporter.note(f"The learning rate {lr:g} is for a trained model; from scratch it would be {from_scratch:g}.")
    return lr


def configure(overrides: Overrides, machine: Machine, ranks: int, reporter: Reporter) -> Settings:
    """Resolves a run's settings. With `resume`, the run's own config.yaml stands in for the defaults."""
    values = {"out": default_out(overrides.values)} | overrides.values
    folder = RunFolder(Path(values["out"]))
    stored = folder.stored_settings() if values.get("resume") else None
    if stored:
        stored["model"] = find_model(stored["model"])
        values = _from_stored(values, stored, folder, reporter)
    elif "branch_from" in values:
        values = branch.branch_values(values, reporter)
    elif "fork_from" in values:
        values = _from_fork(values, reporter)

    engine = ENGINES[values.get("engine", Settings.engine)]
    ranks = ranks if engine.compresses else 1
    if "fork_from" in values and "lr" not in values:  # a run that resumes has stored its own
        values["lr"] = _trained_model_lr(values, machine, ranks, reporter)
    settings = engine.complete(resolve(values, machine, ranks, reporter))
    if stored:
        check_unchanged(identity_settings(Settings(**stored)), identity_settings(settings), folder.path)
    if settings.tracker:
        require_package(settings.tracker, f"--tracker {settings.tracker}")
    return settings


def _checkpoint_with(settings: Settings, names: list[str]) -> Path | None:
    """Finds the newest checkpoint in which these files are intact. A branch that has none yet uses its parent's."""
    checkpoints = RunFolder(Path(settings.out)).checkpoints
    return (
        Path(settings.branch_from)
        if settings.branch_from and not saved_steps(checkpoints)
        else newest_with(checkpoints, names)
    )


def _vocabulary(settings: Settings, tokens: int) -> int:
    """Gives the embedding's number of rows. Continued pretraining keeps that of its source."""
    if not settings.fork_from:
        return padded_vocabulary(tokens)
    saved = _checkpoint_with(settings, ["config.json"])
    config = (saved or _source_folder(settings.fork_from)) / "config.json"
    size = read_mapping(config).get("vocab_size", 0)
    if not isinstance(size, int) or size < tokens:
        raise BadInput(f"{config} has a vocabulary of {size}, and the tokenizer needs {tokens:,}")
    return size


def planned_model(settings: Settings) -> ModelSpec:
    """Makes the model's spec without preparing any data and, for the default tokenizer, without the network."""
    if folder := prepared_folder(settings.data):
        tokens = saved_tokenizer(folder).size
    else:
        tokens = T5_SIZE if settings.tokenizer == "t5" else load_tokenizer(settings.tokenizer).size
    model = model_spec(settings.model, _vocabulary(settings, tokens), settings.seq_len)
    if settings.activation_checkpointing:
        model.check_recompute()
    return model


def _start(settings: Settings, model: ModelSpec) -> Identity:
    """Fingerprints the weights of `--fork-from`. Once the run has a checkpoint, it needs their source no more."""
    checkpoints = RunFolder(Path(settings.out)).checkpoints
    if saved_steps(checkpoints) or not settings.fork_from:
        start = newest_manifest(checkpoints).get("identity", {}).get("start")
        return {"start": start} if start else {}
    if record := joined.read_record(settings.fork_from):
        return {"start": record["start"]}
    source = Path(settings.fork_from)
    model.check_weights(source)
    return {
        "start": by_content(str(source), digest([file_digest(x) for x in sorted(source.glob("model*.safetensors"))]))
    }


def _rule_entry(opt: str) -> dict[str, str]:
    rule_file = RULE_FILE.fullmatch(opt)
    return by_content(opt, file_digest(Path(rule_file[1]))[:16] if rule_file else opt)


def _with_weights(settings: Settings, reporter: Reporter) -> Settings:
    """Downloads the weights of a hub id. config.yaml then records their folder, and with it the hub's revision."""
    if not settings.fork_from or Path(settings.fork_from).is_absolute():
        return settings
    reporter.note(f"Fetching the weights of {settings.fork_from} into the hub's cache.")
    return replace(settings, fork_from=str(_source_folder(settings.fork_from, hub.WHOLE)))


def _inheritance(
    settings: Settings, store: Store, tokenizer: Tokenizer, reporter: Reporter
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Gives the side files and special token ids of the run's model. Continued pretraining takes them from its
    source, and later from its own checkpoints."""
    own, checkpoints = read_side_files(store.folder), RunFolder(Path(settings.out)).checkpoints
    if not settings.fork_from:
        return own, {}
    if saved_steps(checkpoints) or settings.branch_from:
        generation = [GENERATION] if GENERATION in newest_manifest(checkpoints).get("files", ()) else []
        saved = _checkpoint_with(settings, ["config.json", *TOKENIZER_FILES, *generation])
        if not saved:  # the resume will say what is damaged
            return own, {}
        return read_side_files(saved), token_ids_in(read_mapping(saved / "config.json"))
    source = Path(settings.fork_from)
    try:
        theirs = load_tokenizer(str(source))
    except BadInput:  # it holds weights alone, and the user has named a tokenizer
        return own, {}
    if theirs.pipeline.get_vocab() != tokenizer.pipeline.get_vocab():
        reporter.warn(
            f"{source} was trained with another tokenizer than {settings.tokenizer}. Its embeddings will not fit the "
            "tokens at first, and its chat template and generation settings are not kept."
        )
        return own, {}
    return inherit(own, source), token_ids_in(read_mapping(source / "config.json"))


def _describe_model(model: ModelSpec, reporter: Reporter) -> None:
    if not model.fast:
        reporter.note(
            f"{model_type(model.shape)} has no fast path, so it takes transformers' own forward pass, which is not "
            "compiled and holds all its logits at once."
        )
    if model.has_dropout:
        reporter.note("The model's dropout is off, so that the result does not depend on ranks or restarts.")


def _rows_entries(settings: Settings, mixture: Mixture) -> Identity:
    names = ", ".join(sources(settings.data))
    train = "+".join(each.trail.fingerprint for each in mixture.ingredients)
    validation = "+".join(each.store.checksum("validation", each.validation.count) for each in mixture.ingredients)
    return {
        "train_rows": by_content(names, train),
        "validation_rows": by_content(settings.val_data or names, validation),
    }


def make_job(settings: Settings, machine: Machine, planned: ModelSpec, reporter: Reporter) -> Job:
    _describe_model(planned, reporter)
    settings, origin = _with_weights(settings, reporter), branch.origin(settings)
    identity = identity_settings(settings) | ({"start": origin["start"]} if origin else _start(settings, planned))
    if origin:  # before the long work
        branch.check_kept(origin["identity"], identity)
    requests, length = (
        data_requests(settings),
        {name: getattr(settings, name) for name in ("steps", "batch_size", "seed")},
    )
    mixture = prepare_mixture(requests, settings.mix, reporter, **length, parent=origin and origin["position"])
    store = mixture.ingredients[0].store
    tokenizer = saved_tokenizer(store.folder)
    identity |= {"rule": _rule_entry(settings.opt), "tokenizer": by_content(settings.tokenizer, tokenizer.identity())}
    if settings.rest_opt and RULE_FILE.fullmatch(settings.rest_opt):
        identity["rest_rule"] = _rule_entry(settings.rest_opt)
    identity |= _rows_entries(settings, mixture)
    if origin:
        branch.check_kept(origin["identity"], identity)
    side_files, token_ids = _inheritance(settings, store, tokenizer, reporter)
    model = model_spec(settings.model, planned.vocabulary, settings.seq_len, tokenizer.end, token_ids)
    if model_type(model.shape) != "llama" and is_misread(side_files, model.config):
        reporter.warn(
            f"beside a {model_type(model.shape)} model, AutoTokenizer takes any tokenizer for that family's own. Open "
            "this run's with PreTrainedTokenizerFast.from_pretrained, or train with the family's --tokenizer."
        )
    files = [entry for request in requests for entry in file_roles(request)]
    return Job(settings, machine, mixture, model, side_files, identity, origin, files)
