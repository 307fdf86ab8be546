"""`eftdist change`: the owner begins the project's next stage. It is a branch from the coordinator's weights.

The owner needs no copy of data that stays as it is. Every stage states its data, and a node with other data is refused.
"""

import math
import secrets
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from eftdist.data.stream.position import DataPosition
from eftdist.errors import BadInput
from eftdist.launcher.hardware import Machine
from eftdist.member import join, shared_data
from eftdist.member.description import (
    LOCAL_FILES,
    corpus_files,
    describe_stage,
    described_sources,
    model_files,
    shared_settings,
    stated_position,
    without_paths,
)
from eftdist.member.recipe import StageRecipe
from eftdist.reporter import Reporter
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.visitor import Description
from eftdist.run import branch
from eftdist.run.config.identity import by_content, identity_settings
from eftdist.run.config.overrides import SPARE_ROWS, Values, as_settings, merge, sources
from eftdist.run.config.resolve import resolve
from eftdist.run.config.schedule import LrSchedule, as_it_ends
from eftdist.run.config.settings import RECIPE, Settings, flag
from eftdist.run.data_identity import sources_entry, stated_data
from eftdist.run.job import Job, make_job, planned_model
from eftdist.storage import file_digest
from eftdist.units import show_duration

_ANY_MACHINE = Machine(0, "CPU", 2**40, False, 1, None)
# Beside what every branch keeps: these decide how the coordinator stores the weights, or only matter at the start.
FIXED = ("tokenizer", "fork_from", "branch_from", "exchange", "fragments", "shapes", "init")
_NEW_DATA = {"data", "val_data", "chat_template"}
_SHAPE_THE_LOSS = ("mix", "seq_len", "document_attention", "eval_rows", "text_column", "txt_documents")
_OF_THE_FIRST_STAGE = ("is_fork", "precision", "tokenizer_name", "base_name")


def _parent_values(run: p.Run, given: Values) -> Values:
    settings = StageRecipe.of(run).settings
    values = join.checked_settings(settings)
    values |= join.own_rule_files(values, given) | {"tokenizer": "bytes"}
    for setting in ("data", "val_data"):
        names = described_sources(settings, setting)
        if names:
            values[setting] = join.as_setting(names)
    return values


def _tokens_in(seconds: float, now: Description, status: dict[str, Any]) -> float:
    """Returns how many tokens, with padding, the project trains on in this time, at its last measured speed."""
    return seconds * (status["last_steps_per_s"] or 0) * now.run.batch_size * now.run.seq_len


def _planned_for_budget(given: Values, now: Description, status: dict[str, Any]) -> Values:
    """Gives a stage under --budget its greatest length."""
    if not (tokens := _tokens_in(given["budget"], now, status)):
        raise BadInput("The coordinator has not measured the run's speed yet. Give --tokens +N beside --budget.")
    return given | {"tokens": math.ceil(SPARE_ROWS * tokens)}


def _data_position(start: Description) -> DataPosition:
    origin, position = StageRecipe.of(start.run).origin, stated_position(start)
    if position:
        return position
    if origin and start.step == start.run.first_step:  # no node has come for this stage
        return branch.position_of(origin)
    raise BadInput("the coordinator does not know the run's place in its data yet. Start any node once, and retry.")


def _position_in_new_data(job: Job, step: int) -> DataPosition:
    """Data that the owner has named anew is known by its content, even where an earlier release read a namesake."""
    position = job.corpus.position.at(step)
    return replace(position, sources=tuple(replace(each, stored_id="") for each in position.sources))


