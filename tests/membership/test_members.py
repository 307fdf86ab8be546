"""Nodes that leave and join, as real processes on loopback."""

import os
import signal

import pytest

from tests.harness import free_port

LOCAL = "pretrain --config tiny.yaml --exchange local --sync-every 8 --resume"


class Cluster:
    def __init__(self, cli, flags):
        (cli.folder / "secret").write_text("the words that all nodes know")
        self.cli, self.where = cli, f"--master-addr 127.0.0.1 --master-port {free_port()} --secret-file secret"
        self.line = f"{LOCAL} {self.where} --rank-timeout 8s {flags}"

    def node(self, node, more=""):
        return self.cli.start(f"{self.line} --node-rank {node} --out node{node} {more}")

    def last(self, node):
        return (self.cli.metrics(f"node{node}") or [{"step": 0, "nodes": 0}])[-1]

    def until_nodes(self, command, node, count):
        since = self.last(node)["step"]
        command.until(lambda: self.last(node)["nodes"] == count and self.last(node)["step"] > since + 10)


@pytest.mark.parametrize("shares", ["", "--share auto"], ids=["fixed", "auto"])
def test_survivors_go_on_through_a_kill_a_freeze_a_signal_and_returns(cli, shares):
    cluster = Cluster(cli, f"--nodes 3 --min-nodes 1 --steps 100k {shares}")
    cli.start(f"coordinate {cluster.where}").until_output("Listening")
    first, keeper, third = (cluster.node(node, "--nproc 2" * (node == 1)) for node in range(3))
    cluster.until_nodes(keeper, 1, 3)
    os.killpg(first.process.pid, signal.SIGKILL)
    cluster.until_nodes(keeper, 1, 2)
    os.killpg(third.process.pid, signal.SIGSTOP)
    cluster.until_nodes(keeper, 1, 1)
    os.killpg(third.process.pid, signal.SIGCONT)
    newcomer = cluster.node(5, "--nproc 2")
    cluster.until_nodes(keeper, 1, 3)
    newcomer.until(lambda: any((cli.folder / "node5/checkpoints").glob("step-*[0-9]")), timeout=30)
    third.process.terminate()
    assert "Joined the run" in third.wait(75)
    cluster.until_nodes(keeper, 1, 2)
    for command in (keeper, newcomer):
        command.process.terminate()
        command.wait(75)
    assert all(news in keeper.output for news in ("Node 0 was lost", "Node 2 was lost", "Node 5 joined", "Node 2 left"))
    assert [record["step"] for record in cli.metrics("node1")] == list(range(1, cluster.last(1)["step"] + 1))
    assert cluster.last(5)["tokens"] == pytest.approx(cluster.last(5)["step"] * 8 * 48, rel=0.01)


def test_without_a_change_of_members_it_is_the_fixed_run_bit_for_bit_even_when_killed(cli):
    cli(f"{LOCAL} --steps 80 --nproc 2 --out fixed")
    cluster = Cluster(cli, "--nodes 2 --min-nodes 2 --steps 80 --save-every 7")
    commands = [cluster.node(node) for node in range(2)]
    commands[0].until(lambda: cluster.last(0)["step"] > 30)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for command in commands:
            os.killpg(command.process.pid, number)
    for command in [cluster.node(node) for node in range(2)]:
        assert "Resuming after" in command.wait()
    assert cli.weights("node0") == cli.weights("node1") == cli.weights("fixed")


def test_nodes_save_and_wait_for_the_coordinator_and_a_stranger_gets_no_place(cli):
    cluster = Cluster(cli, "--nodes 2 --min-nodes 2 --steps 400")
    coordinator = cli.start(f"coordinate {cluster.where}")
    coordinator.until_output("Listening")
    commands = [cluster.node(node) for node in range(2)]
    (cli.folder / "wrong").write_text("some other words, which nobody knows")
    assert "--secret-file is not the run's" in cluster.node(2, "--secret-file wrong").wait(2)
    commands[0].until(lambda: cluster.last(0)["step"] > 5)
    coordinator.process.kill()
    commands[0].until_output("Waiting for the coordinator")
    cli.start(f"coordinate {cluster.where}")
    assert "the coordinator is gone" in commands[1].wait() and commands[0].wait()
    assert cli.weights("node0") == cli.weights("node1") and not (cli.folder / "node2/checkpoints").exists()
    assert not any(b"the words" in path.read_bytes() for path in cli.folder.glob("node*/**/*") if path.is_file())


def test_a_node_that_wakes_after_the_end_makes_no_second_model(cli):
    cluster = Cluster(cli, "--nodes 2 --min-nodes 1 --steps 120")
    cli.start(f"coordinate {cluster.where}").until_output("Listening")
    keeper, sleeper = (cluster.node(node) for node in range(2))
    sleeper.until(lambda: cluster.last(1)["step"] > 5)
    os.killpg(sleeper.process.pid, signal.SIGSTOP)
    keeper.wait()
    os.killpg(sleeper.process.pid, signal.SIGCONT)
    assert "finished without this node. Its model is on node 0." in sleeper.wait(2)
    assert not (cli.folder / "node1/model").exists()
