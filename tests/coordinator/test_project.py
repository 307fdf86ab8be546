"""A project over its life, as its owner and its members see it."""

import json
import shutil
import signal

import pytest
import yaml

from eftdist.run.checkpoint.format import newest_manifest
from tests.coordinator.conftest import HOMES, RUN, pause, send
from tests.data.helpers import jsonl
from tests.harness import FIXTURES, free_port


def owner(homes, line, expect=0):
    command, _, rest = line.partition(" ")
    return homes.start(HOMES, f"{command} hub/owner {rest}").wait(expect)


def until_done(homes, command, stage):
    command.until(lambda: (status := homes.status())["stage"] == stage and status["state"] == "done")


def test_a_month_in_small(cli, homes):
    """Nobody touches a member's box after starting it, and no member has a copy of the data."""
    homes.coordinate()
    for name in ("Ann", "Bob", "Cy"):
        owner(homes, f"invite {name} --out {name}.invite" + " --watch-only" * (name == "Cy"))
    flags = "--data short.txt --pack --share-data --opt muon --schedule wsd --steps 100k --batch-size 6 --nodes 3"
    first = homes.pretrain(0, flags)
    ann, bob = (homes.start(n, f"join {x}.invite --follow --out home{n}") for n, x in ((1, "Ann"), (2, "Bob")))
    homes.until_steps(ann, 1, 30, nodes=3)

    assert "--lr" in owner(homes, "change --lr 0.005")
    for home, command in enumerate((first, ann, bob)):
        command.until_output("Moved on to stage 2")
        homes.until_steps(command, home, nodes=3)
    assert cli.metrics("home1")[0]["loss"] < 4 and homes.last(1)["lr"] <= 0.01

    owner(homes, "revoke Bob")
    assert "revoked" in bob.wait(77)
    homes.until_steps(ann, 1, nodes=2)
    owner(homes, "change --steps +60")
    first.wait()
    ann.until_output("Waiting for the owner")
    assert cli.weights("home0") == cli.weights("home1")

    third_model = cli.weights("home0")
    end, again = homes.status()["step"], homes.join(0, "--follow")
    homes.highest_step = 0
    assert f"back from step {end}" in owner(homes, "change --steps +40")
    until_done(homes, ann, 4)
    assert homes.status()["step"] == end + 40
    assert max(line["lr"] for line in cli.metrics("home0") + cli.metrics("home1")) > 0.004, (
        "it went on at the peak rate"
    )

    chats = ({"prompt": f"{n}?", "completion": "Yes"} for n in range(200))
    (cli.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    owner(homes, "change --data chats.jsonl --chat-template chatml --share-data --seq-len 64 --steps +30")
    (cli.folder / "chats.jsonl").unlink()
    for home, command in ((0, again), (1, ann)):
        command.until(lambda home=home: "\n| 5 |" in read_card(cli, home))
    homes.start(3, "fetch hub/invite --out fetched/model").wait()
    assert cli.weights("home0") == cli.weights("home1") == cli.weights("fetched")
    assert "<|im_start|>" in (cli.folder / "fetched/model/tokenizer_config.json").read_text()
    assert "| Ann |" in (card := (cli.folder / "fetched/model/README.md").read_text()) and "bytes of UTF-8" in card

    status = json.loads(homes.start(3, "status Cy.invite --json").wait())
    tokens = {member["name"]: member["tokens"] for member in status["members"]}
    assert status["stage"] == 5 and tokens["Cy"] == 0 < tokens["Bob"] < tokens["Ann"]
    assert (
        f"step {end} of {end}, from stage 3," in homes.start(3, f"fetch hub/invite --step {end} --out old/model").wait()
    )
    assert f"step {end} of" not in homes.start(3, f"fetch hub/invite --step {end + 1} --out near/model").wait()
    assert cli.weights("old") == third_model


def read_card(cli, home):
    card = cli.folder / f"home{home}/model/README.md"
    return card.read_text() if card.exists() else ""


def test_a_change_is_checked_first_and_a_box_that_was_off_moves_on_with_its_old_command(cli, homes):
    homes.coordinate()
    homes.pretrain(0, line := "--data short.txt --steps 40").wait()
    (cli.folder / "empty.jsonl").write_text("{}")
    for flags, why in [
        ("--opt adamw --steps 80", "--opt must stay eftom"),
        ("--lr 0.001", "Give more steps"),
        ("--steps 80 --tokenizer t5", "keeps its --tokenizer"),
        ("--steps 80 --data empty.jsonl", "empty.jsonl"),
    ]:
        assert why in owner(homes, f"change {flags}", expect=2)
    assert "ends at step 80" in owner(homes, "change --steps 80 --dry-run") and homes.status()["stage"] == 1
    shown = owner(homes, "change --config modern --data short.txt --seq-len 16 --steps 80 --dry-run")
    assert "--decay-steps" in shown and "recipe" not in shown
    owner(homes, "change --steps 90")
    assert "stage 1's snapshot of step 20" in owner(homes, "change --steps 50 --lr 0.002 --from-step 25")
    homes.highest_step = 0
    assert "Moved on to stage 3" in homes.pretrain(0, line).wait()
    assert [each["step"] for each in cli.metrics("home0")] == list(range(21, 51))
    assert yaml.safe_load((cli.folder / "home0/config.yaml").read_text())["lr"] == 0.002
    assert "has finished" in (said := homes.pretrain(0, line).wait()) and "not this command's" in said


def test_data_can_be_shared_once_a_friend_turns_out_to_need_it(cli, homes):
    homes.coordinate()
    homes.pretrain(0, (line := "--data short.txt --steps 40") + " --stop-at 10").wait()
    assert "--share-data" in homes.join(1).wait(2)
    assert "eftdist change" in homes.pretrain(0, f"{line} --lr 0.1").wait(2)
    homes.pretrain(0, f"{line} --share-data").wait()
    homes.join(1).wait()
    assert cli.weights("home0") == cli.weights("home1")
    assert json.loads(cli("status home0 --json"))["members"] == [], "a node's folder cannot tell whose the tokens are"


def test_a_folder_never_joins_or_replaces_another_project(cli, homes):
    join = "join hub/invite"
    homes.coordinate()
    for node in (homes.pretrain(0, "--steps 40 --nodes 2"), homes.start(1, join)):
        node.wait()
    old = cli.weights("runs/llama-32x1-eftom")
    send(homes.coordinator, signal.SIGKILL)
    shutil.rmtree(cli.folder / "hub")
    homes.coordinate()
    assert "belongs to another project" in homes.join(0).wait(2) and homes.status()["state"] == "empty"
    for node in (homes.pretrain(2, "--steps 40 --nodes 2"), homes.start(1, join)):
        node.wait()
    assert cli.summary("runs/llama-32x1-eftom-2")["step"] == 40 and cli.weights("runs/llama-32x1-eftom") == old
    assert "belongs to another project" in homes.join(0).wait(2)


@pytest.mark.slow
def test_after_a_restore_the_longer_history_wins_and_the_other_is_kept(cli, homes):
    homes.coordinate()
    homes.pretrain(0, "--steps 200 --stop-at 20").wait()
    shutil.copytree(cli.folder / "hub", cli.folder / "backup")
    homes.pretrain(0, "--steps 200 --stop-at 120").wait()
    send(homes.coordinator, signal.SIGKILL)
    shutil.rmtree(cli.folder / "hub")
    shutil.copytree(cli.folder / "backup", cli.folder / "hub")
    homes.coordinate()
    homes.join(1, "--stop-at 60").wait()
    homes.join(0).wait()
    assert "has a longer history" in homes.coordinator.output and "longer history" in homes.status()["news"]
    assert "of another history" in homes.join(1).wait()
    assert cli.weights("home0") == cli.weights("home1")
    assert (cli.folder / "home1/other-histories/step-00000060-1/model.safetensors").exists()
    assert "replaced" in [each["kind"] for each in homes.status()["snapshots"]]


@pytest.mark.parametrize("lost", [b"", b"config.json"], ids=["all", "its config"])
def test_a_finished_node_refills_a_coordinator_that_has_lost_the_model(cli, homes, lost):
    homes.coordinate()
    homes.pretrain(0).wait()
    send(homes.coordinator, signal.SIGKILL)
    for path in [*cli.folder.glob("hub/blobs/*"), *cli.folder.glob("hub/shared/*/*")]:
        if lost in path.read_bytes():
            path.unlink()
    homes.coordinate()
    homes.pretrain(0).wait()
    homes.start(3, "fetch hub/invite --out fetched/model").wait()
    assert cli.weights("fetched") == cli.weights("home0")


def test_rows_that_nobody_trained_on_are_not_counted(cli, homes):
    homes.coordinate()
    first = homes.pretrain(0, "--steps 96 --nodes 2 --sync-every 32 --pack --batch-size 12")
    homes.join(1, "--stop-at 41").wait(), first.wait()
    taken = [line["members"] for home in ("home0", "home1") for line in cli.metrics(home)]
    own = [next(x["rows"] for x in members if x["node"] == 0) for members in taken[:96]]
    trained = (own[0] + sum(own[:-1]) + 41 * 6) * 16
    assert homes.last(0)["tokens"] == trained < 96 * 12 * 16
    assert sum(member["tokens"] for member in homes.status()["members"]) == pytest.approx(trained, abs=1)


def test_a_newcomer_downloads_the_weights_and_does_not_replay_a_long_history(cli, homes):
    homes.coordinate()
    homes.pretrain(0, "--steps 100k --sync-every 4 --stop-at 100").wait()
    homes.until_steps(late := homes.join(1), 1)
    assert "Downloading" in pause(late)


def test_a_budget_ends_all_boxes_at_one_step_and_the_next_stage_can_have_its_own(cli, homes):
    homes.coordinate()
    first = homes.pretrain(0, "--budget 15s --steps 100k --schedule wsd --decay-steps 50% --nodes 2")
    second = homes.join(1, "--follow")
    first.wait()
    second.until_output("Waiting for the owner")
    status = homes.status()
    assert status["step"] == status["steps"] == cli.summary("home1")["step"] < 100_000
    assert cli.weights("home0") == cli.weights("home1") and homes.last(0)["lr"] == pytest.approx(0.001)
    assert f"of {status['steps']:,} is in" in homes.start(3, "fetch hub/invite --out fetched").wait()
    [kept] = (each["step"] for each in status["snapshots"] if each["kind"] == "before the decay")
    assert all(line["lr"] > 0.009 for line in cli.metrics("home0") if 5 < line["step"] <= kept)

    homes.highest_step = 0
    assert "back from step" in owner(homes, "change --budget 1h --dry-run")
    assert "ends in 1 s" in owner(homes, "change --budget 1s")
    until_done(homes, second, 2)
    assert homes.status()["step"] > status["step"]


def source_names(cli, home):
    position = newest_manifest(cli.folder / f"home{home}/checkpoints")["position"]
    return [source["name"] for source in position["sources"][: len(position["weights"])]]


def test_the_boxes_train_on_the_data_that_a_stage_states_and_in_its_order(cli, homes):
    for name in ("old", "new"):
        (cli.folder / f"{name}.jsonl").write_text(jsonl(f"{name} {number}" for number in range(200)))
        cli(f"prepare --config micro.yaml --data {name}.jsonl --steps 100 --out {name}")
    homes.coordinate()
    homes.pretrain(0, "--data old --share-data").wait()
    for flags, names in [
        ("--data new", ["new"]),
        ("--data old --data new --mix 3,1", ["old", "new"]),
        ("--data new --data old --mix 3,1", ["new", "old"]),
    ]:
        owner(homes, f"change {flags} --share-data --steps +8")
        homes.join(0).wait()
        assert source_names(cli, 0) == names


def test_a_chat_stage_makes_four_passes_at_a_tenth_of_the_rate_and_says_so(cli, homes):
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}."}] for n in range(40)]
    (cli.folder / "chats.jsonl").write_text(jsonl({"messages": chat} for chat in chats))
    homes.coordinate()
    homes.pretrain(0, "--pack --seq-len 64").wait()
    shown = " ".join(owner(homes, "change --config chat --data chats.jsonl --share-data").split())
    assert "--lr 0.01 0.001" in shown and "epochs in the stage 4" in shown
    homes.join(0).wait()
    assert list(cli.summary("home0")["epochs"].values()) == [4]
    assert max(line["lr"] for line in cli.metrics("home0")) == pytest.approx(0.001, rel=0.05)
    owner(homes, "change --epochs 2")
    homes.join(0).wait()
    assert list(cli.summary("home0")["epochs"].values()) == [pytest.approx(6, abs=0.2)]


