"""Homes that reach a hub and not one another, as behind NAT. Without root they are all on loopback."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from eftdist.rounds.net import protocol, visitor
from eftdist.rounds.net.invite import Invite
from eftdist.tools.experiments import network
from tests.harness import free_port

HOMES = 4
RUN = "pretrain --config micro.yaml --sync-every 8 --rank-timeout 8s --warmup 5"


def _prepare(namespace, before):
    if namespace:
        network.enter(namespace)
    if before:
        before()


class Homes:
    """Home N keeps its run in the folder homeN, and the coordinator's is hub."""

    def __init__(self, cli, link):
        self.cli, self.link = cli, link
        self.address = f"--master-addr {link.address(HOMES) if link else '127.0.0.1'} --master-port {free_port()}"
        self.highest_step = 0

    def start(self, home, line, before=None):
        return self.cli.start(line, before=partial(_prepare, self.link and self.link.namespace(home), before))

    def coordinate(self, flags="--out hub", before=None):
        self.coordinator = self.start(HOMES, f"coordinate {self.address} {flags}", before)
        self.coordinator.until_output("Listening")
        return self.coordinator

    def pretrain(self, home, flags="", before=None):
        return self.start(home, f"{RUN} --invite hub/invite --out home{home} {flags}", before)

    def join(self, home, flags="", before=None):
        return self.start(home, f"join hub/invite --out home{home} {flags}", before)

    def at_home(self, home, function, *arguments):
        """Calls a function in a thread that has this home's network."""
        with ThreadPoolExecutor(
            1, initializer=partial(_prepare, self.link and self.link.namespace(home), None)
        ) as pool:
            return pool.submit(function, *arguments).result()

    @property
    def invite(self):
        return Invite.read(self.cli.folder / "hub/invite")

    def status(self):
        """Every look also checks that the run has not gone back."""
        status = self.at_home(HOMES, visitor.status, self.invite)
        assert status["step"] >= self.highest_step or status["state"] != "training", status
        self.highest_step = max(self.highest_step, status["step"])
        return status

    def last(self, home):
        return (self.cli.metrics(f"home{home}") or [{"step": 0}])[-1]

    def until_steps(self, command, home, steps=10, nodes=None):
        """Waits until a home has taken that many more steps, with that many nodes training."""
        since = self.last(home)["step"]
        command.until(lambda: (last := self.last(home))["step"] > since + steps and nodes in (None, last.get("nodes")))


def small_run(**fields):
    usual = {"parameters": [], "blocks": 1, "steps": 10**6, "batch_size": 9, "seq_len": 8, "fragments": 4}
    return protocol.Run(**usual | fields)


def send(command, number):
    os.killpg(command.process.pid, number)


def pause(command):
    send(command, signal.SIGTERM)
    return command.wait(75)


@pytest.fixture
def homes(cli):
    with network.Network(HOMES + 1, None, hub=HOMES) if network.allowed() else contextlib.nullcontext() as link:
        yield Homes(cli, link)
        cli.close()
