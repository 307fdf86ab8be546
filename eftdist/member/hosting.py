"""Where a node's coordinator is, waiting until it answers, and hosting it on node 0."""

import contextlib
import multiprocessing
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from eftdist import processes
from eftdist.errors import BadInput, Failure, gist
from eftdist.launcher.addresses import family, names_loopback, resolve_address
from eftdist.launcher.placement import Placement
from eftdist.launcher.rendezvous import reserve_port
from eftdist.member.node_folder import NodeFolder
from eftdist.reporter import Reporter
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite, read_secret
from eftdist.run.checkpoint.format import newest_manifest
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked, Values
from eftdist.run.config.settings import AUTO, ROUNDS, Settings, names_where, parse
from eftdist.run.waiting import NOTICE_SECONDS, REMIND_SECONDS

COORDINATOR_FOLDER = "coordinator"  # within node 0's run folder
_LINGER_SECONDS = 30  # that node 0 keeps the coordinator up after its own end, for nodes that still need it


def _secret_of_this_user() -> bytes:
    """A cluster's nodes share the user's home, and so this file. The first to need it makes it."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "eftdist", "secret")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex(32).encode())
        draft.flush()
        os.link(draft.name, path)
    return read_secret(str(path))


def find_invite(values: Values, placement: Placement) -> Invite:
    """Only a run that no other machine can reach goes without a secret."""
    if "invite" in values:
        return Invite.read(values["invite"])
    if "secret_file" in values:
        secret = read_secret(values["secret_file"])
    elif names_loopback(placement.address):
        secret = b""
    elif "SLURM_JOB_ID" in os.environ:
        secret = _secret_of_this_user()
    else:
        raise BadInput(
            "--exchange local between machines needs a secret, or anyone who reaches the port could join. Give every "
            "node the same --secret-file, made by `openssl rand -hex 32 > FILE`. Or use `eftdist coordinate`."
        )
    return Invite(placement.address.strip("[]"), placement.port, secret)


def run_under_way(invite: Invite, s: Settings) -> visitor.Description | None:
    """Describes the run to a node with a new folder, if the run has begun."""
    if RunFolder(Path(s.out)).stored_settings():
        return None
    try:
        return visitor.describe(invite)
    except visitor.NotYet:
        return None


def settings_of_the_run(theirs: dict[str, Any], asked: Asked, s: Settings) -> Values:
    """A node with a new folder takes from a run under way the outer loop's settings, the data's commits, and those
    defaults that may have come out otherwise when the run began."""
    names = [*names_where(ROUNDS), "commits"]
    if s.budget and theirs.get("budget"):
        names += ["model", "steps", "warmup", "batch_size"]
    elif not asked.types_length and "epochs" not in asked.typed:
        names.append("steps")
    if asked.values.get("batch_size") == AUTO:
        names.append("batch_size")
    if theirs.get("opt") == s.opt:
        names += [name for name in ("beta", "lead", "counts_padding") if name not in asked.values]
    return parse({name: theirs.get(name) for name in names}, "the run's settings")


def keep_asking(ask: Callable[[], Any], seconds: float, reporter: Reporter) -> Any:
    """Returns what `ask` does, once the coordinator can answer it."""
    began, reminder = time.monotonic(), NOTICE_SECONDS
    while True:
        try:
            return ask()
        except visitor.NotYet as error:
            waited = time.monotonic() - began
            if waited > seconds:
                raise Failure(
                    f"gave up: {error}. Check the address and any firewall; --join-timeout waits longer."
                ) from error
            if waited > reminder:
                reporter.note(f"Waiting: {error}.")
                reminder += REMIND_SECONDS
            time.sleep(min(1.0, 0.05 + waited / 10))


def with_own_folder(s: Settings, given: Values, invite: Invite, reporter: Reporter) -> Settings:
    """Settles this node's folder and number.

    Nodes that share a disk may all be given one --out, as under Slurm. Node 0 then keeps that folder, and each other
    node a folder within it. Once the coordinator answers, node 0 has made the coordinator's folder there.
    """
    if s.invite:
        folder = NodeFolder(Path(s.out))
        place, saved = folder.place(), newest_manifest(folder.checkpoints).get("membership", {})
        return replace(s, node_rank=given.get("node_rank", saved.get("node", place.node if place else None)))
    if s.node_rank:
        keep_asking(lambda: visitor.status(invite), s.join_timeout, reporter)
        if Path(s.out, COORDINATOR_FOLDER).is_dir():
            return replace(s, out=str(Path(s.out, f"node-{s.node_rank}")))
    return s


def _listener_of_node_0(s: Settings, invite: Invite, placement: Placement) -> socket.socket | None:
    """Node 0 hosts the coordinator, unless one answers already, or --min-nodes was given another machine's address."""
    if s.invite or placement.node:
        return None
    with contextlib.suppress(visitor.NotYet):
        visitor.status(invite)
        return None
    if s.min_nodes:
        try:
            with socket.socket(family(ip := resolve_address(invite.host))) as probe:
                probe.bind((ip, 0))
        except OSError:
            return None
    return reserve_port(placement)


def _coordinate(folder: Path, listener: socket.socket, secret: bytes, has_ended: Any, reporter: Reporter) -> None:
    from eftdist.coordinator.server import Coordinator

    for number in processes.PAUSE_SIGNALS:  # a terminal sends them to the whole process group
        signal.signal(number, signal.SIG_IGN)
    try:
        coordinator = Coordinator(folder, secret, log=lambda line: None)
        coordinator.serve(listener, until=lambda: has_ended.is_set() and not coordinator.is_needed())
    except (Failure, OSError) as error:
        reporter.error(f"the coordinator on this node has stopped: {gist(error)}")


@contextlib.contextmanager
def hosting(s: Settings, invite: Invite, placement: Placement, reporter: Reporter) -> Iterator[None]:
    """Runs the coordinator beside node 0's ranks, if that is this node's job."""
    if not (listener := _listener_of_node_0(s, invite, placement)):
        yield
        return
    folder, has_ended = Path(s.out, COORDINATOR_FOLDER), multiprocessing.get_context("fork").Event()
    with listener:
        folder.mkdir(parents=True, exist_ok=True)
        listener.listen()
        host = processes.start(_coordinate, folder, listener, invite.secret, has_ended, reporter, cuda=False)
    try:
        yield
        has_ended.set()
        host.join(_LINGER_SECONDS)
        if host.is_alive() and RunFolder(Path(s.out)).finished():
            reporter.note("Staying until the other nodes have the model too. Ctrl-C leaves.")
            host.join()
    finally:
        host.kill()
        host.join()


def serve_stragglers(s: Settings, invite: Invite, placement: Placement, reporter: Reporter) -> None:
    """On a node 0 that has finished, hosts the coordinator again for nodes that were cut short at the very end."""
    from eftdist.coordinator.server import Coordinator

    folder, deadline = Path(s.out, COORDINATOR_FOLDER), time.monotonic() + s.join_timeout
    if s.invite or placement.node or not folder.is_dir():
        return
    if not (listener := _listener_of_node_0(s, invite, placement)):
        return
    coordinator = Coordinator(folder, invite.secret, log=lambda line: None)

    def is_done() -> bool:
        has_waited_enough = time.monotonic() > deadline or not set(coordinator.nodes_without_the_model()) - {0}
        return has_waited_enough and not coordinator.is_needed()

    with listener:
        if not is_done():
            reporter.note("Some nodes may not have the model yet, so this one waits for them. Ctrl-C leaves.")
            coordinator.serve(listener, until=is_done)
