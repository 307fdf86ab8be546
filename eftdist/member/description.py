"""Describes a run to its coordinator, which passes the description on to the nodes that join."""

import re
import tempfile
from bisect import bisect_right
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from eftdist.data.stream.position import DataPosition
from eftdist.data.upgrade import read_position
from eftdist.member.recipe import CorpusFile, StageRecipe, must_match
from eftdist.parallel.flat import blocks_of
from eftdist.rounds.net.protocol import FirstWeights, Parameter, Run, SharedFile
from eftdist.rounds.net.visitor import Description
from eftdist.rounds.turns import Turns
from eftdist.run.checkpoint.model_card import public_name
from eftdist.run.checkpoint.run_folder import stored_form
from eftdist.run.config.asked import sources
from eftdist.run.config.identity import Identity, by_content, differences
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import RECIPE, RULE, RULE_FILE, SOURCE, Settings, names_where
from eftdist.run.engines.base import Engine
from eftdist.run.job import Job
from eftdist.storage import file_digest

# A node gets the files that the other settings name, or brings its own copy.
SHARED_SETTINGS = tuple(name for name in RECIPE if name not in names_where(SOURCE))
LOCAL_FILES = "local files"  # stands for a path, which would mean nothing on another machine
_MOST_BYTES_HASHED = 2**28
_MOST_FILES_LISTED = 4096  # the list must fit into one message


def shared_settings(s: Settings) -> dict[str, Any]:
    values = {name: value for name, value in stored_form(s).items() if name in SHARED_SETTINGS}
    values |= {name: Path(values[name]).name for name in names_where(RULE) if RULE_FILE.fullmatch(values.get(name, ""))}
    for setting in ("data", "val_data"):
        values[setting] = [LOCAL_FILES if Path(name).is_absolute() else name for name in sources(getattr(s, setting))]
    flags: dict[str, Any] = {
        "is_fork": bool(s.fork_from),
        "is_branch": bool(s.branch_from),
    }
    known = {"tokenizer_name": s.tokenizer, "base_name": s.fork_from}  # for the model's card
    flags |= {
        key: name and (public_name(name) or ("bytes" if name == "bytes" else LOCAL_FILES))
        for key, name in known.items()
    }
    return values | flags | {"precision": s.precision}  # that of the first weights, and of a fetched model


def described_sources(settings: dict[str, Any], setting: str) -> list[str]:
    """Lists the names in a described run's `data` or `val_data`."""
    if setting == "val_data" and settings.get("has_val_data"):  # format 4 had one at most, and always local
        return [LOCAL_FILES]
    return [str(name) for name in settings.get(setting, [])]


def _with_later_rows(failed: DataPosition, run: Run, recipe: StageRecipe) -> DataPosition:
    """Returns the position at which a stage begins that mends a failed one. It skips the rows that the failed stage
    took after this one's first step, as far as a prepared folder has rows to spare."""
    skipped = (run.went_back_from or run.first_step) - run.first_step
    if any(source.cuts for source in failed.own_sources):  # an earlier release stored just the rows of the run
        skipped = 0

    def runs_out(steps: int) -> bool:
        taken = failed.taken_at(run.steps + steps)
        return any(most is not None and rows > most for rows, most in zip(taken, recipe.most_rows, strict=False))

    skipped = bisect_right(range(1, skipped + 1), False, key=runs_out)
    return replace(failed.at(run.first_step + skipped), step=run.first_step)


def stated_position(description: Description) -> DataPosition | None:
    """Gives the project's position in its data, unless no node has come for a stage that keeps its parent's data."""
    if description.data_place:
        return DataPosition.from_bytes(description.data_place).at(description.step)
    run, recipe = description.run, StageRecipe.of(description.run)
    if run.mending and run.mending.data_place:
        failed = DataPosition.from_bytes(run.mending.data_place)
        return _with_later_rows(failed, run, recipe).at(description.step)
    if not recipe.position and (recipe.origin or len(recipe.settings["data"]) > 1):
        return None
    return read_position(recipe.position, recipe.identity, description.step).at(description.step)


def without_paths(identity: Identity) -> Identity:
    def short(entry: Any) -> Any:
        has_name = isinstance(entry, dict) and "content" in entry
        return entry | {"name": ", ".join(Path(x).name for x in entry["name"].split(", "))} if has_name else entry

    return {name: short(entry) for name, entry in identity.items()}


def corpus_files(files: list[dict[str, str]]) -> list[CorpusFile]:
    """These only serve to name a file that differs. What must match is the fingerprint of the rows."""

    def content(path: Path) -> str:
        if not path.is_file():  # it is a member of an archive
            return path.name
        size = path.stat().st_size
        return file_digest(path)[:16] if size <= _MOST_BYTES_HASHED else f"{size} bytes"

    used = [(Path(entry["path"]), entry["role"]) for entry in files if entry["role"] != "left out"]
    return [CorpusFile(path.name, role, content(path)) for path, role in used if len(used) <= _MOST_FILES_LISTED]


