"""Puts together what trains a model on one rank: its engine, and its peers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from eftdist.errors import BadInput
from eftdist.launcher.rank import Rank
from eftdist.launcher.world import STUCK_AFTER, World
from eftdist.models.batch import Batch
from eftdist.models.spec import Role
from eftdist.parallel.flat import blocks_of
from eftdist.parallel.groups import Group
from eftdist.parallel.measure import LinkSpeed, measure_link
from eftdist.parallel.split import AUTO
from eftdist.reporter import Reporter
from eftdist.rounds.budget import BudgetState
from eftdist.rounds.costs import TCP_PAYLOAD, sync_every_for
from eftdist.rounds.events import NewWeights, Requests
from eftdist.rounds.gloo_link import GlooLink
from eftdist.rounds.link import Link
from eftdist.rounds.messages import Seat
from eftdist.rounds.node import Node
from eftdist.rounds.rounds import Rounds, Rules
from eftdist.rounds.schedule import SYNC_EVERY, cut_into_fragments, cycle_of_turns
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns
from eftdist.run.checkpoint.resume import OUTER_PREFIX, Checkpoint, split_outer_state
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.engines.base import Engine
from eftdist.run.engines.kinds import engine_class
from eftdist.run.job import Job
from eftdist.run.node_plan import Plan
from eftdist.run.peers import EveryStep, Peers
from eftdist.units import show_bit_rate


class Parts(NamedTuple):
    """What both are made from."""

    model: Any
    plan: Plan
    world: World
    accelerator: Any
    reporter: Reporter
    saved: Checkpoint | None = None
    sample: Batch | None = None  # one micro-batch, to time the passes with
    budget: BudgetState | None = None


class Membership(Protocol):
    """How a node takes its place in a run that has a coordinator. `member.application` provides it."""

    @property
    def refills(self) -> bool:
        """This node has finished, and comes only because the coordinator lacks the model."""

    def join(self, job: Job, rank: Rank, parts: Parts, has_weights: bool) -> tuple[Engine, Rounds, NewWeights | None]:
        """Returns once this node has rows."""


def rank_state(engine: Engine, peers: Peers, folder: Path) -> dict[str, Tensor]:
    """Returns the tensors of this rank's file in a checkpoint."""
    return engine.save(folder) | {OUTER_PREFIX + name: x for name, x in peers.state().items()}


def _load(saved: Checkpoint, load: Callable[[], None]) -> None:
    try:
        load()
    except ValueError as error:
        raise BadInput(f"cannot go on from {saved.folder}: {error}") from error


def vocabulary_blocks(by_role: dict[Role, list[Tensor]], flat_order: list[Tensor]) -> list[slice]:
    """Returns the blocks of the embeddings and of the output head."""
    spans = blocks_of(flat_order)
    return [spans[param] for role in (Role.EMBEDDING, Role.HEAD) for param in by_role[role]]


def make_node(parts: Parts, ranks_by_node: list[list[int]], index: int, nodes: int) -> tuple[Engine, Turns]:
    """Makes the engine and the turns of a node under `local`. `ranks_by_node` are those of this torch.distributed
    world, `index` is the node's number in the run, and `nodes` is how many the run expects."""
    model, plan, world, accelerator, saved = parts.model, parts.plan, parts.world, parts.accelerator, parts.saved
    s, own = plan.settings, next(node for node, ranks in enumerate(ranks_by_node) if world.rank in ranks)
    groups = [dist.new_group(ranks, timeout=STUCK_AFTER) for ranks in ranks_by_node]  # all ranks must make each
    engine = engine_class(s)(model, plan, world, accelerator, groups[own])
    hosts = Group(dist.new_group(backend="gloo", timeout=STUCK_AFTER), torch.device("cpu"), engine.meter)
    state = OuterState(engine.local_weights(), plan.compiled, bool(s.outer_beta), plan.offloads("outer"))
    vocabulary = vocabulary_blocks(plan.model.by_role(model), engine.flat_order())
    cycle = cycle_of_turns(cut_into_fragments(state.blocks, s.fragments), vocabulary, s.hidden_turns)
    turns = Turns(state, Node(hosts, ranks_by_node[own]), index, s.fragments, s.sync_every or SYNC_EVERY, cycle)
    if len(ranks_by_node) > 1:
        checksums = str(turns.checksums())
        if len(set(world.gather(checksums if turns.node.leads else None)) - {None}) > 1:
            turns.take_first_nodes_weights()  # another kind of CPU may draw other weights from the same seed

    def load() -> None:
        assert saved
        of_node = saved.of_one_node(index)
        engine.load(of_node)
        if of_node.converts or not of_node.shards:  # the steps so far were taken without these turns
            turns.move_to(saved.step, turns.schedule.turns_begun(saved.step))
        else:
            turns.load_state_dict([split_outer_state(x)[1] for x in of_node.rank_files()], is_alone=nodes == 1)

    if saved:
        _load(saved, load)
    if parts.budget:
        turns.follow_ending(parts.budget.ending_now())
    return engine, turns


