"""Whole runs through the command line, on real ranks."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
import yaml

from eftdist.cli.main import COMMANDS, run
from tests.harness import C4, REPOSITORY, assert_same_curve, free_port, needs_c4, needs_compiler

TINY = "pretrain --config tiny.yaml"
MICRO = "pretrain --config micro.yaml"
UNEVEN = f"{TINY} --data short.txt --clip 1 --batch-size 7"


@pytest.mark.slow
def test_dense_is_one_curve_on_any_ranks_and_micro_batches(cli):
    cli.shared(UNEVEN, "one")
    assert max(record["grad_norm"] for record in cli.metrics("one")) > 1, "clipping acts"
    for index, spread in enumerate(["--nproc 2", "--nproc 3 --micro-batch-size 2", "--micro-batch-size 3"]):
        cli(f"{UNEVEN} --out run{index} {spread} --activation-checkpointing")
        assert_same_curve(cli, f"run{index}", "one", 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, pytest.param(2, marks=pytest.mark.slowest), 3])
def test_zero_matches_our_engine_and_resumes_and_exports(cli, stage):
    cli.shared(UNEVEN, "ours")
    line = f"{UNEVEN} --out zero --engine deepspeed --zero-stage {stage} --nproc 2 --micro-batch-size 3 --resume"
    cli(f"{line} --stop-at 9")
    assert "on the 2 ranks that saved" in cli(f"{line} --nproc 1", expect=2)
    assert "Resuming after step 9" in cli(line)
    assert_same_curve(cli, "zero", "ours", 1e-3)
    cli("export zero/checkpoints/step-00000020 --out exported")
    assert (cli.folder / "exported/model.safetensors").read_bytes() == cli.weights("zero")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_transformers_gets_the_reported_validation_loss(cli, precision):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    documents = ["The quick brown fox.", "Größe, 大小 and a line that runs past the end of its row, by some way."]
    (cli.folder / "held.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    cli(f"{TINY} --out run --steps 8 --val-data held.jsonl --nproc 2 --exchange onebit --precision {precision}")
    model = AutoModelForCausalLM.from_pretrained(cli.folder / "run/model")
    tokenizer = AutoTokenizer.from_pretrained(cli.folder / "run/model")
    rows = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id][:48]]) for text in documents]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    expected = total / sum(row.numel() - 1 for row in rows)
    assert cli.summary("run")["val_loss"] == pytest.approx(expected, abs=1e-5 if precision == "fp32" else 5e-3)


def test_the_run_folder(cli):
    output = cli(f"{TINY} --out run --nproc 2 --p1 2 --p2 0 --lr 0.002 --log-every 8 --eval-at 5 --data short.txt")
    assert "auto chose onebit" in output and "1.7 epochs" in output and "\x1b" not in output
    records = cli.metrics("run")
    assert [(r["step"], "val_loss" in r) for r in records] == [(1, 0), (5, 1), (8, 0), (16, 0), (20, 1)]
    assert records[0].keys() >= {"loss", "lr", "grad_norm", "tokens", "tokens_per_s", "wire_bytes"}
    assert [records[0]["lr"], records[-1]["lr"]] == pytest.approx([0.001, 0.0002])
    config = yaml.safe_load((cli.folder / "run/config.yaml").read_text())
    assert (config["exchange"], config["lead"]) == ("onebit", 2)
    assert list(cli.summary("run")["losses"]) == ["5", "20"]

    before = cli.weights("run")
    assert "already holds a run" in cli(f"{TINY} --out run", expect=2)
    cli("pretrain --config run/config.yaml --out again --nproc 2")
    assert cli.weights("again") == cli.weights("run") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model llama-350", "Did you mean 'llama-350m'?"),
        ("--opt eftomm", "Did you mean 'eftom'?"),
        ("--exchange 1bit", "Did you mean 'onebit'?"),
        ("--precision bf61", "Did you mean 'bf16'?"),
        ("--data bultin", "Did you mean 'builtin'?"),
        ("--tokenizer byte", "Did you mean 'bytes'?"),
        ("--stpes 5", "--steps"),
        ("--config typo.yaml", "typo.yaml: unknown setting 'weight_decya'. Did you mean 'weight_decay'?"),
        ("--p2 1.5", "p2 must be in [0, 1)"),
        ("--lr nan", "--lr must be a number"),
        ("--seq-len 2M", "at most 1,048,576"),
        ("--nproc 9", "use --batch-size 9"),
        ("--exchange vote", "vote needs a sign rule"),
        ("--engine deepspeed --exchange onebit", "--engine accelerate can"),
        ("--engine deepspeed --opt fxts", "--engine accelerate can"),
        ("--engine deepspeed --opt muon", "Leave out --engine"),
        ("--opt muon --exchange vote", "dense and onebit take any rule"),
        ("--rest-opt muon", "must work element by element"),
        ("--sync-every 8", "--sync-every needs --exchange local"),
        ("--exchange local --min-nodes 1", "--min-nodes needs --invite, or else --nodes"),
        ("--exchange local --secret-file tiny.yaml", "--secret-file needs several --nodes"),
        ("--schedule cosin", "Choose from cosine, linear, wsd, constant."),
        ("--join-timeout 99999999999d", "at most 20 days"),
        ("--data builtin --data short.txt --mix 1", "--mix has 1 weight, and --data has 2 sources"),
        ("--min-lr 1", "above the peak rate"),
        ("--decay-steps 19", "longer than the run's 20 steps"),
        ("--document-attention", "needs --pack"),
        ("--branch-from tiny.yaml", "is not a checkpoint"),
        ("--nodes 2", "needs --node-rank"),
        ("--data missing/corpus.txt", "does not exist"),
        ("--out tiny.yaml", "is not a folder"),
        ("--config code.yaml", "a config file cannot run code"),
        ("--model '\x1b[2J[red]'", r"\x1b[2J[red]"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(cli, arguments, message):
    (cli.folder / "typo.yaml").write_text("weight_decya: 0.1")
    (cli.folder / "code.yaml").write_text("opt: anything.py:rule")
    output = cli(f"{TINY} --out run {arguments}", expect=2)
    [error] = [line for line in output.splitlines() if line.startswith("error: ")]
    assert message in error and output.endswith(f"{error}\n")
    assert not (cli.folder / "run").exists()


def test_dry_run_gives_sizes_and_writes_nothing(cli):
    output = cli("pretrain --model llama-350m --opt eftom --nproc 4 --exchange onebit --dry-run")
    assert "368,231,424" in output and "123M" in output and "77.7 MB" in output and "no GPU" in output
    assert not (cli.folder / "runs").exists()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_shows_no_value_after_a_switch(command, capsys, monkeypatch):
    monkeypatch.setattr("eftdist.processes.make_output_lossy", lambda: None)
    assert run([*command.split(), "--help"]) == 0
    output = capsys.readouterr().out
    assert "--help" in output and "<bool>" not in output


def test_help_imports_no_torch():
    code = "import sys; from eftdist.cli.main import run; run(['pretrain', '--help-all']); print(sorted(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "--exchange" in output and "'torch'" not in output and "'numpy'" not in output
    assert "--no-pack" in output and "<bool>" not in output and "5000,10000" in output and "(5000" not in output


@pytest.mark.slowest
def test_under_accelerate_launch_which_starts_its_ranks_by_torchrun(cli):
    cli.shared(f"{MICRO} --nproc 2 --exchange onebit", "ours")
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        REPOSITORY / "launch/accelerate.yaml",
    ]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port()), "-m", "eftdist"]
    command = [*launcher, *MICRO.split(), "--out", "theirs", "--exchange", "onebit"]
    subprocess.run(command, cwd=cli.folder, env=os.environ | cli.environment, check=True)
    assert cli.weights("theirs") == cli.weights("ours")


@pytest.mark.slow
@needs_compiler
def test_compiled_run_gives_the_eager_curve(cli):
    cli(f"{UNEVEN} --batch-size 8 --out eager")
    assert ", compiled." in cli(f"{UNEVEN} --batch-size 8 --out compiled --compile")
    assert_same_curve(cli, "compiled", "eager", 2e-3)


def test_without_a_compiler_the_run_is_eager(cli):
    assert "not compiled" in cli(f"{MICRO} --out run --compile --steps 2", CXX="no-such-compiler")


def test_diagnostics_and_tensorboard(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(f"{TINY} --out run --diagnostics --tracker tensorboard --opt signum --lr 0.001 --weight-decay 0 --steps 10")
    record = cli.metrics("run")[-1]
    head = record["layers"]["lm_head"]
    assert list(record["layers"]) == ["embed_tokens", "layers.0", "layers.1", "norm", "lm_head"]
    assert head["update_norm"] == pytest.approx(record["lr"] * math.sqrt(384 * 32), rel=1e-3)
    assert 0 < head["angular_update"] <= head["update_norm"] / head["weight_norm"] * 1.001
    events = EventAccumulator(str(cli.folder / "run/tensorboard")).Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx([r["loss"] for r in cli.metrics("run")])


def test_the_residual_is_what_onebit_has_yet_to_send(cli):
    cli(f"{TINY} --out run --diagnostics --exchange onebit --steps 1")
    [record] = cli.metrics("run")
    residual = math.hypot(*(layer["residual"] for layer in record["layers"].values()))
    cli(f"{TINY} --out dense --steps 1")
    # A block's signs and its error are at right angles, and add up to the gradient.
    assert residual > 0.3 * record["grad_norm"]
    assert math.hypot(residual, record["grad_norm"]) == pytest.approx(cli.metrics("dense")[0]["grad_norm"], rel=2e-3)


@pytest.mark.slow
def test_wandb_offline(cli):
    cli(f"{MICRO} --out run --tracker wandb --steps 3", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    [log] = (cli.folder / "run/wandb").glob("offline-run-*/*.wandb")
    assert b"val_loss" in log.read_bytes()


@pytest.mark.slow
@needs_c4
def test_it_learns_on_real_c4(cli):
    output = cli(f"{TINY} --out run --nproc 2 --exchange onebit --steps 150 --data", C4)
    assert "c4-validation" in output and cli.summary("run")["val_loss"] < 3.3


@pytest.mark.gpu
@pytest.mark.parametrize("spread", ["--nproc 1", "--nproc 1 --exchange onebit", "--nproc 2 --exchange onebit"])
def test_on_a_gpu_with_every_fast_path(cli, spread):
    cli(f"{TINY} --out cpu {spread}")
    cli(f"{TINY} --out card {spread} --compile --stop-at 10", CUDA_VISIBLE_DEVICES="0")
    cli(f"{TINY} --out card {spread} --resume", CUDA_VISIBLE_DEVICES="0")
    assert cli.summary("card")["val_loss"] == pytest.approx(cli.summary("cpu")["val_loss"], abs=0.05)


def test_planning_from_a_laptop_ends_in_a_command_that_is_taken(cli):
    output = cli("pretrain --model llama-350m --batch-size 128 --dry-run --gpu rtx4090 --link 1gbit --nodes 2")
    table = output[output.index("Estimates, not measurements") :].splitlines()
    gains = {line.split()[0].rstrip(","): float(line.split()[-2].rstrip("×")) for line in table if line.endswith("×")}
    assert gains["dense"] < gains["one"] == 1 < gains["onebit"] < gains["local"] < 2
    coordinate, start, join = (line.removeprefix("eftdist ") for line in table if line.startswith("eftdist "))
    assert (coordinate, join) == ("coordinate --master-addr ITS_ADDRESS", "join invite")
    assert "from a node, local" in cli(f"{start} --dry-run")


def test_a_plan_offers_no_command_that_cannot_run(cli):
    output = cli("pretrain --model llama-7b --dry-run --gpu rtx3090 --nodes 2 --link 1gbit")
    assert "None of these fits" in output and "Run this" not in output
    local = "--exchange local --sync-every 20 --outer-lr 0.9"
    output = cli(f"pretrain --model llama-350m --batch-size 128 --dry-run --gpu t4 --nodes 2 --link 1gbit {local}")
    command = next(line for line in output.splitlines() if line.startswith("eftdist pretrain"))
    assert "--sync-every 20" in command and cli(command.removeprefix("eftdist ") + " --dry-run")


def test_a_dry_run_tells_the_bytes_within_and_between_nodes_apart(cli):
    line = "pretrain --model llama-350m --precision bf16 --nodes 3 --nproc 2 --dry-run"
    output = " ".join(cli(f"{line} --exchange onebit").split())
    assert "within a node, from a rank, onebit 394 MB" in output and "from a node, onebit 69 MB" in output
    assert "onebit" not in cli(f"{line} --engine deepspeed")
