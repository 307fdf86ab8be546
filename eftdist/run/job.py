"""All that a node makes ready before its ranks start: the settings, the model's spec, the data and the identity."""

import glob
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eftdist.data.chat_template import ChatTemplate, with_template
from eftdist.data.corpus import Corpus, open_corpus
from eftdist.data.stream.position import DataPosition
from eftdist.data.tokenizer import GPT2, GPT2_SIZE, T5_SIZE, TOKENIZER_FILES, load_tokenizer, saved_tokenizer
from eftdist.errors import require_package
from eftdist.launcher.hardware import Machine
from eftdist.models.architectures import TokenIds, declare_context
from eftdist.models.shapes import find_model, model_label, model_type, padded_vocabulary
from eftdist.models.side_files import is_misread, stopping_at
from eftdist.models.spec import ModelSpec, model_spec
from eftdist.reporter import Reporter
from eftdist.run import branch, continuing
from eftdist.run.checkpoint.format import newest_with, saved_steps
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import (
    Asked,
    Values,
    data_draw,
    data_request,
    merge,
    prepared_folder,
    read_config,
    refuse_code_from_files,
    without_auto,
)
from eftdist.run.config.identity import Identity, by_content, check_unchanged, identity_settings
from eftdist.run.config.paper import TRAINED_MODEL_SHARE
from eftdist.run.config.resolve import resolve
from eftdist.run.config.rule_files import rule_name
from eftdist.run.config.settings import AUTO, RULE_FILE, Measured, Settings
from eftdist.run.data_identity import data_entries
from eftdist.run.engines.kinds import ENGINES
from eftdist.run.start import Start
from eftdist.storage import file_digest


@dataclass(frozen=True)
class Job:
    settings: Settings
    machine: Machine
    corpus: Corpus
    model: ModelSpec
    side_files: dict[str, bytes]  # the tokenizer and the like; in memory, since their source may be deleted meanwhile
    identity: Identity
    start: Start

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.out))

    def with_measured(self, measured: Measured) -> "Job":
        """Fills in what the settings have left open."""
        s = self.settings
        s = replace(s, **{name: value for name, value in asdict(measured).items() if getattr(s, name) is None})
        return replace(self, settings=s, identity=self.identity | {"sync_every": s.sync_every})


def _from_stored(values: Values, stored: Values, folder: RunFolder, reporter: Reporter) -> Values:
    refuse_code_from_files(stored, values)
    if stored["tokenizer"].startswith("/") and not Path(stored["tokenizer"]).exists():  # the source model may be gone
        stored["tokenizer"] = str(newest_with(folder.checkpoints, TOKENIZER_FILES) or stored["tokenizer"])
    values = {name: value for name, value in without_auto(values).items() if (name, value) != ("exchange", AUTO)}
    if (source := values.pop("fork_from", None)) and not saved_steps(folder.checkpoints):
        values["fork_from"] = continuing.find_source(source, reporter)
    values.pop("branch_from", None)  # the stored one is the checkpoint that it then meant
    return merge(stored, values)


def default_out(values: Values) -> str:
    if "branch_from" in values:
        parent = Path(values["branch_from"])
        run = parent.parent.parent if parent.parent.name == "checkpoints" else parent
        return str(Path("runs", f"{run.name}-branch"))
    opt = rule_name(values.get("opt", Settings.opt))
    by_shape = Path("runs", f"{model_label(values.get('model', Settings.model))}-{opt}")
    if "budget" in values and not values.keys() & {"model", "fork_from"}:  # the size may differ from day to day
        return str(Path("runs", f"{values['budget'] / 3600:.3g}h-{opt}"))
    if "model" in values or "fork_from" not in values:
        return str(by_shape)
    source, name = Path(values["fork_from"]), continuing.source_name(values["fork_from"])
    # Earlier releases gave a fork other names, and a source that is gone can no longer tell its optimizer.
    others = [by_shape, Path("runs", f"{name}-{opt}")]
    others += [] if source.exists() or "opt" in values else sorted(Path("runs").glob(f"{glob.escape(name)}-*"))
    for other in others if values.get("resume") else ():
        if Path((RunFolder(other).stored_settings() or {}).get("fork_from", "")).is_relative_to(source):
            return str(other)
    opt = rule_name(values.get("opt") or (continuing.run_settings(source) or read_config("finetune"))["opt"])
    return str(Path("runs", f"{name}-{opt}"))


def _trained_model_lr(values: Values, machine: Machine, ranks: int, reporter: Reporter) -> float:
    from_scratch = resolve(values, machine, ranks, Reporter()).lr
    lr = float(f"{from_scratch * TRAINED_MODEL_SHARE:g}")
    reporter.note(f"The learning rate {lr:g} is for a trained model; from scratch it would be {from_scratch:g}.")
    return lr


def own_settings(values: Values) -> Values | None:
    """Gives the config.yaml of a run that resumes."""
    return RunFolder(Path(values.get("out") or default_out(values))).stored_settings() if values.get("resume") else None


