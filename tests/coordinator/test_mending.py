"""A project that blows up, falls silent, or is restored from a backup."""

import json
import shutil
import signal
from functools import partial

import pytest

from benchmarks.nodes.mending import raise_the_rate
from eftdist.rounds.net import visitor
from eftdist.run.checkpoint.format import newest_manifest
from tests.coordinator.conftest import HOMES, pause, send
from tests.coordinator.test_project import owner, until_done
from tests.harness import needs_namespaces

STEADY = "--opt adamw --lr 0.003 --schedule constant --eval-every 20"


def rows_taken(cli, home):
    return newest_manifest(cli.folder / f"home{home}/checkpoints")["position"]["sources"][0]["taken"]


def test_after_a_blow_up_all_boxes_go_back_to_good_weights_and_on_with_later_rows(cli, homes):
    homes.coordinate()
    strikes = [partial(raise_the_rate, range(150, 160), 3000, cli.folder / f"home{home}") for home in (0, 1)]
    first = homes.pretrain(0, f"{STEADY} --steps 400 --nodes 2", strikes[0])
    second = homes.join(1, before=strikes[1])
    assert "The project goes back to step" in first.wait() and "Moved on to stage 2" in second.wait()
    status = homes.status()
    failed, mended = status["stages"]
    assert 100 < mended["first_step"] == failed["kept_until"] < 160 < mended["went_back_from"]
    assert (status["state"], status["health"]["state"], status["step"]) == ("done", "done", 400)
    assert cli.weights("home0") == cli.weights("home1") and cli.summary("home0")["val_loss"] < 3.2
    assert rows_taken(cli, 0) == 4 * (400 + mended["went_back_from"] - mended["first_step"])
    assert {line["lr"] for line in cli.metrics("home1")} == {0.003}
    assert sum(member["tokens"] for member in status["members"]) == pytest.approx(400 * 4 * 16, abs=2)
    history = homes.at_home(HOMES, visitor.history, homes.invite)["losses"]
    assert {point["stage"] for point in history if point["is_discarded"]} == {1}


def test_after_three_attempts_at_falling_rates_the_project_stops_and_the_owner_goes_on_from_good_weights(cli, homes):
    homes.coordinate()
    homes.pretrain(0, f"{STEADY} --steps 100").wait()
    good_loss, good_weights = cli.summary("home0")["val_loss"], cli.weights("home0")
    owner(homes, "change --steps +100k --lr 1e12 --warmup 0")
    box = homes.join(0, "--follow")
    box.until_output("Waiting for the owner")
    homes.highest_step = 0
    status = homes.status()
    assert (status["state"], status["health"]["state"], status["stage"], status["good_step"]) == (
        "diverged",
        "diverged",
        5,
        100,
    )
    rates = [
        json.loads(next(cli.folder.glob(f"home0/stages/{n}-*/metrics.jsonl")).open().readline())["lr"]
        for n in (2, 3, 4)
    ]
    assert [*rates, cli.metrics("home0")[0]["lr"]] == [1e12, 1e12, 5e11, 2.5e11]
    assert "has stopped" in homes.join(1).wait(3)
    homes.start(3, "fetch hub/invite --out fetched/model").wait()
    assert cli.weights("fetched") == good_weights
    assert list(cli.folder.glob("home0/stages/1-*/checkpoints/step-00000100")), "its last good checkpoint"

    assert "good ones of step 100" in owner(homes, "change --steps +150 --lr 0.003")
    homes.highest_step = 0
    until_done(homes, box, 6)
    assert homes.status()["step"] == 250 and homes.status()["val_loss"] < good_loss


def test_going_back_much_further_than_was_asked_is_refused_and_a_folder_does_not_grow_with_its_stages(cli, homes):
    homes.coordinate()
    homes.pretrain(0, f"{STEADY} --steps 40 --sync-every 4").wait()
    for _ in range(3):
        owner(homes, "change --steps +10")
        homes.join(0).wait()
    assert [path.parent.name[0] for path in cli.folder.glob("home0/stages/*/checkpoints")] == ["3"]
    assert [path.parent.name[0] for path in cli.folder.glob("home0/stages/*/model")] == ["3"]
    assert "Give one of the kept steps: 0, 10" in owner(homes, "change --from-step 9 --steps 99", expect=2)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", pytest.param("cut off", marks=needs_namespaces)])
