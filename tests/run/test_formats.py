"""What each release stored. Never regenerate these fixtures: a new format gets its own."""

import json
import shutil

import pytest
from filelock import FileLock

from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import Turn
from tests.harness import FIXTURES, assert_same_curve, nodes


def test_what_format_1_stored_still_opens(cli):
    shutil.copytree(FIXTURES / "format-1", cli.folder, dirs_exist_ok=True)
    assert "Resuming after step 5" in cli("pretrain --out run --resume --data tokens --nproc 2")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)
    cli("export run/checkpoints/step-00000005 --out exported")
    assert "eftom" in cli("report run undisturbed")


@pytest.mark.parametrize("exchange", ["local", "onebit"])
def test_what_format_2_stored_still_opens(cli, exchange):
    """Muon with its parameter groups. `local` paused with a message under way."""
    shutil.copytree(FIXTURES / "format-2" / exchange, cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    assert "Resuming after step 11" in cli("pretrain --out run --resume --data tokens --nproc 2")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)
    cli("export run/checkpoints/step-00000011 --out exported")
    assert "muon" in cli("report run undisturbed")


@pytest.mark.slow
def test_what_format_3_stored_still_opens(cli):
    """Two nodes and the coordinator that node 0 hosted, paused with several turns under way and no outer momentum."""
    shutil.copytree(FIXTURES / "format-3", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    for node in nodes(cli, "pretrain --resume --data tokens", "--out node0", "--out node1"):
        assert "Resuming after step 11" in node.wait() and "Catching up" not in node.output
    assert_same_curve(cli, "node0", "undisturbed", 5e-3)
    assert Ledger(cli.folder / "node0/coordinator").read("turns", Turn)[0].decision.turn == 0, "it kept its run"


@pytest.mark.parametrize("version", [3, 4])
def test_a_paused_run_goes_on(cli, version):
    """Format 4's has the modern recipe, with rowadam's state."""
    shutil.copytree(FIXTURES / f"format-{version}/alone", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    assert "Resuming after step 11" in cli("pretrain --out run --resume --data tokens")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)


def test_a_coordinator_of_format_3_and_its_nodes_go_on_with_their_old_invite(cli):
    shutil.copytree(FIXTURES / "format-3/friends", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    shutil.copy(cli.folder / "hub/invite", cli.folder / "old-invite")
    cli.start("coordinate --out hub").until_output("Listening")
    starter = cli.start("pretrain --invite old-invite --data tokens --out starter")
    joiner = cli.start("join old-invite --data tokens --out joiner")
    for node in (starter, joiner):
        assert "Resuming after step 11" in node.wait() and "Catching up" not in node.output
    assert_same_curve(cli, "starter", "undisturbed", 5e-3)
    assert cli.weights("starter") == cli.weights("joiner")


@pytest.fixture
def port_29641(tmp_path_factory):
    """Two fixtures' invites name this port, and their tests may run at the same time."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "port-29641"):
        yield


def test_a_project_of_format_4_goes_on_in_its_second_stage_with_its_members(port_29641, cli):
    shutil.copytree(FIXTURES / "format-4/friends", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    cli.start("coordinate --out hub").until_output("Listening")
    boxes = [cli.start(f"join {x} --data tokens --out {y}") for x, y in (("hub/invite", "starter"), ("ann", "joiner"))]
    assert all("Resuming after step 11" in node.wait() for node in boxes)
    assert cli.weights("starter") == cli.weights("joiner")
    assert cli.summary("joiner")["val_loss"] == pytest.approx(2.54, abs=0.3), "who joins when decides the rest"
    assert not Ledger(cli.folder / "hub").read("turns", Turn)[-1].decision.schedule.cycle, "its turns keep their order"
    assert "| Ann |" in (cli.folder / "joiner/model/README.md").read_text()
    cli("fetch ann --step 8 --out first/model")
    assert cli.weights("first") == next(cli.folder.glob("joiner/stages/1-*/model/model.safetensors")).read_bytes()


@pytest.fixture
def old_data(cli):
    """corpus.txt was read by lines, and the cache holds the tokens that `run` and `starter` have been training on."""
    shutil.copytree(FIXTURES / "format-4/data", cli.folder, dirs_exist_ok=True)
    cli.environment["XDG_CACHE_HOME"] = str(cli.folder / "cache")


def test_a_run_of_format_4_resumes_on_its_stored_tokens(cli, old_data):
    assert "may come again" not in cli("pretrain --out run --resume --data corpus.txt --stop-at 15")
    cli("pretrain --out run --resume")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)


def test_a_run_of_format_4_whose_cache_is_gone_keeps_its_state_and_goes_on_by_todays_rules(cli, old_data):
    shutil.rmtree(cli.folder / "cache")
    assert "some rows may come again" in cli("pretrain --out run --resume --data corpus.txt --stop-at 15")
    assert "some rows may come again" not in cli("pretrain --out run --resume")
    ours, theirs = cli.losses("run"), cli.losses("undisturbed")
    assert ours[:11] == theirs[:11] and [step for step, _, _ in ours] == list(range(1, 21))
    assert ours[11][1] == pytest.approx(theirs[11][1], abs=0.2) and ours[11][1] < ours[0][1] - 0.5


@pytest.mark.parametrize(("folder", "run"), [("text-tokens", "undisturbed"), ("chat-tokens", "on-chats")])
def test_a_token_folder_of_format_4_gives_the_rows_that_it_gave(cli, old_data, folder, run):
    cli(f"pretrain --config {run}/config.yaml --data {folder} --out again")
    assert_same_curve(cli, "again", run, 5e-3)


def test_a_project_of_format_4_goes_on_with_a_newcomer_that_has_no_stored_tokens(port_29641, cli, old_data):
    cli.start("coordinate --out hub").until_output("Listening")
    cli("join hub/invite --out starter --data corpus.txt --stop-at 14")
    assert "some rows may come again" in cli("join hub/invite --out newcomer --cache-dir empty")
    cli("join hub/invite --out starter --data corpus.txt")
    assert cli.weights("starter") == cli.weights("newcomer") and cli.summary("newcomer")["step"] == 20


@pytest.fixture
def format_5(cli):
    """`run` made its rows from corpus.txt while it trained. The project in `friends` trains on the folder `tokens`."""
    shutil.copytree(FIXTURES / "format-5/data", cli.folder, dirs_exist_ok=True)
    cli.environment["XDG_CACHE_HOME"] = str(cli.folder / "cache")


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_of_format_5_goes_on_from_its_place_in_the_data(cli, format_5, has_cache):
    if not has_cache:
        shutil.rmtree(cli.folder / "cache")
    assert "Resuming after step 11" in cli("pretrain --out run --resume --data corpus.txt")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)


def test_a_project_of_format_5_goes_on_in_its_order_of_turns(cli, format_5):
    shutil.copytree(FIXTURES / "format-5/friends", cli.folder, dirs_exist_ok=True)
    cli.start("coordinate --out hub").until_output("Listening")
    for node in [cli.start(f"join hub/invite --data tokens --out {name}") for name in ("starter", "joiner")]:
        assert "Resuming after step 11" in node.wait() and "dropped" not in node.output
    assert cli.weights("starter") == cli.weights("joiner") and cli.summary("joiner")["val_loss"] < 2.5
    assert Ledger(cli.folder / "hub").read("turns", Turn)[-1].decision.schedule.cycle == (1, 0, 2, 1, 3, 2)


def test_a_scripts_project_of_format_5_gives_a_newcomer_its_weights(cli):
    shutil.copytree(FIXTURES / "format-5/script", cli.folder, dirs_exist_ok=True)
    cli.start("coordinate --out hub").until_output("Listening")
    result = json.loads(cli("late 320 0", module="tests.rounds.test_scripts_in_a_project").splitlines()[-1])
    assert 0 < result["own_steps"] < 160 and result["loss"] < 3, "the best constant has 5.8"
