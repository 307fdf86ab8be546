"""`--exchange local` through the command line."""

import errno
import itertools
import os
from functools import partial

import pytest
import yaml

from tests.harness import nodes

LOCAL = "pretrain --config tiny.yaml --exchange local --sync-every 8 --steps 30"


@pytest.mark.parametrize("more", ["--opt muon", pytest.param("--opt adamw --precision bf16", marks=pytest.mark.slow)])
def test_it_learns_resumes_exactly_and_exports_the_shared_weights(cli, more):
    line = f"{LOCAL} --nproc 2 --eval-at 13 --resume {more}"
    cli(f"{line} --out calm")
    cli(f"{line} --out run --stop-at 13")
    scores = cli.scores("run")
    assert scores["loss"] == pytest.approx(cli.metrics("run")[-1]["val_loss"], abs=5e-3)
    cli(f"{line} --out run")
    assert cli.losses("run") == cli.losses("calm") and cli.weights("run") == cli.weights("calm")
    last = cli.metrics("run")[-1]
    assert last["val_loss"] < 3.6 and last["nodes"] == 2 and [each["node"] for each in last["members"]] == [0, 1]


@pytest.mark.slow
def test_a_nodes_ranks_shard_its_state_and_any_folder_goes_on_alone(cli):
    cli(f"{LOCAL} --out whole --nproc 2")
    for node in nodes(cli, f"{LOCAL} --stop-at 21 --share 1", "--out a", "--out b --nproc 2"):
        node.wait()
    # Ten turns have begun. The last may not have left yet, and the first line counts the tokenizer's upload too.
    a_turn = cli.summary("a")["parameters"] * 18 / 128 / 4
    assert all(9 < sum(record["link_bytes"] for record in cli.metrics(run)[1:]) / a_turn < 12.5 for run in "ab")
    assert "Resuming after step 21" in cli("pretrain --out b --resume")
    assert cli.summary("b")["val_loss"] == pytest.approx(cli.summary("whole")["val_loss"], abs=0.15)


def test_a_signal_to_one_node_pauses_both_at_one_step_and_the_link_is_fitted_once(cli):
    line = "pretrain --config tiny.yaml --exchange local --steps 100k --link 200kbit --resume"
    first, second = nodes(cli, line, "--out a", "--out b")
    first.until(lambda: len(cli.metrics("a")) > 2)
    second.process.terminate()
    outputs = [first.wait(75), second.wait(75)]
    assert outputs[0].splitlines()[-1] == outputs[1].splitlines()[-1]
    [every] = {yaml.safe_load((cli.folder / run / "config.yaml").read_text())["sync_every"] for run in "ab"}
    assert f"--link chose --sync-every {every}" in outputs[0]
    for node in nodes(cli, f"{line} --stop-at {cli.summary('a')['step'] + 2}", "--out a", "--out b"):
        assert "--link chose" not in node.wait()


def test_a_link_that_leaves_few_rounds_gets_a_warning(cli):
    line = "pretrain --config tiny.yaml --exchange local --nproc 2 --steps 200 --stop-at 1"
    assert "one node alone may then train faster" in cli(f"{line} --link 10kbit --out slow")
    fast = cli(f"{line} --link 100gbit --out fast")
    assert "--link chose --sync-every 1:" in fast and "one node alone" not in fast


def test_a_plan_counts_what_few_rounds_cost(cli):
    line = "pretrain --model llama-350m --batch-size 128 --dry-run --gpu rtx4090 --link 20mbit --nodes 2"
    assert "One node alone is the fastest" in cli(f"{line} --steps 200")
    assert "eftdist pretrain --invite invite" in cli(f"{line} --steps 30k")


def test_a_run_that_diverges_ends_on_all_nodes(cli):
    assert "Try a lower --lr" in cli(f"{LOCAL} --out run --nproc 2 --opt sgd --lr 1e12 --steps 80", expect=3)


def ruin_after_step_21():
    from eftdist.run.engines.sharded import ShardedEngine

    sound_step, steps = ShardedEngine.step, itertools.count(1)
    ShardedEngine.step = lambda self, batch, lr: sound_step(self, batch, 30 * lr if next(steps) > 21 else lr)


def test_when_validation_gets_far_worse_the_run_warns_and_keeps_the_last_good_checkpoint(cli):
    line = "pretrain --config micro.yaml --opt signum --schedule constant --steps 40 --eval-every 4 --save-every 2"
    assert "The loss was last good at step 20" in cli(f"{line} --keep 2 --out run", before=ruin_after_step_21)
    assert [path.name[-2:] for path in sorted((cli.folder / "run/checkpoints").iterdir())] == ["20", "38", "40"]


def with_no_room_for(method):
    from eftdist.run.checkpoint.run_folder import RunFolder
    from eftdist.run.checkpoint.saver import Saver

    def fail(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    setattr(RunFolder if method == "write_settings" else Saver, method, fail)


@pytest.mark.parametrize("method", ["write_settings", "write_result"])
def test_a_full_disk_is_named_with_the_way_on(cli, method):
    line = "pretrain --config micro.yaml --steps 2 --out run --resume"
    output = cli(line, before=partial(with_no_room_for, method), expect=1)
    assert "No space left on device" in output and "Once there is room" in output and "OSError" not in output
    assert "Done." in cli(line)
