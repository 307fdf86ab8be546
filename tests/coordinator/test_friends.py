"""A run between homes, as its users see it: the invite, joining, the status, the model, and ordinary mornings."""

import json
import shutil
import signal
import socket
from statistics import mean

import pytest
import safetensors.torch
import torch

from tests.coordinator.conftest import HOMES, pause, send
from tests.harness import needs_namespaces


def test_a_friend_joins_with_one_command_and_one_whose_box_was_off_gets_the_model(cli, homes):
    homes.coordinate()
    friend = homes.join(1, "--precision bf16")
    first = homes.pretrain(0, "--nodes 2 --steps 60 --opt muon --precision bf16 --eval-every 20")
    first.wait()
    assert "Took the run's settings" in friend.wait()
    assert cli.metrics("home1")[5]["nodes"] == 2 and cli.metrics("home1")[-1]["val_loss"] < 4.5

    send(homes.coordinator, signal.SIGKILL)
    homes.coordinate()
    late, fetch = homes.join(2, "--precision bf16"), homes.start(3, "fetch hub/invite --out fetched/model")
    status = json.loads(homes.start(3, "status hub/invite --json").wait())
    assert (status["state"], status["step"]) == ("done", 60)
    assert status["val_loss"] == pytest.approx(cli.summary("home0")["val_loss"])
    assert "step 60 of 60" in fetch.wait() and "Done. The model is in" in late.wait()
    assert cli.weights("home0") == cli.weights("home1") == cli.weights("home2") == cli.weights("fetched")
    assert "60 of 60" in (cli.folder / "fetched/model/README.md").read_text()
    assert "tokens/s, against the fastest alone" in cli("report home0 home1")
    for name in ("config.json", "tokenizer.json"):
        assert (cli.folder / "fetched/model" / name).read_bytes() == (cli.folder / "home0/model" / name).read_bytes()
    assert "The model is ready.\nStep 60 of 60" in homes.start(3, "status hub/invite --watch").wait()

    secret = (cli.folder / "hub/invite").read_text().split("@")[0].removeprefix("eftdist://").encode()
    assert not any(secret in path.read_bytes() for path in cli.folder.glob("home*/**/*") if path.is_file())


def test_a_box_with_no_bf16_joins_a_bf16_run(cli, homes):
    homes.coordinate()
    first, friend = homes.pretrain(0, "--nodes 2 --steps 40 --precision bf16"), homes.join(1)
    assert ", bf16, " in first.wait() and ", fp32, " in friend.wait() and "dropped" not in first.output
    assert cli.metrics("home1")[0]["step"] == 1 and cli.metrics("home1")[0]["nodes"] == 2
    narrow, wide = (safetensors.torch.load(cli.weights(home)) for home in ("home0", "home1"))
    assert all(x.dtype == torch.float32 and torch.equal(x.bfloat16(), narrow[name]) for name, x in wide.items())


@needs_namespaces
def test_the_homes_cannot_reach_one_another(homes):
    def call(home, other):
        with homes.at_home(other, socket.create_server, (homes.link.address(other), 5000)):
            homes.at_home(home, socket.create_connection, (homes.link.address(other), 5000), 0.3).close()

    call(0, HOMES)
    with pytest.raises(OSError):
        call(0, 1)


def an_evening(homes):
    """Home 1 pauses early, and home 0 much later. Returns the step at which home 0 did."""
    homes.coordinate()
    first, second = homes.pretrain(0, "--nodes 2 --steps 100k"), homes.join(1)
    homes.until_steps(second, 1)
    pause(second)
    homes.until_steps(first, 0, 40)
    pause(first)
    homes.status()
    return homes.cli.summary("home0")["step"]


def test_whoever_comes_first_in_the_morning_catches_up(cli, homes):
    evening = an_evening(homes)
    stale = homes.join(1)
    stale.until(lambda: homes.last(1)["step"] > evening + 10)
    steps = [record["step"] for record in cli.metrics("home1")]
    assert "Catching up" in stale.output and not set(steps) & set(range(evening - 25, evening - 5))
    newest = homes.join(0)
    homes.until_steps(newest, 0, nodes=2)
    assert [node["state"] for node in homes.status()["nodes"]] == ["training", "training"]
    pause(stale), pause(newest)

    before = homes.status()["step"]
    empty = homes.pretrain(2, "--steps 100k")
    homes.until_steps(empty, 2)
    assert cli.metrics("home2")[0]["step"] > before and cli.metrics("home2")[0]["loss"] < 4
    assert not list(cli.folder.glob("home*/checkpoints/*damaged*"))


@pytest.mark.slow
def test_a_lost_coordinator_is_refilled_by_the_newest_node_and_a_stale_one_waits_for_it(cli, homes):
    evening = an_evening(homes)
    send(homes.coordinator, signal.SIGKILL)
    invite = (cli.folder / "hub/invite").read_bytes()
    shutil.rmtree(cli.folder / "hub")
    (cli.folder / "hub").mkdir()
    (cli.folder / "hub/invite").write_bytes(invite)
    homes.coordinate()

    stale, paused_at = homes.join(1), homes.last(1)["step"]
    stale.until_output("which may have a newer checkpoint")
    assert homes.status()["state"] == "waiting" and homes.last(1)["step"] == paused_at
    newest = homes.join(0)
    homes.until_steps(stale, 1, nodes=2)
    assert cli.metrics("home1")[paused_at]["step"] > evening - 4
    assert f"Resuming after step {evening}" in newest.output and "Catching up" not in newest.output
    assert homes.status()["has_model"] and not list(cli.folder.glob("home*/checkpoints/*damaged*"))


