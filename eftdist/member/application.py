"""A node's ranks ask the coordinator for a place in the run, and wait until they have one."""

import secrets
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from eftdist.errors import BadInput, Failure, Paused, StageIsOver
from eftdist.launcher.rank import Rank
from eftdist.member.description import describe_run, explain_difference, model_files
from eftdist.member.node_folder import NodeFolder, Place
from eftdist.parallel.measure import LinkSpeed
from eftdist.rounds.coordinator_link import CoordinatorLink
from eftdist.rounds.costs import relayed_rate
from eftdist.rounds.events import NewWeights, Requests
from eftdist.rounds.link import Link
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.rounds import Refusal, Rounds, Rules
from eftdist.run.assembly import Parts, fit_rounds, make_node, time_a_row
from eftdist.run.checkpoint.format import read_manifest
from eftdist.run.checkpoint.resume import Checkpoint, open_checkpoint
from eftdist.run.config.asked import Values
from eftdist.run.config.schedule import LrSchedule, saved_budget
from eftdist.run.config.settings import AUTO, Settings
from eftdist.run.engines.base import Engine
from eftdist.run.folder_state import note_wait
from eftdist.run.job import Job
from eftdist.run.waiting import follow

_FIRST_GUESS = LinkSpeed(100e6, 0.0)  # under --link auto, until the coordinator has timed a few turns


def _nodes_that_may_be_ahead(job: Job, rank: Rank, saved: Checkpoint | None) -> list[int]:
    """A coordinator that has lost the run waits for these before it goes on from this node's checkpoint."""
    expected = list(range(job.settings.nodes or 1))
    if not saved:
        return expected if job.folder.has_saved() else []
    manifest = read_manifest(saved.folder)
    membership = manifest.get("membership", {})
    if saved.folder != job.start.parent:
        return membership.get("known", expected)
    budget = saved_budget(manifest)
    final_step = budget.ending.step if budget else manifest["identity"]["steps"]
    if len(membership.get("roster", ())) > len(expected) and saved.step < final_step:
        rank.reporter.warn(f"other nodes were still training when {saved.folder} was saved, and may hold later steps")
    return expected


@dataclass(frozen=True)
class Application:
    invite: Invite
    terms: p.Terms | None  # None accepts the run's
    shared_files: list[p.SharedFile]
    refills: bool  # this node has finished, and comes only because the coordinator lacks the model

    @classmethod
    def of(
        cls, invite: Invite, given: Values, s: Settings, shared_files: list[p.SharedFile], refills: bool
    ) -> "Application":
        """With an invite, the terms stay the run's unless the user has given one of them."""
        sets_terms = "invite" not in given or given.keys() & {"nodes", "min_nodes", "rank_timeout"}
        terms = p.Terms(s.nodes or 1, s.min_nodes or s.nodes or 1, s.rank_timeout)
        return cls(invite, terms if sets_terms else None, shared_files, refills)

    def join(self, job: Job, rank: Rank, parts: Parts, has_weights: bool) -> tuple[Engine, Rounds, NewWeights | None]:
        """Returns once this node has rows. It is a torch.distributed world of its own."""
        s, world, plan, saved = job.settings, rank.world, parts.plan, parts.saved
        engine, turns = make_node(parts, [list(range(world.size))], s.node_rank or 0, plan.nodes)
        folder = NodeFolder(job.folder.path)
        place, before = folder.place(), folder.checkpoint_for_optimizer()
        if before and not saved:
            with suppress(ValueError, BadInput, OSError):  # a fresh momentum is all that is lost
                engine.load(replace(open_checkpoint(before).of_one_node(), converts=True))
        with rank.interruptible() if plan.compiled else nullcontext():
            row_seconds = time_a_row(engine, parts)  # which also compiles, so that the others never wait for that
        speed, fitted_to = _FIRST_GUESS, None
        if s.link not in (AUTO, None):
            speed = LinkSpeed(relayed_rate(s.link, plan.nodes, hosts_coordinator=not s.invite), 0.0)
        if not s.sync_every:  # this only proposes a length. The run takes the longest that any node proposes
            fitted_to = fit_rounds(turns, plan, speed, 1, row_seconds)

        run = describe_run(job, parts.model, engine, turns, LrSchedule(s, parts.budget), self.shared_files)
        if place:  # a coordinator that has lost the stage gets these back too
            run.went_back_from, run.mending = place.went_back_from, place.mending
            run.first_step = max(run.first_step, place.first_step)
        link = Link()
        known_nodes = _nodes_that_may_be_ahead(job, rank, saved)
        if turns.node.leads:
            hello = p.Hello(
                session=secrets.token_hex(8),
                node=s.node_rank,
                ranks=world.size,
                share=s.share,
                run=run,
                terms=self.terms,
                position=p.TurnPosition(turns.steps, turns.turn, turns.schedule, turns.hash) if has_weights else None,
                known_nodes=known_nodes,
                accepts_gaps=s.reset_lost_shards,
                speed=world.size / row_seconds,
                stage=place.stage if place else None,
                is_anonymous=s.anonymous,
                revocations=job.start.own.get("membership", {}).get("revocations", []),
            )
            link = CoordinatorLink(self.invite, hello, model_files(job))
        # A node saves when it likes, since the coordinator can bring any checkpoint up to date. Without --min-nodes, a
        # request to pause stops every node at one step, as under the other exchanges.
        alone = Requests(pause=s.min_nodes is not None, save=True)
        rules = Rules(
            s.steps,
            s.batch_size,
            alone,
            s.min_nodes or 1,
            Path(s.offload_dir or s.out),
            run.mends_itself,
            run.rate_factor,
        )
        rounds = Rounds(turns, link, engine, rules, rank.reporter, saved.progress["tokens"] if saved else 0)

        def keep_other_history(is_other: bool) -> None:
            if is_other and saved and not world.rank:
                rank.reporter.note(f"This node's own checkpoint is kept in {folder.keep_for_good(saved.folder)}.")

        try:
            joining = rounds.join(has_weights, known_nodes)
            outcome = follow(joining, rank, s.join_timeout, keep_other_history, partial(note_wait, folder))
        except Refusal as refusal:
            raise BadInput(explain_difference(run, refusal.run) if refusal.run else str(refusal)) from None
        if outcome.is_stage_over:
            raise StageIsOver("the project has moved on to another stage")
        if rounds.stage and not world.rank:
            folder.write_place(Place(rounds.stage, turns.index, run.first_step, run.went_back_from, run.mending))
        if outcome.pause:
            raise Failure(outcome.gave_up) if outcome.gave_up else Paused("stopped before it had a place in the run")
        if fitted_to and speed is not _FIRST_GUESS:
            rank.reporter.note(f"--link chose --sync-every {turns.schedule.sync_every}: {fitted_to}")
            rounds.warn_of_few_rounds()
        return engine, rounds, outcome.new_weights
