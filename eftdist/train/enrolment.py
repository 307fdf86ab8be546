"""Under `--min-nodes`: hosting the coordinator, asking it for a place, and asking again after losing one."""

import multiprocessing
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from eftdist import processes
from eftdist.checkpoint.format import read_manifest, saved_steps, step_folder, verify_own
from eftdist.checkpoint.resume import Checkpoint, open_checkpoint, refuse_to_restart, tidy
from eftdist.config.identity import Identity, check_unchanged, differences
from eftdist.config.overrides import Values
from eftdist.config.settings import ROUND_SETTINGS, Settings
from eftdist.engines.elastic import Admission
from eftdist.errors import BadInput, Exit, Failure, Paused, gist
from eftdist.launcher.addresses import resolve_address
from eftdist.launcher.placement import Placement, find_placement
from eftdist.launcher.rank import ExitStatus, Launch, Rank
from eftdist.launcher.supervisor import run_node
from eftdist.membership.channel import Note, WrongSecret, listen, read_secret
from eftdist.membership.coordinator import Coordinator
from eftdist.membership.member import Halted, Membership
from eftdist.reporter import Reporter
from eftdist.storage import NewerFormat
from eftdist.train.job import Job

_REMIND_SECONDS = 30
_LINGER_SECONDS = 30  # that node 0 keeps the coordinator up after the end, for nodes that are still leaving


def member_placement(values: Values, gpus: int) -> Placement:
    """`--nodes` is how many are expected at the start. One that joins later may have any --node-rank."""
    expected = values.get("nodes")
    room = {"nodes": max(2, expected, values.get("node_rank", 0) + 1)} if expected else {}
    placement = find_placement(values | room, gpus)
    if placement.local_rank is not None or placement.nodes == 1:
        raise BadInput("--min-nodes needs --nodes, --node-rank and --master-addr, and eftdist's own launcher")
    if values["min_nodes"] > (expected or placement.nodes):
        raise BadInput(f"--min-nodes {values['min_nodes']} is more than --nodes {expected or placement.nodes}")
    read_secret(values.get("secret_file"))
    return replace(placement, nodes=expected or placement.nodes)


def _coordinate(listener: socket.socket, secret: bytes, ended: Any) -> None:
    for number in processes.PAUSE_SIGNALS:  # a terminal sends them to the whole group
        signal.signal(number, signal.SIG_IGN)
    coordinator = Coordinator(listener, secret, lambda line: None)
    coordinator.run(until=lambda: ended.is_set() and coordinator.is_idle())


@contextmanager
def _hosting(s: Settings) -> Iterator[Callable[[], None]]:
    """Node 0 hosts the coordinator, unless the address is another machine's or something serves it already. Gives a
    function that waits for the other nodes to leave."""
    try:
        listener = listen((resolve_address(s.master_addr or ""), s.master_port or 0)) if s.node_rank == 0 else None
    except OSError:
        listener = None
    if not listener:
        yield lambda: None
        return
    ended = multiprocessing.get_context("fork").Event()
    with listener:
        host = processes.start(_coordinate, listener, read_secret(s.secret_file), ended, cuda=False)

    def wait_for_others() -> None:
        ended.set()
        host.join(_LINGER_SECONDS)

    try:
        yield wait_for_others
    finally:
        host.kill()
        host.join()


def run_member(launch: Launch, settings: Settings, reporter: Reporter) -> ExitStatus:
    """The node's ranks form a world of their own, which starts anew whenever the node has lost its place."""
    launch = replace(launch, placement=Placement(1, 0, launch.placement.local_ranks, "127.0.0.1", 0))
    with _hosting(settings) as wait_for_others:
        while (status := run_node(launch, reporter)).code == Exit.REJOIN:
            reporter.warn(f"{status.message}. Waiting to go on.")
            launch = replace(launch, restarted=True)
        if status.code == Exit.DONE:
            wait_for_others()
    return status


def _shared_identity(identity: Identity) -> Identity:
    """What all nodes must have in common: no paths, and not what they take from the run."""
    entries = {name: value for name, value in identity.items() if name not in ROUND_SETTINGS}
    return {name: x | {"name": "one"} if isinstance(x, dict) and "content" in x else x for name, x in entries.items()}