def differing_file(theirs: list[CorpusFile], ours: list[CorpusFile]) -> str | None:
    """Names a file by which this node's corpus differs from the run's. A file may have been renamed."""
    if not theirs or not ours:  # one of them is a prepared folder, or has too many files to list
        return None
    our_contents, their_contents = ({(each.role, each.content) for each in files} for files in (ours, theirs))
    for file in theirs:
        if (file.role, file.content) not in our_contents:
            is_here = any(each.name == file.name and each.role == file.role for each in ours)
            return f"`{file.name}` {'has other content' if is_here else 'is missing'}"
    extra = next((file for file in ours if (file.role, file.content) not in their_contents), None)
    return f"`{extra.name}` is not one of the run's files" if extra else None


def explain_difference(own_run: Run, their_run: Run) -> str:
    ours, theirs = StageRecipe.of(own_run), StageRecipe.of(their_run)
    their_identity = {}
    for name, value in their_run.must_match.items():
        is_fingerprint = isinstance(value, str) and isinstance(ours.identity.get(name), dict)
        their_identity[name] = theirs.identity.get(
            name, by_content("the run's own", value) if is_fingerprint else value
        )
    found = differences(their_identity, ours.identity)
    file = differing_file(theirs.corpus, ours.corpus)
    if file and any(name.endswith((" rows", " data")) for name, _, _ in found):
        return f"this node's data differs from the run's: {file}"
    details = "; ".join(f"{name} is {here} here and {there} in the run" for name, there, here in found)
    advice = "`eftdist join` takes the run's settings, and `eftdist change` changes them."
    return f"this node disagrees with the run: {details}. {advice}"


def _parameters(model: Any, engine: Engine) -> list[Parameter]:
    shapes = {param: list(getattr(param, "ds_shape", param.shape)) for param in model.parameters()}
    blocks = blocks_of(engine.flat_order())
    return [Parameter(name, shapes[param], blocks[param].start) for name, param in model.named_parameters()]


def _first_weights(job: Job, turns: Turns) -> FirstWeights | None:
    s = job.settings
    in_hub_cache = re.search(r"/models--([^/]+)--([^/]+)/snapshots/", str(job.start.weights))
    if turns.steps or job.start.origin or not job.model.fast or (job.start.is_fine_tuning and not in_hub_cache):
        return None
    checksums = turns.checksums()
    if in_hub_cache:
        return FirstWeights(checksums, hub_id="/".join(in_hub_cache.groups()))
    return FirstWeights(checksums, seed=s.seed, std=job.model.config.initializer_range, init=s.init)


def describe_stage(s: Settings, schedule: LrSchedule, recipe: StageRecipe, **rest: Any) -> Run:
    """`rest` are the fields that do not follow from the settings."""
    return Run(
        precision=recipe.settings["precision"],
        steps=s.steps,
        warmup_end=s.start_step + s.warmup,
        decay_from=schedule.last_step_at_peak if schedule.holds_peak else None,
        budget=schedule.state.budget if schedule.state else None,
        batch_size=s.batch_size,
        seq_len=s.seq_len,
        fragments=s.fragments,
        sync_every=s.sync_every,
        follows_link=bool(s.follow_link),
        outer_lr=s.outer_lr,
        outer_beta=s.outer_beta or 0.0,
        mends_itself=bool(s.invite),
        recipe=msgspec.msgpack.encode(recipe),
        must_match=must_match(recipe.identity),
        about={name: recipe.settings.get(name) for name in ("data", "tokenizer_name", "base_name")},
        **rest,
    )


def describe_run(
    job: Job, model: Any, engine: Engine, turns: Turns, schedule: LrSchedule, shared_files: list[SharedFile]
) -> Run:
    """Every rank must call it."""
    s, origin, first_step = job.settings, job.start.origin, 0
    if origin:
        origin = without_paths(origin) | {"identity": without_paths(origin["identity"])}
        first_step = origin["position"]["step"]
    files = corpus_files(job.corpus.opened.files) if turns.node.leads else []
    position = job.corpus.position.at(first_step).as_json()
    rows = job.corpus.typical_rows(s.eval_rows)
    return describe_stage(
        s,
        schedule,
        StageRecipe(shared_settings(s), without_paths(job.identity), origin, files, position, job.corpus.most_rows()),
        parameters=_parameters(model, engine),
        blocks=turns.state.blocks,
        cycle=turns.schedule.cycle,
        first_weights=_first_weights(job, turns),
        first_step=first_step,
        tokens_a_target=int(rows.lengths.sum()) / max(1, int(rows.predicted.sum())),
        shared_files=shared_files,
    )


def model_files(job: Job) -> dict[str, bytes]:
    """Returns all of the model's folder but its weights."""
    with tempfile.TemporaryDirectory() as folder:
        job.model.config.save_pretrained(folder)
        return job.side_files | {"config.json": Path(folder, "config.json").read_bytes()}
