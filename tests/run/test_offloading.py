"""`--offload`, and ZeRO within the outer loop, through the command line."""

import shutil
import signal
from types import SimpleNamespace

import pytest
from safetensors import safe_open

from tests.harness import nodes

MICRO = "pretrain --config micro.yaml --steps 12 --eval-at 5"
LOCAL = "--exchange local --sync-every 4 --outer-beta 0.5"


@pytest.mark.parametrize(
    "run",
    [
        f"{LOCAL} --opt muon --precision bf16",
        pytest.param(f"{LOCAL} --opt adamw", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_changes_its_offload_at_each_resume_ends_with_the_same_bytes(cli, run):
    line = f"{MICRO} {run} --nproc 2 --resume"
    cli(f"{line} --out plain")
    for flags in (
        "--offload optimizer --offload-dir state --stop-at 7",
        "--offload outer --stop-at 9",
        "--offload none",
    ):
        cli(f"{line} --out run {flags}")
    assert cli.losses("run") == cli.losses("plain") and cli.weights("run") == cli.weights("plain")
    assert not list((cli.folder / "state").iterdir())


@pytest.mark.slow
def test_a_killed_run_leaves_no_mapped_file_and_ends_with_the_same_bytes(cli):
    line = f"{MICRO} {LOCAL} --opt muon --precision bf16 --nproc 2 --steps 40 --save-every 3 --resume"
    cli(f"{line} --out plain")
    for step in (8, 21):
        command = cli.start(f"{line} --out run --offload optimizer --offload-dir state")
        command.until(lambda step=step: len(cli.metrics("run")) >= step)
        assert any("/state/" in each.path for each in command.ranks()[0].memory_maps())
        command.process.kill()
        command.wait(-signal.SIGKILL)
        assert not list((cli.folder / "state").iterdir())
    assert "Resuming after" in cli(f"{line} --out run")
    assert cli.losses("run") == cli.losses("plain") and cli.weights("run") == cli.weights("plain")
    with safe_open(cli.folder / "run/checkpoints/step-00000040/rank-00000.safetensors", "pt") as file:
        names = set(file.keys())
    assert {"state.master", "rounds.shared"} <= names and "rounds.local" not in names, "w is saved once"


def with_a_full_disk():
    shutil.disk_usage = lambda path: SimpleNamespace(free=1000)


def test_a_folder_that_cannot_take_the_state_is_refused_before_the_run_begins(cli):
    line = f"{MICRO} --out run --offload optimizer --offload-dir"
    assert "--offload-dir state has 1 kB free" in cli(f"{line} state", expect=2, before=with_a_full_disk)
    assert "--offload-dir short.txt cannot be used as a folder" in cli(f"{line} short.txt", expect=2)
    assert not (cli.folder / "run").exists()


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("stage", "legs"), [(1, ["--offload outer"]), (3, ["--offload optimizer --stop-at 7", "--offload none"])]
)
def test_zero_on_unequal_nodes_gives_our_engines_losses_and_resumes(cli, stage, legs):
    line = f"pretrain --config tiny.yaml {LOCAL} --opt adamw --steps 12 --micro-batch-size 2 --eval-at 5 --resume"
    for node in nodes(cli, line, "--out ours --nproc 2 --share 2", "--out ours1 --share 1"):
        node.wait()
    line += f" --engine deepspeed --zero-stage {stage}"
    for flags in legs:
        for node in nodes(cli, f"{line} {flags}", "--out zero --nproc 2 --share 2", "--out zero1 --share 1"):
            node.wait()
    # Rounding flips a few of the signs that are sent. That moves a spike in the gradient's norm, but hardly the loss.
    zero, ours = ([x for _, *losses in cli.losses(run) for x in losses if x] for run in ("zero", "ours"))
    assert zero == pytest.approx(ours, abs=1e-3) and ours[-1] < ours[0] - 1
    assert cli.weights("zero") == cli.weights("zero1")


def test_zero_under_local_needs_several_nodes(cli):
    assert "needs several --nodes" in cli(f"{MICRO} --engine deepspeed --exchange local --nproc 2", expect=2)
