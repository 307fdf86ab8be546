"""All that a node makes ready before its ranks start: the settings, the model's spec, the tokens and the identity."""

from dataclasses import dataclass
from pathlib import Path

from eftdist.checkpoint.format import find_weights, newest_manifest, newest_with, saved_steps
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster.hardware import Machine
from eftdist.config.identity import Identity, by_content, check_unchanged, identity_settings
from eftdist.config.overrides import Overrides, Values, data_request, merge, refuse_code_from_files
from eftdist.config.resolve import resolve
from eftdist.config.rule_files import rule_name
from eftdist.config.settings import RULE_FILE, Settings
from eftdist.config_files import read_mapping
from eftdist.data.cache import is_prepared, prepare
from eftdist.data.rows import Rows
from eftdist.data.store import Store
from eftdist.data.tokenizer import T5_SIZE, load_tokenizer, saved_tokenizer
from eftdist.engines.kinds import ENGINES
from eftdist.errors import BadInput, require_package
from eftdist.models.shapes import find_model, model_label, padded_vocabulary
from eftdist.models.spec import ModelSpec, model_spec
from eftdist.reporter import Reporter
from eftdist.storage import digest, file_digest

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Job:
    settings: Settings
    machine: Machine
    store: Store
    model: ModelSpec
    side_files: dict[str, bytes]  # of the model's folder. In memory, since their source may go while the run lasts
    identity: Identity

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.out))

    def rows(self, split: str) -> Rows:
        request = data_request(self.settings)
        return Rows(self.store, split, request.train_rows if split == "train" else request.val_rows)


def _from_fork(values: Values, reporter: Reporter) -> Values:
    """The weights bring their shape and, unless another is named, their tokenizer."""
    weights = find_weights(Path(values["fork_from"]), reporter)
    inherited = {"model": find_model(str(weights))}
    if not is_prepared(values.get("data", "")):
        inherited["tokenizer"] = str(weights)
    return inherited | values | {"fork_from": str(weights)}


def _from_stored(values: Values, stored: Values, folder: RunFolder) -> Values:
    refuse_code_from_files(stored, values)
    if stored["tokenizer"].startswith("/") and not Path(stored["tokenizer"]).exists():  # as a fork's source may be
        stored["tokenizer"] = str(newest_with(folder.checkpoints, _TOKENIZER_FILES) or stored["tokenizer"])
    return merge(stored, {name: value for name, value in values.items() if (name, value) != ("exchange", "auto")})


def configure(overrides: Overrides, machine: Machine, ranks: int, reporter: Reporter) -> Settings:
    """With `resume`, the run's own config.yaml stands in for the defaults."""
    values = overrides.values
    name = f"{model_label(values.get('model', Settings.model))}-{rule_name(values.get('opt', Settings.opt))}"
    values = {"out": str(Path("runs", name))} | values
    folder = RunFolder(Path(values["out"]))
    stored = folder.stored_settings() if values.get("resume") else None
    if stored:
        stored["model"] = find_model(stored["model"])
        values = _from_stored(values, stored, folder)
    elif "fork_from" in values:
        values = _from_fork(values, reporter)

    engine = ENGINES[values.get("engine", Settings.engine)]
    settings = engine.complete(resolve(values, machine, ranks if engine.compresses else 1, reporter))
    if stored:
        check_unchanged(identity_settings(Settings(**stored)), identity_settings(settings), folder.path)
    if settings.tracker:
        require_package(settings.tracker, f"--tracker {settings.tracker}")
    return settings


def _vocabulary(settings: Settings, tokens: int) -> int:
    """A fork keeps its source's tables as they are."""
    if not settings.fork_from:
        return padded_vocabulary(tokens)
    saved = newest_with(RunFolder(Path(settings.out)).checkpoints, ["config.json"])
    config = Path(saved or settings.fork_from, "config.json")
    size = read_mapping(config).get("vocab_size", 0)
    if size < tokens:
        raise BadInput(f"{config} has a vocabulary of {size:,}, and the tokenizer needs {tokens:,}")
    return size


def planned_model(settings: Settings) -> ModelSpec:
    """Without preparing any data and, for the default tokenizer, without the network."""
    if is_prepared(settings.data):
        tokens = saved_tokenizer(Path(settings.data)).size
    else:
        tokens = T5_SIZE if settings.tokenizer == "t5" else load_tokenizer(settings.tokenizer).size
    return model_spec(settings.model, _vocabulary(settings, tokens), settings.seq_len)


def _start(settings: Settings, model: ModelSpec) -> Identity:
    """The weights that a fork began with. Once it has a checkpoint, their source is needed no more."""
    checkpoints = RunFolder(Path(settings.out)).checkpoints
    if saved_steps(checkpoints) or not settings.fork_from:
        start = newest_manifest(checkpoints).get("identity", {}).get("start")
        return {"start": start} if start else {}
    source = Path(settings.fork_from)
    model.check_weights(source)
    return {
        "start": by_content(str(source), digest([file_digest(x) for x in sorted(source.glob("model*.safetensors"))]))
    }


def _rule_entry(opt: str) -> dict[str, str]:
    rule_file = RULE_FILE.fullmatch(opt)
    return by_content(opt, file_digest(Path(rule_file[1]))[:16] if rule_file else opt)


def make_job(settings: Settings, machine: Machine, planned: ModelSpec, reporter: Reporter) -> Job:
    identity = identity_settings(settings) | _start(settings, planned)  # before the long work
    request = data_request(settings)
    store = prepare(request, reporter)
    tokenizer = saved_tokenizer(store.folder)
    identity |= {"rule": _rule_entry(settings.opt), "tokenizer": by_content(settings.tokenizer, tokenizer.identity())}
    identity |= {"rest_rule": _rule_entry(settings.rest_opt)} if RULE_FILE.fullmatch(settings.rest_opt or "") else {}
    for split, name, rows in (("train", None, request.train_rows), ("validation", settings.val_data, request.val_rows)):
        fingerprint = store.checksum(split, min(rows, store.rows(split)))
        identity[f"{split}_rows"] = by_content(name or settings.data, fingerprint)
    model = model_spec(settings.model, planned.vocabulary, settings.seq_len, tokenizer.end)
    side_files = {name: (store.folder / name).read_bytes() for name in _TOKENIZER_FILES}
    return Job(settings, machine, store, model, side_files, identity)
