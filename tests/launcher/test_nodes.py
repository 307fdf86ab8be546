"""Several nodes, each a launcher of its own: on loopback, and in network namespaces for the kernel's byte counters."""

import json
import signal
from functools import partial

import pytest

from eftdist.tools.experiments import network
from tests.harness import assert_same_curve, free_port, needs_namespaces, nodes

TINY = "pretrain --config tiny.yaml"
MICRO = "pretrain --config micro.yaml"


def test_unequal_nodes_sharing_a_folder(cli):
    cli.shared(TINY, "one")
    for node in nodes(cli, f"{TINY} --out run", "--nproc 1", "--nproc 2"):
        assert "3 ranks over 2 nodes" in node.wait()
    assert_same_curve(cli, "run", "one", 1e-3)


@pytest.mark.parametrize(
    ("flags", "message"), [("--lr 0.02", "--lr is 0.02 there and 0.01 on node 0"), ("--data short.txt", "train rows")]
)
def test_a_mismatch_names_the_node_and_the_field(cli, flags, message):
    for node in nodes(cli, MICRO, "--out a", f"--out b {flags}"):
        output = node.wait(2)
        assert "on node 1" in output and message in output


@pytest.mark.parametrize(("node", "missing"), [(0, "node 1, node 2 never came"), (1, "node 0 at 127.0.0.1")])
def test_a_node_that_never_comes_is_named(cli, node, missing):
    line = f"{MICRO} --nodes 3 --node-rank {node} --master-addr 127.0.0.1 --master-port {free_port()} --join-timeout 1s"
    output = cli(line, expect=1)
    assert missing in output and "firewall" in output


@pytest.mark.slow
@pytest.mark.parametrize("progress", ["whole but unnamed", "half written"])
def test_separate_disks_agree_when_only_one_node_finished_a_save(cli, progress):
    line = f"{MICRO} --exchange onebit --save-every 4 --resume"
    cli.shared(f"{MICRO} --nproc 2 --exchange onebit", "calm")
    for node in nodes(cli, f"{line} --stop-at 8", "--out a", "--out b"):
        node.wait()
    last = cli.folder / "b/checkpoints/step-00000008"
    draft = last.rename(last.with_suffix(".partial"))
    if progress == "half written":
        for name in ("checkpoint.json", "rank-00001.safetensors"):
            (draft / name).unlink()
    for node in nodes(cli, line, "--out a", "--out b"):
        assert f"Resuming after step {4 if progress == 'half written' else 8}" in node.wait()
    for run in ("a", "b"):
        assert cli.losses(run) == cli.losses("calm") and cli.weights(run) == cli.weights("calm")


@pytest.mark.slow
def test_on_another_layout_nodes_fetch_what_they_lack(cli):
    cli.shared(TINY, "calm")
    for node in nodes(cli, f"{TINY} --stop-at 4", "--out a", "--out b"):
        node.wait()
    for node in nodes(cli, f"{TINY} --resume", "--out a", "--out empty", "--out b"):
        assert "Resuming after step 4" in node.wait() and "Fetching rank-0000" in node.output
    assert_same_curve(cli, "a", "calm", 1e-3)
    assert cli.weights("empty") == cli.weights("a")


def test_a_shard_that_is_gone_for_good_is_named_and_can_be_reset(cli):
    for node in nodes(cli, f"{TINY} --exchange onebit --stop-at 10", "--out a", "--out b"):
        node.wait()
    error = cli("pretrain --out a --resume", expect=2)
    assert all(fact in error for fact in ("of step 10", "rank-00001", "node 1 saved it", "--reset-lost-shards"))
    assert "with its momentum at zero" in cli("pretrain --out a --resume --reset-lost-shards")
    losses = [record["loss"] for record in cli.metrics("a")]
    assert len(losses) == 20 and max(losses[10:]) < losses[9] + 0.1 and losses[-1] < losses[9] - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_node_is_named_on_the_others(cli, number):
    first, second, third = nodes(cli, f"{MICRO} --steps 100k --rank-timeout 4s", "--out a", "--out b", "--out c")
    first.until(lambda: len(cli.metrics("a")) > 2)
    second.ranks()[0].send_signal(number)
    for node in (first, third):
        assert "lost rank 1 on node 1" in node.wait(1, timeout=40)


def test_a_signal_to_one_node_pauses_all(cli):
    first, second = nodes(cli, f"{MICRO} --steps 100k", "--out a", "--out b")
    first.until(lambda: len(cli.metrics("a")) > 2)
    second.process.terminate()
    assert first.wait(75).splitlines()[-1] == second.wait(75).splitlines()[-1]


@pytest.mark.slowest
def test_max_restarts_on_two_nodes_with_two_ranks_each(cli):
    line = f"{MICRO} --steps 24 --save-every 2 --exchange onebit --nproc 2"
    for node in nodes(cli, line, "--out calm0", "--out calm1"):
        node.wait()
    first, second = nodes(cli, f"{line} --max-restarts 1", "--out a", "--out b")
    first.until(lambda: len(cli.metrics("a")) > 6)
    second.ranks()[1].kill()
    outputs = [first.wait(), second.wait()]
    assert "lost rank 3 on node 1" in outputs[0] and "killed by SIGKILL" in outputs[1]
    assert all("Restart 1 of 1" in output and "Resuming after step" in output for output in outputs)
    assert cli.weights("a") == cli.weights("b") == cli.weights("calm0") and cli.losses("a") == cli.losses("calm0")


def link_bytes(cli, name, flags, rate=None):
    """By the kernel, and by `wire_bytes`: what node 1 sends in a step."""
    shape = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "num_hidden_layers": 2}
    (cli.folder / "wide.json").write_text(json.dumps(shape))
    line = f"{TINY} --model wide.json --steps 10 --seq-len 8 --nodes 2 {flags}"
    with network.Network(2, rate) as link:
        started = [
            cli.start(
                f"{line} --node-rank {node} --master-addr {link.address(0)} --out {name}{node}",
                before=partial(network.enter, link.namespace(node)),
            )
            for node in range(2)
        ]
        outputs = [node.wait() for node in started]
        assert cli.weights(f"{name}0") == cli.weights(f"{name}1")
        return link.bytes_sent(1) / 10, cli.summary(f"{name}1"), outputs[0]


@pytest.mark.slow
@needs_namespaces
def test_bits_on_the_wire_by_the_kernels_counters(cli):
    sent, summary, _ = link_bytes(cli, "flat", "--exchange onebit")
    assert 1.125 < sent * 8 / summary["parameters"] <= 1.2  # half of the model goes up from a rank, and half down
    assert summary["wire_bytes"] == pytest.approx(sent, rel=0.1)
    pooled, _, _ = link_bytes(cli, "pooled", "--exchange onebit --nproc 2")
    assert pooled == pytest.approx(sent, rel=0.1)
    assert 2 * cli.summary("pooled1")["link_bytes"] == pytest.approx(pooled, rel=0.1), "each rank sends half"


@pytest.mark.slowest
@needs_namespaces
def test_a_dense_run_on_a_slow_link_says_what_onebit_would_take(cli):
    sent, summary, output = link_bytes(cli, "dense", "--exchange dense", rate=60e6)
    assert summary["wire_bytes"] == pytest.approx(sent, rel=0.1)
    assert output.count("With --exchange onebit it would take") == output.count("With --exchange local") == 1