@dataclass
class _Change:
    given: Values
    is_relative: bool
    earliest_end: int  # under a budget, the stage goes on to this step even if that makes it late
    job: Job | None = None  # where the data is new
    shared_files: list[p.SharedFile] | None = None
    files: str | None = None

    def settings(self, start: Description, reporter: Reporter) -> tuple[Settings, Settings]:
        """Returns the settings before and after."""
        parent = _parent_values(start.run, self.given)
        given = branch.counted_on(self.given, parent, start.step, self.is_relative)
        values = branch.next_values(parent, start.step, start.ending, given, "the run", reporter)
        after = resolve(values | {"invite": "any", "min_nodes": 1}, _ANY_MACHINE, 1, reporter)
        before = resolve(as_it_ends(parent, start.ending) | {"invite": "any"}, _ANY_MACHINE, 1, Reporter())
        branch.check_kept(identity_settings(before), identity_settings(after))
        if bool(after.outer_beta) != bool(before.outer_beta):
            raise BadInput("a project keeps outer momentum, or keeps none, so --outer-beta cannot become 0 or leave it")
        return before, after

    def origin(self, start: Description) -> dict[str, Any]:
        weights = by_content(f"stage {start.stage.number}", f"{start.step}:{start.stage.id}")
        position = _data_position(start).as_json()
        return {"identity": StageRecipe.of(start.run).identity, "position": position, "start": weights}

    def read_new_data(self, start: Description, after: Settings, folder: Path, reporter: Reporter) -> None:
        if LOCAL_FILES in sources(after.data) + sources(after.val_data):
            raise BadInput("checking this change needs the run's own files, so give them by --data and --val-data")
        origin = self.origin(start)
        join.write_stand_in(folder, start, {"start": origin["start"], "origin": origin})
        where: Values = join.stand_in_values(StageRecipe.of(start.run).settings | {"is_branch": True}, folder)
        settings = replace(after, **where, out=str(folder))
        self.job = make_job(settings, _ANY_MACHINE, planned_model(settings), reporter)
        known = msgspec.json.decode(start.files["config.json"])["vocab_size"]
        if self.job.model.vocabulary != known:
            raise BadInput(f"the new data or template needs more tokens than the model's {known:,}")

    def next_stage(self, start: Description) -> p.NextStage:
        parent, (before, after), origin = start.run, self.settings(start, Reporter()), self.origin(start)
        parent_recipe = StageRecipe.of(parent)
        corpus, shared_files = parent_recipe.corpus, parent.shared_files
        data, position = stated_data(parent_recipe.identity), None
        if self.job:
            after = replace(after, commits=self.job.settings.commits)
            corpus, shared_files = corpus_files(self.job.corpus.opened.files), self.shared_files or []
            new_position = _position_in_new_data(self.job, start.step)
            train_rows = sources_entry(sources(after.data), new_position)
            data = without_paths(stated_data(self.job.identity) | {"train_rows": train_rows})
            position = new_position.as_json()
        kept = {name: parent_recipe.settings.get(name) for name in _OF_THE_FIRST_STAGE}
        identity = identity_settings(after) | {"start": origin["start"]} | data
        has_other_losses = self.job or any(getattr(before, name) != getattr(after, name) for name in _SHAPE_THE_LOSS)
        run = describe_stage(
            after,
            LrSchedule(after),
            StageRecipe(shared_settings(after) | kept | {"is_branch": True}, identity, origin, corpus, position),
            parameters=parent.parameters,
            blocks=parent.blocks,
            first_step=start.step,
            data_id=secrets.token_hex(8) if has_other_losses else parent.data_id,
            shared_files=shared_files,
            is_draft=True,
        )
        if run.budget:
            run.budget = replace(run.budget, earliest_end=self.earliest_end)
        return p.NextStage(run, self.files)


def _step_to_go_on_from(now: Description, status: dict[str, Any], given: Values, is_relative: bool) -> int | None:
    """A longer run on the same data goes on from before the decay, as if that had been its length all along.
    Under a budget it does so only if taking those steps again leaves most of the time for new steps."""
    parent = as_it_ends(_parent_values(now.run, given), now.ending)
    wanted = as_settings(merge(parent, branch.counted_on(given, parent, now.step, is_relative)))
    kept = [x["step"] for x in status["snapshots"] if (x["stage"], x["kind"]) == (now.stage.number, "before the decay")]
    if not kept or wanted.steps <= now.last_step or given.keys() & _NEW_DATA:
        return None
    repeated_tokens = (now.step - kept[-1]) * wanted.batch_size * wanted.seq_len
    if "budget" in given and 2 * repeated_tokens > _tokens_in(given["budget"], now, status):
        return None
    return kept[-1]


