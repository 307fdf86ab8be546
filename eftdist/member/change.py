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

from eftdist.data.size import CorpusSize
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
from eftdist.run.config.asked import SPARE_ROWS, Asked, Values, as_settings, data_draw, merge, sources
from eftdist.run.config.identity import by_content, identity_settings
from eftdist.run.config.resolve import resolve
from eftdist.run.config.schedule import LrSchedule, as_it_ends
from eftdist.run.config.settings import FIXED, KEPT, LENGTH, LOSS, RECIPE, Settings, flag, names_where
from eftdist.run.data_identity import sources_entry, stated_data
from eftdist.run.job import Job, make_job, planned_model
from eftdist.run.plan import length
from eftdist.run.plan.budget import ANY_LENGTH
from eftdist.run.start import position_of
from eftdist.storage import file_digest
from eftdist.units import show_duration, show_epochs

_ANY_MACHINE = Machine(0, "CPU", 2**40, False, 1, None)
_NEW_DATA = {"data", "val_data", "chat_template"}
_OF_THE_FIRST_STAGE = ("is_fork", "precision", "tokenizer_name", "base_name")


def _parent_values(run: p.Run, given: Values) -> Values:
    settings = StageRecipe.of(run).settings
    values = join.checked_settings(settings)
    values |= join.own_rule_files(values, given) | {"tokenizer": "bytes"}
    for name in values.keys() & {"lr", "min_lr", "rest_lr"}:
        values[name] *= run.rate_factor
    if settings.get("is_fork"):
        values["fork_from"] = settings.get("base_name") or LOCAL_FILES
    for setting in ("data", "val_data"):
        names = described_sources(settings, setting)
        if names:
            values[setting] = join.as_setting(names)
    return values


def _tokens_in(seconds: float, now: Description, status: dict[str, Any]) -> float:
    """Returns how many tokens, with padding, the project trains on in this time, at its last measured speed."""
    return seconds * (status["last_steps_per_s"] or 0) * now.run.batch_size * now.run.seq_len


def _planned_for_budget(asked: Asked, now: Description, status: dict[str, Any]) -> Asked:
    """Suggests a greatest length for a stage under --budget."""
    tokens = _tokens_in(asked.values["budget"], now, status)
    if not tokens:
        raise BadInput("The coordinator has not measured the run's speed yet. Give --tokens +N beside --budget.")
    return replace(asked, suggested=merge(asked.suggested, {"tokens": math.ceil(SPARE_ROWS * tokens)}))


def _data_position(start: Description) -> DataPosition:
    origin, position = StageRecipe.of(start.run).origin, stated_position(start)
    if position:
        return position
    if origin and start.step == start.run.first_step:  # no node has come for this stage
        return position_of(origin)
    raise BadInput("the coordinator does not know the run's place in its data yet. Start any node once, and retry.")


def _position_in_new_data(job: Job, step: int) -> DataPosition:
    """Data that the owner has named anew is known by its content, even where an earlier release read a namesake."""
    position = job.corpus.position.at(step)
    return replace(position, sources=tuple(replace(each, stored_id="") for each in position.sources))