@pytest.mark.slow
def test_local_files_must_be_given_and_a_mismatch_names_the_file(cli, homes):
    lines = (cli.folder / "short.txt").read_text().splitlines()
    for folder in ("ours", "theirs"):
        (cli.folder / folder).mkdir()
        (cli.folder / folder / "a.txt").write_text("\n".join(lines[:50]))
    (cli.folder / "ours/b.txt").write_text("\n".join(lines[50:]))
    homes.coordinate()
    first = homes.pretrain(0, "--data ours --steps 100k")
    assert "give --data PATH" in homes.join(1).wait(2)
    assert "`b.txt` is missing" in homes.join(1, "--data theirs").wait(2)
    (cli.folder / "theirs/b.txt").write_text("\n".join(lines[51:]))
    assert "`b.txt` has other content" in homes.join(1, "--data theirs").wait(2)
    assert "`b.txt` has other content" in homes.pretrain(2, "--data theirs --steps 100k").wait(2)
    assert "--steps is 7 here and 100000 in the run" in homes.pretrain(2, "--data ours --steps 7").wait(2)
    shutil.copy(cli.folder / "ours/b.txt", cli.folder / "theirs/b.txt")
    homes.join(1, "--data theirs")
    homes.until_steps(first, 0, nodes=2)
    assert str(cli.folder) not in (cli.folder / "hub/ledger.sqlite").read_text("latin-1"), (
        "no machine's paths are passed on"
    )


@pytest.mark.slow
@pytest.mark.parametrize("start", ["--fork-from", "--branch-from"])
def test_a_run_from_local_weights_uploads_them_once_and_a_friend_needs_no_copy(cli, homes, start):
    cli("pretrain --config micro.yaml --steps 40 --out parent")
    homes.coordinate()
    first = homes.pretrain(0, f"{start} parent --steps 100k --warmup 10 --lr 0.003")
    homes.until_steps(first, 0)
    shutil.rmtree(cli.folder / "parent")
    friend = homes.join(1)
    homes.until_steps(friend, 1, nodes=2)
    homes.until_steps(friend, 1, nodes=2)  # One step's loss, on two short rows, is too noisy to judge by.
    assert mean(record["loss"] for record in cli.metrics("home1")) < 4
    pause(friend)
    friend = homes.join(1)
    homes.until_steps(friend, 1, nodes=2)
    assert "dropped" not in first.output and str(cli.folder) not in (cli.folder / "hub/ledger.sqlite").read_text(
        "latin-1"
    )


@pytest.mark.slow
def test_the_staler_branch_does_not_win_by_coming_first(cli, homes):
    cli("pretrain --config micro.yaml --save-every 10 --out parent")
    homes.coordinate()
    stale = homes.pretrain(1, "--nodes 2 --steps 60 --branch-from parent/checkpoints/step-00000010")
    stale.until(lambda: homes.status()["nodes"])
    newest = homes.pretrain(0, "--nodes 2 --steps 60 --branch-from parent")
    assert "this node branches from step 10, and the run from step 20" in stale.wait(2)
    homes.join(2).wait(), newest.wait()
    assert cli.metrics("home0")[0]["step"] == 21 and cli.weights("home0") == cli.weights("home2")


@pytest.mark.slow
def test_a_friend_gets_the_same_chats_without_the_template_or_the_base_model(cli, homes):
    shape = {"hidden_size": 32, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 1}
    (cli.folder / "tied.json").write_text(json.dumps(shape | {"tie_word_embeddings": True}))
    cli("pretrain --config micro.yaml --model tied.json --steps 2 --out base")
    (cli.folder / "chats.jsonl").write_text("".join(f'{{"prompt": "{n}?", "completion": "Yes"}}\n' for n in range(99)))
    (cli.folder / "t.jinja").write_text("{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}")
    homes.coordinate()
    flags = "--fork-from base --model tied.json --data chats.jsonl --chat-template t.jinja --nodes 2 --steps 30"
    for node in (homes.pretrain(0, flags), homes.join(1, "--data chats.jsonl")):
        node.wait()
    assert cli.weights("home0") == cli.weights("home1")
    for name in ("config.json", "tokenizer.json", "generation_config.json"):
        assert (cli.folder / "home0/model" / name).read_bytes() == (cli.folder / "home1/model" / name).read_bytes()
    assert "<|stop|>" in json.loads((cli.folder / "home1/model/tokenizer_config.json").read_text())["chat_template"]


@pytest.mark.slow
def test_a_node_restarts_by_itself_as_the_same_node_and_the_terms_can_be_eased(cli, homes):
    homes.coordinate()
    line = "pretrain --config micro.yaml --invite hub/invite --steps 100k --save-every 5 --max-restarts 1 --out home0"
    first, friend = homes.start(0, f"{line} --min-nodes 2"), homes.join(1)
    first.until(lambda: any((cli.folder / "home0/checkpoints").glob("step-*[0-9]")))
    first.ranks()[0].kill()
    first.until_output("Resuming after")
    homes.until_steps(first, 0, nodes=2)
    assert [node["node"] for node in homes.status()["nodes"]] == [0, 1]
    pause(friend), pause(first)
    homes.until_steps(homes.start(0, f"{line} --min-nodes 1"), 0, nodes=1)