def _offers(job: Job, reporter: Reporter) -> list[Note]:
    """This node's two newest sound checkpoints."""
    offers: list[Note] = []
    for step, folder in reversed(saved_steps(job.folder.checkpoints).items()):
        try:
            manifest = read_manifest(folder)
            verify_own(folder, manifest)
        except NewerFormat:
            raise
        except BadInput as error:
            reporter.warn(str(error))
            continue
        check_unchanged(_shared_identity(manifest["identity"]), _shared_identity(job.identity), job.folder.path)
        offers.append({"step": step} | manifest.get("membership", {"turn": 0, "lineage": "", "roster": []}))
        if len(offers) == 2:
            break
    return offers


def _refusal(note: Note, hello: Note) -> BadInput:
    if note["refused"] == "differs":
        found = differences(note["identity"], hello["identity"])
        details = "; ".join(f"{name} is {ours} here and {theirs} in the run" for name, theirs, ours in found)
        return BadInput(f"this node disagrees with the run: {details or 'it has another version of eftdist'}")
    holders = ", ".join(f"node {node}" for node in note.get("nodes", ()))
    reasons = {
        "taken": f"another process is node {hello['node']} of the run. Give each node its own --node-rank.",
        "crowded": f"with this node, {note.get('ranks')} ranks would share {hello['identity']['batch_size']} rows.",
        "finished": f"the run has finished without this node. Its model is on {holders}. "
        "To train it anew, restart the coordinator.",
        "no secret": "joining a run needs --secret-file, on its coordinator and on every node.",
    }
    return BadInput(reasons[note["refused"]])


def _ask(job: Job, rank: Rank, secret: bytes) -> tuple[Membership, Note]:
    s, address = job.settings, (resolve_address(job.settings.master_addr or ""), job.settings.master_port or 0)
    hello = {"node": s.node_rank, "ranks": rank.world.size, "share": s.share, "saved": _offers(job, rank.reporter)}
    hello |= {"identity": _shared_identity(job.identity), "nodes": s.nodes, "min_nodes": s.min_nodes}
    hello |= {"timeout": s.rank_timeout}
    began, reminder, membership = time.monotonic(), 3.0, None
    awaited = f"the coordinator at {address[0]}, port {address[1]}"
    while (waited := time.monotonic() - began) < s.join_timeout:
        if rank.wants_pause():
            raise Paused("stopped before it had a place in the run")
        try:
            membership = membership or Membership(address, secret, hello)
            note = membership.next_note(0.5)
        except (Halted, OSError) as error:
            if isinstance(error.__cause__, WrongSecret):
                raise BadInput("the coordinator turned this node away: --secret-file is not the run's") from error
            note, awaited = {"retry": True}, f"the coordinator at {address[0]}, port {address[1]} ({gist(error)})"
        if membership and ("start" in note or "join" in note):
            return membership, note
        # A node that was cut off a moment ago still holds its number.
        if "refused" in note and not (note["refused"] == "taken" and waited < s.rank_timeout + 2):
            raise _refusal(note, hello)
        if membership and not note:
            awaited = f"more nodes: {len(membership.present)} of {s.nodes} are here, and {s.min_nodes} are enough"
        else:
            if membership:
                membership.close()
            membership = None
            time.sleep(0.5)
        if waited > reminder:
            rank.reporter.note(f"Waiting for {awaited}.")
            reminder += _REMIND_SECONDS
    raise Failure(f"gave up waiting for {awaited}. Check --master-addr and any firewall; --join-timeout waits longer.")


def enrol(job: Job, rank: Rank) -> tuple[Admission, Checkpoint | None]:
    """This node's place, and the checkpoint that it goes on from, if it is a founder and the run has one."""
    membership, note = _ask(job, rank, read_secret(job.settings.secret_file)) if rank.world.rank == 0 else (None, {})
    note = rank.world.gather(note)[0]
    if note.get("start") == 0:
        refuse_to_restart(job.folder, job.folder.has_saved())
    if "start" in note and membership:
        tidy(job.folder.checkpoints, note["start"])
    rank.world.gather(None)
    saved = open_checkpoint(step_folder(job.folder.checkpoints, note["start"])) if note.get("start") else None
    return Admission(membership, note, rank.wants_pause), saved
