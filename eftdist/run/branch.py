"""`--branch-from`: a new run that goes on from a checkpoint, with its state and its place in the data."""

from dataclasses import replace
from pathlib import Path

from eftdist.data.chat_template import with_template
from eftdist.data.tokenizer import Tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.models.shapes import find_model
from eftdist.reporter import Reporter
from eftdist.rounds.budget import Ending
from eftdist.run.checkpoint.format import MANIFEST, read_manifest, saved_steps, verify_own
from eftdist.run.checkpoint.resume import Checkpoint, open_checkpoint
from eftdist.run.checkpoint.run_folder import RunFolder, stored_values
from eftdist.run.config.asked import (
    Asked,
    Values,
    as_settings,
    merge,
    refuse_code_from_files,
    usual_eval_every,
    without_auto,
)
from eftdist.run.config.identity import Identity, differences
from eftdist.run.config.paper import fine_tuning_lr
from eftdist.run.config.schedule import LrSchedule, as_it_ends, saved_budget
from eftdist.run.config.settings import KEPT, LENGTH, ROUNDS, SCHEDULE, Settings, names_where
from eftdist.run.start import Start

_STEPS_TO_LOWER = 100  # whoever lowers the rate is often in a hurry, and a fall needs no warm-up


def find_parent(path: str) -> Path:
    """Gives the checkpoint that `path` names, or the newest one if it names a run."""
    saved = saved_steps(Path(path, "checkpoints"))
    folder = saved[max(saved)] if saved else Path(path)
    if not (folder / MANIFEST).is_file():
        raise BadInput(
            f"--branch-from {path} is not a checkpoint, nor a run that has one. --fork-from takes weights alone."
        )
    return folder