def time_a_row(engine: Engine, parts: Parts) -> float:
    """Returns the seconds of one row's forward and backward passes, on this world's fastest rank."""
    assert parts.sample
    rows = sum(len(each.ids) for each in parts.sample.micro_batches)
    return min(parts.world.gather(engine.time_passes(parts.sample) / rows))


def fit_rounds(turns: Turns, plan: Plan, link: LinkSpeed, copies: int, row_seconds: float) -> str:
    """Makes rounds as short as a link allows that carries `copies` of each message. Returns a note that says so."""
    seconds = row_seconds * max(1, plan.settings.batch_size // plan.ranks)
    turns.start_rounds_of(sync_every_for(link, plan.model.parameters, copies + 1, seconds))
    return f"the link carries {show_bit_rate(link.rate)}, and a step computes for {seconds * 1e3:,.0f} ms."


def _over_gloo(parts: Parts) -> tuple[Engine, Rounds]:
    """The nodes are ranks of one torch.distributed world. On one machine, each rank stands for a node."""
    world, plan, s = parts.world, parts.plan, parts.plan.settings
    owners = [rank if world.nodes == 1 else world.node_of(rank) for rank in range(world.size)]
    ranks_by_node = [[rank for rank, owner in enumerate(owners) if owner == node] for node in range(owners[-1] + 1)]
    engine, turns = make_node(parts, ranks_by_node, owners[world.rank], len(ranks_by_node))
    hosts, leaders = turns.node.hosts, [ranks[0] for ranks in ranks_by_node]
    link = Link()
    if turns.node.leads:
        link = GlooLink(hosts, leaders, turns.rotation, turns.width, s.outer_lr, s.outer_beta or 0.0)
    rules = Rules(s.steps, s.batch_size, Requests(), len(leaders), Path())
    rounds, shares = Rounds(turns, link, engine, rules, parts.reporter, 0), plan.shares or (1.0,) * world.size
    share_of = [AUTO if s.share == AUTO else sum(shares[rank] for rank in ranks) for ranks in ranks_by_node]
    rounds.seat([Seat(node, len(ranks), share_of[node]) for node, ranks in enumerate(ranks_by_node)])
    if not s.sync_every:
        row_seconds = time_a_row(engine, parts)
        speed = measure_link(hosts, leaders) if s.link in (AUTO, None) else LinkSpeed(min(s.link) * TCP_PAYLOAD, 0.0)
        why = fit_rounds(turns, plan, speed, len(leaders) - 1, row_seconds)
        parts.reporter.note(f"--link chose --sync-every {turns.schedule.sync_every}: {why}")
        rounds.warn_of_few_rounds()
    return engine, rounds


def assemble(parts: Parts) -> tuple[Engine, Peers]:
    """For a run that is one torch.distributed world. `member.application` does this for a coordinator's node."""
    model, plan, world, accelerator, saved = parts.model, parts.plan, parts.world, parts.accelerator, parts.saved
    if not EXCHANGES[plan.settings.exchange].synchronous:
        return _over_gloo(parts)
    engine = engine_class(plan.settings)(model, plan, world, accelerator)
    if saved:
        _load(saved, lambda: engine.load(saved))
    return engine, EveryStep(engine, plan, world)