def test_a_project_from_before_names_never_takes_over_an_unrelated_runs_folder(cli):
    shutil.copytree(FIXTURES / "format-3/friends", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    cli.start(f"coordinate --out hub --master-port {free_port()}").until_output("Listening")
    cli("change hub/owner --lr 0.001")
    cli("pretrain --config micro.yaml --save-every 5 --out mine")
    before = sorted((cli.folder / "mine").rglob("*"))
    assert "no part of this project" in cli("join hub/invite --data tokens --out mine", expect=2)
    assert sorted((cli.folder / "mine").rglob("*")) == before
    cli.start("join hub/invite --data tokens --out starter").until_output("Moved on to stage 2")


def test_an_anonymous_member_is_in_no_card_even_after_a_new_invite(cli, homes):
    homes.coordinate()
    for name in ("Ann", "Bob"):
        owner(homes, f"invite {name} --out {name}.invite")
    first = homes.start(0, f"{RUN} --invite Ann.invite --out home0 --nodes 2")
    homes.start(1, "join Bob.invite --out home1 --anonymous").wait(), first.wait()
    owner(homes, "revoke Bob"), owner(homes, "invite Bob --out again.invite")
    homes.start(3, "fetch hub/invite --out fetched").wait()
    for card in (read_card(cli, 0), read_card(cli, 1), (cli.folder / "fetched/README.md").read_text()):
        assert "| Ann |" in card and "Bob" not in card