def _new_schedule(parent: Settings, step: int, given: Values, wanted: Settings, reporter: Reporter) -> Values:
    """Makes a schedule over the branch's own steps. It starts at the parent's last rate, so the loss does not jump.
    One that goes on past a parent that has finished, or has nearly decayed, warms up to the parent's peak again."""
    rate, warming = LrSchedule(parent).rate(step), max(0, parent.start_step + parent.warmup - step)
    warms_again = step >= parent.steps or (wanted.steps > parent.steps and rate < parent.lr / 4)
    peak = given.get("lr", parent.lr if warming or warms_again else rate)
    if peak != parent.lr and "lr" not in given:
        reporter.note(f"The branch goes on from its parent's rate, {rate:.3g}. --lr warms it up to another peak.")
    steps = wanted.steps - step
    ramp = min(warming, steps // 2) or steps // 10
    warmup = 0
    if peak > rate:
        warmup = ramp
    elif peak < rate:
        warmup = min(ramp, _STEPS_TO_LOWER)
    values = {"schedule_start": [step, rate], "lr": peak, "warmup": warmup}
    if parent.rest_lr:
        values["rest_lr"] = parent.rest_lr * peak / parent.lr
    floor = None if wanted.schedule == "constant" else parent.min_lr
    decay = None
    if parent.decay_steps and wanted.schedule == parent.schedule:  # it keeps its share, as far as there is room
        first = parent.start_step
        decay = round(parent.decay_steps * (wanted.steps - first) / (parent.steps - first))
        decay = min(decay, steps - as_settings({"steps": steps, "warmup": given.get("warmup", warmup)}).warmup) or None
    return values | {"decay_steps": decay, "min_lr": floor and min(floor, peak)}


def branch_values(asked: Asked, reporter: Reporter) -> Values:
    """Gives the parent's settings, overridden by those that were given."""
    given = asked.values
    folder = find_parent(given["branch_from"])
    manifest = read_manifest(folder)
    stored = stored_values(manifest.get("settings"), folder) or RunFolder(folder.parent.parent).stored_settings()
    if not stored:
        raise BadInput(f"{folder} does not hold its settings, so keep it in its run's folder, beside config.yaml")
    refuse_code_from_files(stored, given)
    stored["model"] = find_model(stored["model"])
    template = stored.get("chat_template")  # the tokens that it added stay under another
    has_own_tokens = template and given.get("chat_template", template) != template
    if has_own_tokens or (stored["tokenizer"].startswith("/") and not Path(stored["tokenizer"]).exists()):
        stored["tokenizer"] = str(folder)
    given = counted_on(asked, stored, manifest["step"], is_relative=False)
    state = saved_budget(manifest)
    ending = state.ending_now() if state else None
    return next_values(stored, manifest["step"], ending, given, str(folder), reporter) | {"branch_from": str(folder)}


def counted_on(asked: Asked, parent: Values, step: int, is_relative: bool) -> Values:
    """A length that is relative, or that comes from a recipe, counts from the branch's own start."""
    given = asked.values
    if not given.keys() & names_where(LENGTH) or (asked.types_length and not is_relative):
        return given
    return merge(given, {"steps": step + as_settings(merge(parent, without_auto(given))).steps})


def _stretched(values: Values, most_steps: int) -> Values:
    """Lets a schedule run to `most_steps`, with the same share of its steps for the decay."""
    s = as_settings(values)
    if most_steps <= s.steps:
        return values
    values = values | {"steps": most_steps, "warmup": s.warmup}
    if s.decay_steps:
        first = s.start_step + s.warmup
        values["decay_steps"] = s.decay_steps * (most_steps - first) // max(1, s.steps - first)
    return values


def next_values(
    stored: Values, step: int, ending: Ending | None, given: Values, parent_name: str, reporter: Reporter
) -> Values:
    """Gives the settings of a branch, or of a project's next stage, that goes on after a step of a stored run.
    `ending` is that run's, if it has a budget. Unless a new length is given, the branch gets the time that is left."""
    most_steps, seconds_left = stored["steps"], 0
    if ending:
        seconds_left = round(stored["budget"] if ending.seconds_left is None else ending.seconds_left)
    stored, given = dict(as_it_ends(stored, ending)), without_auto(given)
    keeps_budget = seconds_left > 0 and not given.keys() & {"steps", "tokens", "budget"}
    if keeps_budget:
        given["budget"] = seconds_left
    parent, wanted = Settings(**stored), as_settings(merge(stored, given))
    if wanted.steps <= step:
        raise BadInput(
            f"{parent_name} is at step {step:,}, and --steps counts from the first run's start. Give more steps."
        )
    if wanted.chat_template and not parent.chat_template and "lr" not in given:
        given["lr"] = fine_tuning_lr(stored)
        wanted = replace(wanted, lr=given["lr"])
    changes_schedule = any(getattr(wanted, name) != getattr(parent, name) for name in names_where(SCHEDULE))
    has_own_schedule = keeps_budget or changes_schedule
    if has_own_schedule:
        stored |= _new_schedule(parent, step, given, wanted, reporter)

    replaced = ["epochs"]  # the settings that the branch does not inherit
    if wanted.exchange != parent.exchange:
        replaced += names_where(ROUNDS)
        if parent.opt != "muon":  # Muon's lead belongs to its β. The other optimizers' default follows --exchange
            replaced.append("lead")
    if given.keys() & {"link", "sync_every"}:
        replaced += ["sync_every", "follow_link"]
    if wanted.data != parent.data:
        replaced += ["mix", "val_data"]
        stored["may_cut_chats"] = "seq_len" in given or parent.seq_len != Settings.seq_len
    inherited = {name: value for name, value in stored.items() if name not in replaced and value is not None}
    values = merge(inherited, given)
    if has_own_schedule and parent.eval_every and "eval_every" not in given:
        values["eval_every"] = min(parent.eval_every, usual_eval_every(as_settings(values)))
    if wanted.schedule == "wsd" and not given.keys() & {"eval_at", "budget"}:  # so that it can be extended in its turn
        values["eval_at"] = sorted({*wanted.eval_at, LrSchedule(as_settings(values)).last_step_at_peak})
    return _stretched(values, most_steps) if keeps_budget else values


def check_kept(parent: Identity, branch: Identity) -> None:
    names = [name for name in names_where(KEPT) if name in branch]
    changes = differences({name: parent.get(name) for name in names}, branch)
    if changes:
        name, old, new = changes[0]
        raise BadInput(
            f"a branch keeps its parent's optimizer state, so {name} must stay {old}, and cannot be {new}. "
            "To change that setting, start a new run with --fork-from."
        )


def check_tokenizer(start: Start, name: str, tokenizer: Tokenizer) -> None:
    """A branch's tokenizer is its parent's, with any tokens that a chat template adds. Later, resuming checks it."""
    if start.has_checkpoint:
        return
    parent = saved_tokenizer(Path(str(start.source)))
    template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else None
    if not (tokenizer.gives_same_ids(parent) or tokenizer.gives_same_ids(with_template(parent, template))):
        raise BadInput(
            f"a branch keeps its parent's state, so the tokenizer must stay, and cannot be {name}. "
            "To change the tokenizer, start a new run with --fork-from."
        )


def parent_checkpoint(folder: Path, settings: Settings, verifies: bool) -> Checkpoint:
    manifest = read_manifest(folder)
    if verifies:
        verify_own(folder, manifest)
    converts = any(manifest["identity"].get(name) != getattr(settings, name) for name in ("exchange", "sync_every"))
    for name in ("fragments", "hidden_turns"):
        converts = converts or manifest["identity"].get(name, getattr(settings, name)) != getattr(settings, name)
    return replace(open_checkpoint(folder), converts=converts)
