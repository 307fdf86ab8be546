"""A run's length, where it follows the corpus, and the defaults of fine-tuning."""

import json

import pytest
import yaml

from tests.data.helpers import jsonl

SHAPE = {"hidden_size": 32, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 1}
OPEN = "pretrain --config open.json"


@pytest.fixture
def cli(cli):
    """notes.jsonl has 95 training rows, and open.json gives no length."""
    (cli.folder / "notes.jsonl").write_text(jsonl(f"note {number}" for number in range(100)))
    config = {"model": SHAPE, "data": "notes.jsonl", "tokenizer": "bytes", "pack": False, "seq_len": 16}
    (cli.folder / "open.json").write_text(json.dumps(config | {"batch_size": 19, "eval_rows": 4, "log_every": 1}))
    return cli


def plan(cli, line):
    output = cli(f"{line} --dry-run --json")
    return json.loads(output[output.index("{\n") :])


def stored(cli, run):
    return yaml.safe_load((cli.folder / run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("flags", "steps", "epochs"),
    [
        ("", 20, 4),
        ("--budget 48h", 20, 4),
        ("--epochs 10", 50, 10),
        ("--epochs 0.4", 2, 0.4),
        ("--steps 500", 500, 100),
        ("--steps 500 --epochs 2", 10, 2),
        ("--steps 5 --epochs 2", 5, 1),
        ("--budget 48h --epochs 6", 30, 6),
        ("--batch-size auto", 126, 3.98),
        ("--data notes.jsonl --data builtin --mix 1,1", 40, 4),
    ],
)
def test_only_a_length_that_the_user_gave_makes_more_than_four_passes(cli, flags, steps, epochs):
    planned = plan(cli, f"{OPEN} {flags}")
    assert (planned["steps"], planned["epochs"]) == (steps, pytest.approx(epochs, abs=0.01))


def test_a_budget_sizes_the_model_for_a_small_corpus(cli):
    planned = plan(cli, "pretrain --config modern --budget 48h --gpu rtx4090 --data builtin --tokenizer bytes")
    assert planned["model"] == "qwen3-9m" and 3.9 < planned["epochs"] <= 4


def test_the_papers_run_keeps_its_length_and_is_planned_without_its_data(cli):
    planned = plan(cli, "pretrain --model llama-350m --opt eftom")
    assert (planned["steps"], planned["lr"]) == (30_000, 1e-3) and planned["epochs"] < 0.002


def test_epochs_are_trained_validated_about_ten_times_resumed_and_counted_anew_in_a_branch(cli):
    cli(f"{OPEN} --epochs 6 --out run --resume --stop-at 7")
    assert "--epochs was 6.0 and is now 7.0" in cli(f"{OPEN} --epochs 7 --out run --resume", expect=2)
    cli(f"{OPEN} --epochs 6 --out run --resume")
    assert [line["step"] for line in cli.metrics("run") if "val_loss" in line] == list(range(3, 31, 3))
    assert list(cli.summary("run")["epochs"].values()) == [6]
    cli("pretrain --branch-from run --epochs 1 --out more")
    assert (cli.summary("more")["step"], *cli.summary("more")["epochs"].values()) == (35, 7)


def test_a_chat_branch_and_a_chat_fork_get_one_rate_and_four_passes(cli):
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}."}] for n in range(40)]
    (cli.folder / "chats.jsonl").write_text(jsonl({"messages": chat} for chat in chats))
    cli(f"{OPEN} --pack --seq-len 64 --lr 0.02 --steps 4 --out base")
    for way in ("branch", "fork"):
        cli(f"pretrain --config chat --data chats.jsonl --{way}-from base --out {way} --stop-at 5")
        assert stored(cli, way)["lr"] == 0.002
        assert 3.9 < next(iter(cli.summary(way)["epochs"].values())) <= 4


def test_a_published_model_gets_the_defaults_of_fine_tuning_and_a_loss_for_each_val_data(cli):
    cli(f"{OPEN} --steps 2 --seq-len 32 --out base")
    cli("export base --out published")
    cli("pretrain --fork-from published --data notes.jsonl --val-data notes.jsonl --val-data short.txt --out tuned")
    settings, (first, *_, last) = stored(cli, "tuned"), cli.metrics("tuned")
    assert (settings["opt"], settings["seq_len"], settings["pack"]) == ("adamw", 32, True)
    assert list(cli.summary("tuned")["epochs"].values()) == [pytest.approx(2, abs=0.1)]
    assert first["step"] == 0 and len(first["val_loss_by_source"]) == len(last["val_loss_by_source"]) == 2


def test_help_shows_the_usual_flags_and_the_rest_on_request(cli):
    usual, every = cli("pretrain --help", COLUMNS="200"), cli("pretrain --help-all", COLUMNS="200")
    assert "--epochs" in usual and "--polar-express" not in usual and "--polar-express" in every
    assert "--schedule-start" not in every