@dataclass
class _Change:
    asked: Asked
    is_relative: bool
    earliest_end: int  # under a budget, the stage goes on to this step even if that makes it late
    job: Job | None = None  # where the data is new
    shared_files: list[p.SharedFile] | None = None
    files: str | None = None

    def settings(self, start: Description, reporter: Reporter) -> tuple[Settings, Settings]:
        """Returns the settings before and after."""
        parent = _parent_values(start.run, self.asked.values)
        given = branch.counted_on(self.asked, parent, start.step, self.is_relative)
        values = branch.next_values(parent, start.step, start.ending, given, "the run", reporter)
        after = resolve(values | {"invite": "any", "min_nodes": 1}, _ANY_MACHINE, 1, reporter)
        before = resolve(as_it_ends(parent, start.ending) | {"invite": "any"}, _ANY_MACHINE, 1, Reporter())
        branch.check_kept(identity_settings(before), identity_settings(after))
        if bool(after.outer_beta) != bool(before.outer_beta):
            raise BadInput("a project cannot gain or lose outer momentum, so --outer-beta cannot change to or from 0")
        return before, after

    def origin(self, start: Description) -> dict[str, Any]:
        weights = by_content(f"stage {start.stage.number}", f"{start.step}:{start.stage.id}")
        position = _data_position(start).as_json()
        return {"identity": StageRecipe.of(start.run).identity, "position": position, "start": weights}

    def _with_stand_in(self, start: Description, after: Settings, folder: Path) -> Settings:
        """Returns settings with which this machine can read the new data, by the project's own tokenizer."""
        if LOCAL_FILES in sources(after.data) + sources(after.val_data):
            raise BadInput("checking this change needs the run's own files, so give them by --data and --val-data")
        origin = self.origin(start)
        join.write_stand_in(folder, start, {"start": origin["start"], "origin": origin})
        where: Values = join.stand_in_values(StageRecipe.of(start.run).settings | {"is_branch": True}, folder)
        return replace(after, **where, out=str(folder))

    def corpus_size(self, start: Description, folder: Path, reporter: Reporter) -> CorpusSize:
        before, after = self.endless().settings(start, Reporter())
        if self.asked.values.keys() & _NEW_DATA:
            return length.size_of(self._with_stand_in(start, after, folder), reporter)
        row_factor = before.seq_len / after.seq_len if after.pack else 1
        return CorpusSize.at(_data_position(start), data_draw(after).weights, row_factor)

    def endless(self) -> "_Change":
        return replace(self, asked=self.asked.with_values({"steps": ANY_LENGTH}))

    def limit_length(self, start: Description, size: CorpusSize, fewest_rows: int, reporter: Reporter) -> None:
        """Counts --epochs in steps, and shortens a length that the owner did not give."""
        asked = self.asked
        passes = length.most_passes(asked, has_parent=True)
        if passes is None:
            return
        _, endless = self.endless().settings(start, Reporter())
        steps, batch_size = length.steps_in(passes, size, asked, endless.batch_size, fewest_rows)
        limited: Values = {"steps": steps, "batch_size": batch_size}
        if "epochs" not in asked.typed or asked.values.keys() & names_where(LENGTH):
            _, usual = self.settings(start, Reporter())
            if (usual.steps - start.step) * usual.batch_size <= steps * batch_size:
                return
            if usual.budget:
                limited["budget"] = round(usual.budget)
        if "epochs" not in asked.typed:
            length.note_limit(passes, steps, replace(endless, batch_size=batch_size), reporter)
        self.asked, self.is_relative = asked.with_values(limited), True

    def read_new_data(self, start: Description, after: Settings, folder: Path, reporter: Reporter) -> None:
        settings = self._with_stand_in(start, after, folder)
        self.job = make_job(settings, _ANY_MACHINE, planned_model(settings), reporter)
        known = msgspec.json.decode(start.files["config.json"])["vocab_size"]
        if self.job.model.vocabulary != known:
            raise BadInput(f"the new data or template needs more tokens than the model's {known:,}")

    def next_stage(self, start: Description) -> p.NextStage:
        parent, (before, after), origin = start.run, self.settings(start, Reporter()), self.origin(start)
        parent_recipe = StageRecipe.of(parent)
        corpus, shared_files = parent_recipe.corpus, parent.shared_files
        data, position, most_rows = stated_data(parent_recipe.identity), None, parent_recipe.most_rows
        if self.job:
            after = replace(after, commits=self.job.settings.commits)
            corpus, shared_files = corpus_files(self.job.corpus.opened.files), self.shared_files or []
            new_position = _position_in_new_data(self.job, start.step)
            train_rows = sources_entry(sources(after.data), new_position)
            data = without_paths(stated_data(self.job.identity) | {"train_rows": train_rows})
            position, most_rows = new_position.as_json(), self.job.corpus.most_rows()
        kept = {name: parent_recipe.settings.get(name) for name in _OF_THE_FIRST_STAGE}
        identity = identity_settings(after) | {"start": origin["start"]} | data
        has_other_losses = self.job or any(getattr(before, name) != getattr(after, name) for name in names_where(LOSS))
        run = describe_stage(
            after,
            LrSchedule(after),
            StageRecipe(
                shared_settings(after) | kept | {"is_branch": True}, identity, origin, corpus, position, most_rows
            ),
            parameters=parent.parameters,
            blocks=parent.blocks,
            cycle=parent.cycle,
            first_step=start.step,
            data_id=secrets.token_hex(8) if has_other_losses else parent.data_id,
            shared_files=shared_files,
            is_draft=True,
        )
        if run.budget:
            run.budget = replace(run.budget, earliest_end=self.earliest_end)
        return p.NextStage(run, self.files)


def _step_to_go_on_from(now: Description, status: dict[str, Any], asked: Asked, is_relative: bool) -> int | None:
    """A longer run on the same data goes on from before the decay, as if that had been its length all along.
    Under a budget it does so only if taking those steps again leaves most of the time for new steps."""
    given = asked.values
    parent = as_it_ends(_parent_values(now.run, given), now.ending)
    wanted = as_settings(merge(parent, branch.counted_on(asked, parent, now.step, is_relative)))
    kept = [x["step"] for x in status["snapshots"] if (x["stage"], x["kind"]) == (now.stage.number, "before the decay")]
    if not kept or wanted.steps <= now.last_step or given.keys() & _NEW_DATA:
        return None
    repeated_tokens = (now.step - kept[-1]) * wanted.batch_size * wanted.seq_len
    if "budget" in given and 2 * repeated_tokens > _tokens_in(given["budget"], now, status):
        return None
    return kept[-1]


def _with_its_decay(s: Settings) -> Settings:
    return replace(s, decay_steps=LrSchedule(s).decay_steps) if s.schedule == "wsd" and not s.budget else s


