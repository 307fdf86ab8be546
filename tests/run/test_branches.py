"""Branches, mixtures and the Python interface, through whole runs."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from eftdist.run.checkpoint.format import newest_manifest
from tests.harness import FIXTURES

TINY = "pretrain --config tiny.yaml"
MICRO = "pretrain --config micro.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--exchange onebit --opt adamw", "--exchange local --sync-every 8 --opt muon"])
def test_a_branch_that_changes_nothing_is_the_run_left_alone_and_outlives_it(cli, flags):
    cli(f"{MICRO} --out calm --nproc 2 --eval-at 7 {flags}")
    line, expected = (
        "pretrain --branch-from calm/checkpoints/step-00000007 --out branch --nproc 2 --resume",
        cli.losses("calm"),
    )
    weights = cli.weights("calm")
    assert "was saved by 2 ranks, and this run has 1" in cli(f"{line} --out alone --nproc 1 --stop-at 8")
    output = cli(f"{line} --stop-at 11")
    assert "Branching from" in output and "was saved by" not in output
    shutil.rmtree(cli.folder / "calm")
    cli(line)
    assert cli.losses("branch") == expected[7:] and cli.weights("branch") == weights


@pytest.mark.slow
def test_a_branch_onto_wsd_makes_no_jump_and_takes_rows_that_its_parent_did_not(cli):
    cli(f"{TINY} --out parent --opt adamw --steps 40 --pack --eval-at 25")
    line = "pretrain --branch-from parent/checkpoints/step-00000025 --schedule wsd --min-lr 0"
    assert "no row twice" in cli(f"{line} --out branch --steps 60 --batch-size 16 --decay-steps 10")
    before, after = cli.metrics("parent")[20:25], cli.metrics("branch")
    assert after[0]["lr"] == after[24]["lr"] == before[-1]["lr"] and after[-1]["lr"] == 0
    assert max(record["loss"] for record in after[:5]) < max(record["loss"] for record in before) + 0.05
    assert "runs out: from step" in cli("pretrain --branch-from branch --out long --steps 5000 --lr 0.02 --stop-at 61")
    assert 0 < cli.metrics("long")[0]["lr"] < 1e-4, "it warms up from where its parent ended"
    assert "--opt must stay adamw, and cannot be sgd" in cli(f"{line} --out other --opt sgd", expect=2)


def test_a_parent_that_has_cooled_warms_up_again_and_passes_no_floor_to_a_constant_one(cli):
    cli(f"{MICRO} --out cooled --steps 6 --opt muon --lr 4e-3 --rest-lr 1e-3 --schedule linear --min-lr 0")
    line = "pretrain --branch-from cooled/checkpoints/step-00000006 --steps 12"
    cli(f"{line} --steps 26 --out again --stop-at 8")
    assert [record["lr"] for record in cli.metrics("again")] == [2e-3, 4e-3]
    assert "eftom at 0.0005 on the rest" in cli(f"{line} --lr 2e-3 --schedule constant")
    assert cli.metrics("runs/cooled-branch")[-1]["lr"] == 2e-3


def momentum(folder, ranks):
    return sum(load_file(folder / f"rank-{rank:05}.safetensors")["state.momentum"].sum().item() for rank in ranks)


def test_a_branch_carries_the_momentum_from_exchange_to_exchange(cli):
    cli(f"{TINY} --out dense --opt signum --exchange dense --lr 0.003 --stop-at 5 --nproc 2")
    expected, parent = momentum(cli.folder / "dense/checkpoints/step-00000005", [0, 1]), "dense"
    frozen = "--beta 0.99999 --nproc 2"
    for step, (exchange, ranks) in enumerate([("local", [1]), ("vote", [1]), ("onebit", [0, 1])], 6):
        cli(f"pretrain --branch-from {parent} --out {exchange} --exchange {exchange} {frozen} --stop-at {step}")
        assert momentum(cli.folder / f"{exchange}/checkpoints/step-{step:08}", ranks) == pytest.approx(
            expected, rel=1e-2
        )
        parent = exchange


def test_a_checkpoint_of_format_1_can_be_branched_from(cli):
    shutil.copytree(FIXTURES / "format-1", cli.folder, dirs_exist_ok=True)
    cli("pretrain --branch-from run --out branch --data tokens --nproc 2")
    ours, theirs = (cli.metrics(run)[-1] for run in ("branch", "undisturbed"))
    assert (ours["tokens"], ours["val_loss"]) == (theirs["tokens"], pytest.approx(theirs["val_loss"], abs=5e-3))


@pytest.mark.slow
def test_a_mixture_gives_each_sources_epochs_and_loss_on_any_ranks(cli):
    line = f"{TINY} --data builtin --data short.txt --mix 3,1 --steps 60 --pack --document-attention --resume"
    output = cli(f"{line} --out one")
    assert "builtin gives 75% of the rows (0." in output and "short.txt gives 25% of the rows (1." in output
    last = cli.metrics("one")[-1]
    builtin, short = last["val_loss_by_source"].values()
    assert builtin != short and last["val_loss"] == pytest.approx(0.75 * builtin + 0.25 * short)
    cli(f"{line} --out two --nproc 2 --stop-at 5")
    cli("pretrain --out two --resume --stop-at 10")
    assert [r["loss"] for r in cli.metrics("two")] == pytest.approx(
        [r["loss"] for r in cli.metrics("one")][:10], abs=1e-3
    )
    cli(f"{line} --out across --no-document-attention --stop-at 1")
    assert abs(cli.metrics("across")[0]["grad_norm"] - cli.metrics("one")[0]["grad_norm"]) > 1e-4
    [entry] = json.loads((cli.folder / "one/files.json").read_text())
    assert entry["path"].endswith("short.txt") and entry["role"] == "train"


def test_eval_warns_of_rows_that_the_run_trained_on(cli):
    cli(f"{TINY} --out run --data short.txt")
    assert "the run trained on at least" in cli("eval run --data short.txt") and "the run trained" not in cli(
        "eval run"
    )


def test_a_character_cut_in_two_costs_only_itself(cli):
    (cli.folder / "greek.txt").write_text("".join(f"{n:03} {'λ' * 60}\n" for n in range(100)))
    cli(f"{TINY} --out run --steps 2 --seq-len 33")
    scores = cli.scores("run --data greek.txt")
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2))
    assert cli("generate run --prompt Hello --max-new-tokens 20").startswith("Hello")


SCRIPT = """
import pathlib, torch, eftdist
torch.ones(999, 999) @ torch.ones(999, 999)  # as a notebook would have used torch's threads
shape = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
run = eftdist.pretrain("tiny.yaml", model=shape, nproc=2, steps=4, pack=True, eval_at=[2], out=pathlib.Path("-run"))
assert run == eftdist.load_run("-run") and run.status == "done" and run.settings["model"]["hidden_size"] == 16
print("steps", [line["step"] for line in run.metrics if "val_loss" in line], run.model.name)
for wrong in (dict(stpes=3), dict(opt="moun")):  # found before the run's process starts, and by it
    try:
        eftdist.pretrain(**wrong)
    except ValueError as error:
        print("raised:", error)
"""


@pytest.mark.slowest
def test_from_a_script_with_no_main_guard(cli):
    (cli.folder / "script.py").write_text(SCRIPT)
    environment = os.environ | cli.environment | {"FORCE_COLOR": "1", "TERM": "xterm-color"}  # as a notebook's
    output = subprocess.check_output([sys.executable, "script.py"], cwd=cli.folder, text=True, env=environment)
    assert "raised: unknown rule 'moun'" in output and "\x1b" not in output
    assert "Done. The model is in" in output and "steps [2, 4] model" in output and "Did you mean 'steps'?" in output


def test_a_branch_may_have_longer_rows(cli):
    cli("pretrain --config micro.yaml --pack --steps 10 --out parent")
    cli("pretrain --branch-from parent --seq-len 32 --steps 15 --out longer")
    [source] = newest_manifest(cli.folder / "longer/checkpoints")["position"]["sources"]
    assert source["taken"] == 5 * 4 and source["earlier_epochs"] == cli.summary("parent")["epochs"]["builtin"]
    assert cli.summary("longer")["tokens"] == 10 * 4 * 16 + 5 * 4 * 32
