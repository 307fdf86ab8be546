"""Nodes that are killed, frozen, cut off or faulty, as real processes. Most use the first releases' own commands."""

import os
import shutil
import signal
import time
from functools import partial

import pytest
import torch

from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import Turn
from eftdist.errors import BadInput
from eftdist.launcher.placement import Placement
from eftdist.member.hosting import find_invite
from tests.coordinator.conftest import HOMES, RUN, pause, send
from tests.harness import FIXTURES, free_port, needs_namespaces

LOCAL = f"{RUN} --exchange local --resume"


class Numbered:
    """Nodes that are given the address, the secret and a number each."""

    def __init__(self, homes, flags):
        (homes.cli.folder / "secret").write_text("the words that all nodes know")
        self.homes, self.line = homes, f"{LOCAL} {homes.address} --secret-file secret {flags}"

    def coordinate(self, flags=""):
        return self.homes.coordinate(f"--secret-file secret {flags}")

    def node(self, node, more="", before=None):
        return self.homes.start(node % HOMES, f"{self.line} --node-rank {node} --out home{node} {more}", before)


@pytest.mark.slow
@pytest.mark.parametrize("shares", ["--share 1", "--share auto"], ids=["fixed", "auto"])
def test_survivors_go_on_through_a_kill_a_freeze_a_signal_and_returns(cli, homes, shares):
    run = Numbered(homes, f"--nodes 3 --min-nodes 1 --steps 100k --batch-size 8 --rank-timeout 4s {shares}")
    run.coordinate()
    first, keeper, third = (run.node(node, "--nproc 2" * (node == 1)) for node in range(3))
    homes.until_steps(keeper, 1, nodes=3)
    send(first, signal.SIGKILL)
    homes.until_steps(keeper, 1, nodes=2)
    send(third, signal.SIGSTOP)
    homes.until_steps(keeper, 1, nodes=1)
    send(third, signal.SIGCONT)
    newcomer = run.node(7, "--nproc 2")
    homes.until_steps(keeper, 1, nodes=3)
    newcomer.until(lambda: any((cli.folder / "home7/checkpoints").glob("step-*[0-9]")), timeout=30)
    assert "Joined the run" in pause(third)
    homes.until_steps(keeper, 1, nodes=2)
    pause(keeper), pause(newcomer)
    assert all(news in keeper.output for news in ("Node 0 was lost", "Node 2 was lost", "Node 7 joined", "Node 2 left"))
    assert "dropped" not in keeper.output
    assert [record["step"] for record in cli.metrics("home1")] == list(range(1, homes.last(1)["step"] + 1))
    assert 0.8 < homes.last(7)["tokens"] / (homes.last(7)["step"] * 8 * 16) < 1, "the lost nodes' rows do not count"


def test_fixed_nodes_give_the_bits_of_one_machine_even_when_they_and_the_coordinator_are_killed(cli, homes):
    cli(f"{LOCAL} --steps 120 --nproc 2 --out fixed")
    run = Numbered(homes, "--nodes 2 --min-nodes 2 --steps 120 --save-every 25")
    coordinator, commands = run.coordinate("--out hub"), [run.node(node) for node in range(2)]
    commands[0].until(lambda: homes.last(0)["step"] > 40)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for command in (coordinator, *commands):
            send(command, number)
    run.coordinate("--out hub")
    for command in [run.node(node) for node in range(2)]:
        assert "Resuming after" in command.wait() and "Catching up" not in command.output
    assert cli.weights("home0") == cli.weights("home1") == cli.weights("fixed")