def _show(
    before: Settings, after: Settings, size: CorpusSize, start: Description, now: Description, reporter: Reporter
) -> None:
    unlisted = ("schedule_start", "eval_at", "commits", "tokens", "epochs", "tokenizer", "budget")
    before, after = _with_its_decay(before), _with_its_decay(after)
    changed = [name for name in RECIPE if name not in unlisted and getattr(before, name) != getattr(after, name)]
    if not changed and start.step == now.step:
        raise BadInput("the run has these settings already, so there is nothing to change")

    where = "on from the newest weights"
    if (start.stage, start.step) != (now.stage, now.step):
        where = f"back from step {now.step:,} to stage {start.stage.number}'s snapshot"
    end = f"at step {after.steps:,}"
    if after.budget:
        end = f"in {show_duration(after.budget)}, or {end} if that comes first"
    reporter.note(f"Stage {now.stage.number + 1} goes {where} of step {start.step:,}, and ends {end}.")

    def shown(value: Any) -> str:
        return "–" if value is None else str(value)

    rows = [[flag(x), shown(getattr(before, x)), shown(getattr(after, x))] for x in dict.fromkeys([*changed, "lr"])]
    rows.append(["epochs in the stage", "", show_epochs(size.epochs((after.steps - start.step) * after.batch_size))])
    reporter.table("", ["setting", f"stage {start.stage.number}", f"stage {now.stage.number + 1}"], rows)


def _snapshot_near(owner: Invite, step: int, status: dict[str, Any]) -> Description:
    """Describes the last snapshot that is not past `step`, unless that would give up far more work than was asked."""
    start = visitor.describe(owner, step)
    asked = min(step, status["step"])
    if asked - start.step > max(asked // 5, status["sync_every"] or 0):
        steps = ", ".join(f"{each:,}" for each in sorted({each["step"] for each in status["snapshots"]}))
        raise BadInput(
            f"--from-step {step:,} would go back to step {start.step:,}, since the coordinator keeps nothing nearer. "
            f"Give one of the kept steps: {steps}."
        )
    return start


def _for_a_project(asked: Asked) -> Asked:
    """Refuses a flag for what a project keeps, and leaves out what a recipe suggests for it."""
    fixed = [name for name in names_where(FIXED) if name in asked.typed]
    if fixed:
        raise BadInput(f"a project keeps its {flag(fixed[0])}")
    unchangeable = names_where(FIXED | KEPT)
    return replace(asked, suggested={name: x for name, x in asked.suggested.items() if name not in unchangeable})


def _send_new_data(owner: Invite, plan: _Change, job: Job, scratch: Path, reporter: Reporter) -> None:
    files = shared_data.list_files(job.settings) if job.settings.share_data else {}
    shared_data.upload(owner, files, reporter)
    packed = scratch / "files"
    packed.write_bytes(msgspec.msgpack.encode(model_files(job)))
    plan.shared_files, plan.files = [entry for each in files.values() for entry in each], file_digest(packed)
    visitor.upload_file(owner, packed, plan.files)


def change(
    owner: Invite, asked: Asked, reporter: Reporter, *, from_step: int | None, is_relative: bool, dry_run: bool
) -> None:
    asked = _for_a_project(asked)
    visitor.ask(owner, p.Ask("rights"))
    now, status = visitor.describe(owner), visitor.status(owner)
    StageRecipe.of(now.run)  # refuses a script's project
    if "budget" in asked.values and not asked.types_length:
        asked, is_relative = _planned_for_budget(asked, now, status), True
    if from_step is None and status["good_step"] is not None:
        from_step = status["good_step"]
        reporter.note(f"The newest weights are spoilt, so the stage goes on from the good ones of step {from_step:,}.")
    start = now if from_step is None else _snapshot_near(owner, from_step, status)
    plan = _Change(asked, is_relative, earliest_end=now.step + 1 if from_step is None else 0)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        size = plan.corpus_size(start, scratch / "model", reporter)
        ranks = sum(node.get("ranks", 1) for node in status["nodes"])
        plan.limit_length(start, size, max(ranks, length.MOST_RANKS_A_NODE), reporter)
        if from_step is None:
            from_step = _step_to_go_on_from(now, status, plan.asked, plan.is_relative)
            if from_step is not None:  # a relative length is added to the run's steps, wherever it then goes on from
                parent = _parent_values(now.run, asked.values)
                plan.asked = Asked(branch.counted_on(plan.asked, parent, now.step, plan.is_relative))
                plan.is_relative, start = False, visitor.describe(owner, from_step)

        before, after = plan.settings(start, reporter)
        if asked.values.keys() & _NEW_DATA:
            plan.read_new_data(start, after, scratch / "model", reporter)
        elif after.share_data:
            raise BadInput("--share-data needs the files to share, as --data")
        _show(before, after, size, start, now, reporter)
        has_local_files = any(LOCAL_FILES in shared_settings(after)[setting] for setting in ("data", "val_data"))
        if plan.job and has_local_files and not after.share_data:
            reporter.warn("each member must give a copy of these files as --data. --share-data sends them.")
        if dry_run:
            return
        if plan.job:
            _send_new_data(owner, plan, plan.job, scratch, reporter)
    number = visitor.begin_stage(owner, p.Change(now.stage, from_step), plan.next_stage)
    reporter.note(f"Stage {number} has begun. The boxes that are on move to it by themselves.")