def _with_its_decay(s: Settings) -> Settings:
    return replace(s, decay_steps=LrSchedule(s).decay_steps) if s.schedule == "wsd" and not s.budget else s


def _show(before: Settings, after: Settings, start: Description, now: Description, reporter: Reporter) -> None:
    unlisted = ("schedule_start", "eval_at", "commits", "tokens", "tokenizer", "from_recipe", "budget")
    before, after = (_with_its_decay(each) for each in (before, after))
    pairs = {flag(name): (getattr(before, name), getattr(after, name)) for name in RECIPE if name not in unlisted}
    rows = [[name, *("–" if x is None else str(x) for x in pair)] for name, pair in pairs.items() if pair[0] != pair[1]]
    if not rows and start.step == now.step:
        raise BadInput("these settings are the run's already, so there is nothing to change")
    back = f"back from step {now.step:,} to stage {start.stage.number}'s snapshot"
    where = "on from the newest weights" if (start.stage, start.step) == (now.stage, now.step) else back
    end = f"in {show_duration(after.budget)}" if after.budget else f"at step {after.steps:,}"
    reporter.note(f"Stage {now.stage.number + 1} goes {where} of step {start.step:,}, and ends {end}.")
    if rows:
        reporter.table("", ["setting", f"stage {start.stage.number}", f"stage {now.stage.number + 1}"], rows)


def change(
    owner: Invite, given: Values, reporter: Reporter, *, from_step: int | None, is_relative: bool, dry_run: bool
) -> None:
    from_recipe = given.get("from_recipe", ())
    for name in (name for name in FIXED if name in given and name not in from_recipe):
        raise BadInput(f"a project keeps its {flag(name)}")
    given = {name: x for name, x in given.items() if not (name in from_recipe and name in (*FIXED, *branch.KEPT))}
    visitor.ask(owner, p.Ask("rights"))
    now, status = visitor.describe(owner), visitor.status(owner)
    if "budget" in given and not given.keys() & {"steps", "tokens"}:
        given, is_relative = _planned_for_budget(given, now, status), True
    earliest_end = 0
    if from_step is None:
        earliest_end = now.step + 1
        from_step = _step_to_go_on_from(now, status, given, is_relative)
        if from_step is not None and is_relative:  # the steps are added to the run's, wherever it then goes on from
            given, is_relative = branch.counted_on(given, _parent_values(now.run, given), now.step, True), False
    start = now if from_step is None else visitor.describe(owner, from_step)
    plan = _Change(given, is_relative, earliest_end)
    before, after = plan.settings(start, reporter)
    with tempfile.TemporaryDirectory() as scratch:
        if given.keys() & _NEW_DATA:
            plan.read_new_data(start, after, Path(scratch, "model"), reporter)
        elif after.share_data:
            raise BadInput("--share-data needs the files to share, as --data")
        _show(before, after, start, now, reporter)
        if (
            plan.job
            and not after.share_data
            and any(LOCAL_FILES in shared_settings(after)[x] for x in ("data", "val_data"))
        ):
            reporter.warn("each member must give a copy of these files as --data. --share-data sends them.")
        if dry_run:
            return
        if plan.job:
            files = shared_data.list_files(plan.job.settings) if after.share_data else {}
            shared_data.upload(owner, files, reporter)
            (packed := Path(scratch, "files")).write_bytes(msgspec.msgpack.encode(model_files(plan.job)))
            plan.shared_files, plan.files = [entry for each in files.values() for entry in each], file_digest(packed)
            visitor.upload_file(owner, packed, plan.files)
    number = visitor.begin_stage(owner, p.Change(now.stage, from_step), plan.next_stage)
    reporter.note(f"Stage {number} has begun. The boxes that are on move to it by themselves.")