@pytest.mark.slowest
def test_nodes_save_and_wait_for_a_coordinator_that_forgets_and_a_stranger_gets_no_place(cli, homes):
    run = Numbered(homes, "--nodes 2 --min-nodes 2 --steps 400")
    coordinator, commands = run.coordinate(), [run.node(node) for node in range(2)]
    (cli.folder / "wrong").write_text("some other words, which nobody knows")
    commands[0].until(lambda: homes.last(0)["step"] > 5)
    send(coordinator, signal.SIGTERM)
    coordinator.wait()
    commands[0].until_output("Waiting for the coordinator")
    commands[0].until(lambda: any((cli.folder / "home0/checkpoints").glob("step-*[0-9]")))
    shutil.rmtree(cli.folder / "hub")
    run.coordinate()
    assert "--secret-file is not the run's" in run.node(2, "--secret-file wrong").wait(2)
    assert commands[0].wait() and commands[1].wait()
    assert cli.weights("home0") == cli.weights("home1") and not (cli.folder / "home2/checkpoints").exists()
    assert not any(b"the words" in path.read_bytes() for path in cli.folder.glob("home*/**/*") if path.is_file())


@pytest.mark.slow
def test_a_node_that_wakes_after_the_end_gets_the_same_model(cli, homes):
    run = Numbered(homes, "--nodes 2 --min-nodes 1 --steps 120 --rank-timeout 3s")
    run.coordinate()
    keeper, sleeper = (run.node(node) for node in range(2))
    sleeper.until(lambda: homes.last(1)["step"] > 5)
    send(sleeper, signal.SIGSTOP)
    keeper.wait()
    send(sleeper, signal.SIGCONT)
    sleeper.wait()
    assert cli.weights("home1") == cli.weights("home0")


@needs_namespaces
@pytest.mark.slow
def test_a_lost_connection_is_made_again_and_costs_no_bit(cli, homes):
    cli(f"{LOCAL} --steps 300 --nproc 2 --out calm")
    homes.coordinate()
    first = homes.pretrain(0, "--nodes 2 --node-rank 0 --steps 300")
    second = homes.pretrain(1, "--nodes 2 --node-rank 1 --steps 300")
    homes.until_steps(first, 0)
    homes.link.set_cable(1, "down")
    time.sleep(1)
    homes.link.set_cable(1, "up")
    homes.until_steps(first, 0)
    send(homes.coordinator, signal.SIGKILL)
    homes.coordinate()
    assert "Catching up" not in first.wait() + second.wait()
    assert cli.weights("home0") == cli.weights("home1") == cli.weights("calm")


def test_a_node_that_finds_no_coordinator_names_the_address_heeds_a_signal_and_gives_up(cli):
    (cli.folder / "invite").write_text(f"eftdist://secret@127.0.0.1:{(port := free_port())}")
    waiting = cli.start(f"{RUN} --invite invite --out waits")
    hasty = cli.start(f"{RUN} --invite invite --out hasty --join-timeout 1")
    assert f"gave up waiting for the coordinator at 127.0.0.1:{port} (nothing listens" in hasty.wait(1)
    waiting.until_output("Waiting for the coordinator")
    assert "stopped before it had a place" in pause(waiting)


def spoil(kind, steps):
    """Makes this process's engine damage its own state after each of these steps."""
    from eftdist.rounds.rounds import Rounds

    sound_step = Rounds.after_step

    def after_step(self, *arguments):
        yield from sound_step(self, *arguments)
        state = self.turns.state
        if self.turns.steps in steps and kind == "shared":
            state.shared.view(torch.int32)[3, 5] ^= 1
        elif self.turns.steps in steps:
            for blocks, w in state.local.change(state.whole):
                if blocks.stop == state.blocks:  # a weight of the output head
                    w.view(torch.int32)[-70, 0] = w.view(torch.int32)[-70, 0] ^ 2**30 if kind == "bit" else -1

    Rounds.after_step = after_step


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("bit", "node 1's message"),
        pytest.param("nan", "not finite", marks=pytest.mark.slow),
        pytest.param("shared", "its copy of the shared weights differs", marks=pytest.mark.slow),
    ],
)
def test_one_faulty_node_is_named_and_mended_and_the_model_is_sound(cli, homes, kind, why):
    run = Numbered(homes, "--nodes 2 --steps 150")
    run.coordinate()
    sound, faulty = run.node(0), run.node(1, before=partial(spoil, kind, {50}))
    assert why in sound.wait() and "node 0's message" not in sound.output and faulty.wait()
    assert cli.weights("home0") == cli.weights("home1") and cli.summary("home0")["val_loss"] < 3.3
    assert sum(record["loss"] for record in cli.metrics("home1")[-10:]) / 10 < 3.3, "the faulty node trains again"