def configure(asked: Asked, machine: Machine, ranks: int, reporter: Reporter) -> Settings:
    """Resolves a run's settings. With `resume`, the run's own config.yaml stands in for the defaults."""
    values = {"out": default_out(asked.values)} | asked.values
    folder = RunFolder(Path(values["out"]))
    stored = own_settings(values)
    if stored:
        stored["model"] = find_model(stored["model"])
        # What a built-in recipe suggests is left out, since the recipe may have changed since the run began.
        values = _from_stored({"out": values["out"]} | asked.typed, stored, folder, reporter)
    elif "branch_from" in values:
        values = branch.branch_values(asked, reporter) | {"out": values["out"]}
    elif "fork_from" in values:
        values = continuing.source_values(values, reporter)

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


def planned_model(settings: Settings) -> ModelSpec:
    """Makes the model's spec without preparing any data and, for the default tokenizers, without the network."""
    folder = prepared_folder(settings.data)
    known_size = {"t5": T5_SIZE, GPT2: GPT2_SIZE}.get(settings.tokenizer)
    if known_size and not (folder or settings.fork_from or settings.chat_template):
        vocabulary = padded_vocabulary(known_size)
    else:
        tokenizer = saved_tokenizer(folder) if folder else load_tokenizer(settings.tokenizer)
        tokenizer = with_template(tokenizer, settings.chat_template)
        if settings.chat_template:
            _ = ChatTemplate(tokenizer).turn_end  # refuses a template that cannot work, before any long work
        start = Start.find(settings)
        if start.is_fine_tuning or (start.origin and settings.chat_template):
            vocabulary = continuing.source_vocabulary(start, tokenizer)
        else:
            vocabulary = padded_vocabulary(tokenizer.size)
    model = model_spec(settings.model, vocabulary, settings.seq_len)
    if settings.activation_checkpointing:
        model.check_recompute()
    return model


def _rule_entry(opt: str) -> dict[str, str]:
    rule_file = RULE_FILE.fullmatch(opt)
    return by_content(opt, file_digest(Path(rule_file[1]))[:16] if rule_file else opt)


def _side_files(
    settings: Settings, start: Start, corpus: Corpus, reporter: Reporter
) -> tuple[dict[str, bytes], TokenIds]:
    """Gives the files that are saved beside the weights, and the special token ids for config.json."""
    tokenizer = corpus.tokenizer
    if start.is_fine_tuning:
        files, token_ids = continuing.inheritance(settings, start, tokenizer, reporter)
    else:  # the tokenizer's limit on length was that of another model
        kept = {name: value for name, value in tokenizer.settings.items() if name != "model_max_length"}
        files, token_ids = replace(tokenizer, settings=kept).files(), {}
    start_token = tokenizer.start_token or tokenizer.settings.get("bos_token")
    if start_token:
        token_ids = {"bos_token_id": tokenizer.pipeline.token_to_id(start_token)} | token_ids
    chats = settings.chat_template or corpus.has_chats
    ends = [tokenizer.end, *(ChatTemplate(tokenizer).stop_tokens if chats else ())]
    files = stopping_at(files, token_ids.get("eos_token_id", tokenizer.end), ends)
    return files, token_ids


def _describe_model(model: ModelSpec, reporter: Reporter) -> None:
    if not model.fast:
        reporter.note(
            f"{model_type(model.shape)} has no fast path, so it takes transformers' own forward pass, which is not "
            "compiled and holds all its logits at once."
        )
    if model.has_dropout:
        reporter.note("The model's dropout is off, so that the result does not depend on ranks or restarts.")


def make_job(
    settings: Settings, machine: Machine, planned: ModelSpec, reporter: Reporter, position: DataPosition | None = None
) -> Job:
    """`position` is that of a project under way, for a node that has no checkpoint of its own."""
    _describe_model(planned, reporter)
    settings = continuing.with_downloaded_weights(settings, reporter)
    start = Start.find(settings)
    first_weights = start.known_weights()
    if start.reads_trained_model and start.weights:
        settings = continuing.with_stored_shape(settings, start.weights, planned, reporter)
        first_weights = continuing.weights_entry(start.weights, planned)
    identity = identity_settings(settings) | first_weights
    if start.origin:  # before the long work
        branch.check_kept(start.origin["identity"], identity)
    own = start.position or position
    corpus = open_corpus(data_request(settings), data_draw(settings), reporter, own, start.parent_position)
    tokenizer = corpus.tokenizer
    identity |= {"rule": _rule_entry(settings.opt), "tokenizer": by_content(settings.tokenizer, tokenizer.identity())}
    if settings.rest_opt and RULE_FILE.fullmatch(settings.rest_opt):
        identity["rest_rule"] = _rule_entry(settings.rest_opt)
    identity |= data_entries(corpus)
    if start.origin:
        branch.check_tokenizer(start, settings.tokenizer, tokenizer)
    settings = replace(settings, commits=corpus.opened.commits or None)
    side_files, token_ids = _side_files(settings, start, corpus, reporter)
    vocabulary = continuing.grown_vocabulary(settings, start, planned.vocabulary, corpus, reporter)
    model = replace(
        model_spec(settings.model, vocabulary, settings.seq_len, tokenizer.end, token_ids), init=settings.init
    )
    if not start.is_fine_tuning:
        declare_context(model.config, settings.seq_len)
    if model_type(model.shape) != "llama" and is_misread(side_files, model.config):
        reporter.warn(
            f"beside a {model_type(model.shape)} model, AutoTokenizer takes any tokenizer for that family's own. Open "
            "this run's with PreTrainedTokenizerFast.from_pretrained, or train with the family's --tokenizer."
        )
    return Job(settings, machine, corpus, model, side_files, identity, start)