def test_status_names_a_silent_member_and_the_stall_leaves_the_time_left_alone(cli, homes, fault):
    homes.coordinate()
    owner(homes, "invite Ann --out ann.invite")
    first = homes.pretrain(0, "--steps 100k --nodes 2 --rank-timeout 60s")
    ann = homes.start(1, "join ann.invite --out home1")
    homes.until_steps(first, 0, 60, nodes=2)
    before = homes.status()["seconds_left"]
    send(ann, signal.SIGSTOP) if fault == "frozen" else homes.link.set_cable(1, "down")
    first.until(lambda: homes.status()["health"]["state"] == "stalled")
    assert "Ann (node" in homes.status()["health"]["cause"]
    assert [member["state"] for member in homes.status()["members"] if member["name"] == "Ann"] == ["silent"]
    send(ann, signal.SIGCONT) if fault == "frozen" else homes.link.set_cable(1, "up")
    homes.until_steps(first, 0, 10, nodes=2)
    assert homes.status()["health"]["state"] == "improving" and homes.status()["seconds_left"] < 2 * before
    if fault == "cut off":
        return

    send(homes.coordinator, signal.SIGKILL)
    first.until_output("Waiting for the coordinator")
    first.until(lambda: (cli.folder / "home0/waiting.txt").exists())
    health = json.loads(cli("status home0 --json"))["health"]
    assert health["state"] == "stalled" and "the coordinator" in health["cause"]


@pytest.mark.slow
def test_two_nodes_that_paused_together_lose_nothing_when_one_comes_back_later(cli, homes):
    line = "--steps 48 --sync-every 16 --nodes 2 --share 1 --pack"
    homes.coordinate()
    for box in [homes.pretrain(home, f"{line} --stop-at 24") for home in (0, 1)]:
        box.wait()
    first = homes.pretrain(0, line)
    first.until_output("Resuming")
    first.until(lambda: homes.status()["nodes"][0]["state"] != "left" or homes.status()["nodes"][1]["state"] != "left")
    second = homes.pretrain(1, line)
    assert all("Catching up" not in box.wait() for box in (first, second))
    assert [len(cli.metrics(f"home{home}")) for home in (0, 1)] == [48, 48]


def restore(cli, homes, backup):
    send(homes.coordinator, signal.SIGKILL)
    shutil.rmtree(cli.folder / "hub")
    shutil.copytree(cli.folder / backup, cli.folder / "hub")
    homes.highest_step = 0
    homes.coordinate()


def test_a_box_brings_a_restored_coordinator_the_stage_and_the_revocation_that_it_lacks(cli, homes):
    homes.coordinate()
    owner(homes, "invite Bob --out bob.invite")
    homes.pretrain(0).wait()
    shutil.copytree(cli.folder / "hub", cli.folder / "backup")
    owner(homes, "revoke Bob"), owner(homes, "change --steps +20")
    homes.join(0).wait()
    restore(cli, homes, "backup")
    homes.join(0).wait()
    status = homes.status()
    assert (status["stage"], status["step"], status["state"]) == (2, 40, "done") and "Bob" in status["news"]
    homes.start(1, "join bob.invite --follow").wait(77)
    assert "RestartPreventExitStatus=77" in cli("service install join hub/invite --print")


def test_a_finished_box_refills_a_lost_project_without_the_boxes_that_left_earlier(cli, homes):
    homes.coordinate()
    homes.pretrain(0, "--steps 40 --stop-at 16").wait()
    homes.join(1).wait()
    (cli.folder / "empty").mkdir()
    shutil.copy(cli.folder / "hub/invite", cli.folder / "empty")
    restore(cli, homes, "empty")
    homes.join(1).wait()
    assert (homes.status()["state"], homes.status()["has_model"]) == ("done", True)


def test_sharing_again_replaces_a_damaged_file(cli, homes):
    homes.coordinate()
    homes.pretrain(0, "--data short.txt --share-data").wait()
    [copy] = (x for x in cli.folder.glob("hub/blobs/*") if x.read_bytes() == (cli.folder / "short.txt").read_bytes())
    copy.write_bytes(b"#" + copy.read_bytes()[1:])
    owner(homes, "change --data short.txt --share-data --steps +8")
    homes.join(1).wait()
    assert cli.summary("home1")["step"] == 28


def forbid_describing_twice():
    describe, calls = visitor.describe, []

    def once(*arguments):
        calls.append(None)
        assert len(calls) == 1, "a description has the whole tokenizer"
        return describe(*arguments)

    visitor.describe = once


def test_a_waiting_box_downloads_no_tokenizer(cli, homes):
    homes.coordinate()
    homes.pretrain(0).wait()
    box = homes.join(0, "--follow --time-limit 2s", before=forbid_describing_twice)
    assert "Waiting for the owner" in box.wait()


def compile_for_ever():
    import time

    from eftdist.run.engines.sharded import ShardedEngine
    from eftdist.run.plan import estimates

    def step(*arguments):
        print("compiling", flush=True)
        time.sleep(600)

    ShardedEngine.step, estimates.wants_compiling = step, lambda plan: True


def test_a_signal_ends_a_run_that_is_compiling_at_once(cli):
    run = cli.start("pretrain --config micro.yaml --out run", before=compile_for_ever)
    run.until_output("compiling")
    assert "stopped without a new checkpoint" in pause(run)