@pytest.mark.slow
def test_a_node_that_keeps_failing_is_dropped_and_named(cli, homes):
    run = Numbered(homes, "--nodes 2 --min-nodes 1 --steps 150")
    coordinator = run.coordinate()
    sound, faulty = run.node(0), run.node(1, before=partial(spoil, "nan", range(20, 150, 12)))
    assert "the coordinator dropped this node, node 1" in faulty.wait(1)
    sound.wait()
    assert "Node 1 was dropped" in coordinator.output and cli.summary("home0")["val_loss"] < 3.3


@pytest.mark.slow
def test_past_three_nodes_the_mean_goes_down_and_all_end_alike(cli, homes):
    run = Numbered(homes, "--nodes 4 --steps 60 --eval-rows 64")
    run.coordinate("--out hub")
    for command in [run.node(node) for node in range(4)]:
        assert "dropped" not in command.wait()
    assert len({cli.weights(f"home{node}") for node in range(4)}) == 1
    assert len(Ledger(cli.folder / "hub").read("turns", Turn)[5].parts) == 2, "two messages for four nodes"
    cli(f"{LOCAL} --steps 60 --eval-rows 64 --nproc 4 --out exact")
    assert cli.summary("home0")["val_loss"] == pytest.approx(cli.summary("exact")["val_loss"], abs=0.05)


@pytest.mark.parametrize("folders", ["shared", pytest.param("own", marks=pytest.mark.slow)])
def test_two_nodes_that_format_2_paused_go_on_whole(cli, folders):
    shutil.copytree(FIXTURES / "format-2/nodes", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    if folders == "shared":
        shutil.copytree(cli.folder / "node1/checkpoints", cli.folder / "node0/checkpoints", dirs_exist_ok=True)
    line = f"pretrain --resume --data tokens --nodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    outs = ["node0", "node0" if folders == "shared" else "node1"]
    for command in [cli.start(f"{line} --node-rank {node} --out {out}") for node, out in enumerate(outs)]:
        assert "Resuming after step 11" in command.wait() and "Catching up" not in command.output
    expected = [record["loss"] for record in cli.metrics("undisturbed")]
    assert [record["loss"] for record in cli.metrics("node0")] == pytest.approx(expected, abs=5e-3)
    assert cli.summary("node0")["val_loss"] == pytest.approx(cli.summary("undisturbed")["val_loss"], abs=5e-3)


def die_before_writing_the_model():
    from eftdist.run.checkpoint.saver import Saver

    Saver.write_result = lambda *arguments: os._exit(1)


@pytest.mark.slow
def test_a_node_0_that_has_finished_hosts_again_for_a_node_that_died_at_the_very_end(cli):
    line = f"{LOCAL} --nodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    lines = [f"{line} --node-rank {node} --out node{node}" for node in range(2)]
    first, second = cli.start(lines[0]), cli.start(lines[1], before=die_before_writing_the_model)
    first.wait(), second.wait(1)
    first, second = map(cli.start, lines)
    assert "waits for them" in first.wait() and second.wait() and cli.weights("node0") == cli.weights("node1")
    assert "waits for them" not in cli(lines[0])


def test_a_run_between_machines_needs_a_secret_and_under_slurm_takes_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert find_invite({}, Placement(2, 0, 1, "127.0.0.1", 1)).secret == b""
    with pytest.raises(BadInput, match="needs a secret"):
        find_invite({}, remote := Placement(2, 0, 1, "node0.example", 1))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert (
        find_invite({}, remote).secret == find_invite({}, remote).secret == (tmp_path / "eftdist/secret").read_bytes()
    )
    assert (tmp_path / "eftdist/secret").stat().st_mode & 0o077 == 0
