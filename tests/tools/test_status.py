"""`eftdist status` on a run's folder, and the page, with a file that stands in for the coordinator."""

import gzip
import json
import os
import re
import shutil
import signal
import socket
import urllib.error
import urllib.request
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest

from eftdist.cli import terminal
from eftdist.cli.status import draw_status
from eftdist.errors import BadInput
from eftdist.health import Health
from eftdist.rounds.net import visitor
from eftdist.storage import lock_folder, write_json
from eftdist.tools.page import board, server
from eftdist.tools.page.sources import FolderSource
from tests.harness import FIXTURES, free_port

NAME = "<img src=x onerror=alert(1)>[red]\x1b[2J"
SHOWN_NAME = NAME.replace("\x1b", "\\x1b")
STATUS = {
    **{"state": "training", "stage": 2, "step": 150, "steps": 200, "waiting_for": None, "nodes": []},
    **{"loss": 3.25, "val_loss": 3.5, "val_step": 100, "tokens_per_s": 4000, "seconds_left": 7200},
    "health": asdict(Health("improving", "Going well", "The loss has fallen.")),
    "members": [
        {"name": NAME, "tokens": 1000, "state": "away", "tokens_per_s": None},
        {"name": "den", "tokens": 3000, "state": "training", "tokens_per_s": 4000},
    ],
}
HISTORY = {
    "losses": [
        {
            "stage": stage,
            "step": step,
            "tokens": 9 * step,
            "loss": 9 - step / 30,
            "val_loss": 3.5 if step == 100 else None,
            "is_discarded": stage == 1 and step > 100,
        }
        for stage, steps in ((1, range(10, 130, 10)), (2, range(110, 160, 10)))
        for step in steps
    ],
    "samples": [{"prompt": "<b>Hello</b>", "text": "</script><script>alert(1)</script>"}],
}


def stand_in(with_charts):
    def answer(what, invite):
        if not Path("coordinator.json").exists():
            raise visitor.NotYet("cannot reach the coordinator")
        return json.loads(Path("coordinator.json").read_text())[what]

    visitor.status, visitor.history = partial(answer, "status"), partial(answer, "history")
    server.LOOK_SECONDS = 0.05
    if not with_charts:
        server.embedding_script = lambda: "// built in seconds"


def tell(cli, history=HISTORY, **changes):
    write_json(cli.folder / "coordinator.json", {"status": STATUS | changes, "history": history})


def serve(cli, address, where="invite", with_charts=False):
    (cli.folder / "invite").write_text(f"eftdist://{'s' * 32}@127.0.0.1:{free_port()}")
    before = partial(stand_in, with_charts)
    command = cli.start(f"status {where} --serve {address}", before=before, XDG_STATE_HOME=str(cli.folder))
    command.until_output("Ctrl-C")
    return command, re.sub(r"//[^:]+", "//127.0.0.1", re.search(r"http://\S+", command.output)[0])


def get(url, data=None, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers)) as response:
            return response.status, response.read(), response.headers
    except urllib.error.HTTPError as error:
        return error.code, error.read(), error.headers


def test_the_terminal_shows_the_stage_and_each_members_share(capsys):
    terminal.show(draw_status(STATUS))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == ["Going well. The loss has fallen.", "Step 150 of 200, in stage 2."]
    assert "Time left: 2.0 h" in lines[2]
    assert lines[-2:] == ["den training 4k 3k 75%", f"{SHOWN_NAME} away – 1k 25%"]


def test_a_folder_gives_the_status_of_its_run(cli):
    cli("pretrain --config micro.yaml --steps 6 --eval-every 2 --stop-at 5 --out run")
    status, lines = json.loads(cli("status run --json")), cli.metrics("run")
    assert (status["state"], status["step"], status["steps"], status["seconds_left"]) == ("paused", 5, 6, None)
    assert (status["loss"], status["val_loss"], status["val_step"]) == (lines[4]["loss"], lines[3]["val_loss"], 4)
    assert status["members"][0]["tokens"] == lines[4]["tokens"]
    _, link = serve(cli, free_port(), "run")
    assert json.loads(get(link + "now.json")[1])["health"] == status["health"]["state"] == "waiting"
    assert len(json.loads(get(link + "history.json")[1])["samples"]) == len(lines[3]["samples"]) > 0
    cli("pretrain --resume --out run")
    assert "Finished. The model is ready.\nStep 6 of 6.\n" in cli("status run --watch")


@pytest.mark.parametrize("run", ["format-1/undisturbed", "format-2/nodes/node1"])
def test_a_folder_is_followed_through_a_torn_line_a_kill_and_a_resume(tmp_path, run):
    folder = shutil.copytree(FIXTURES / run, tmp_path / "run")
    summary, metrics = json.loads((folder / "summary.json").read_text()), folder / "metrics.jsonl"
    write_json(folder / "summary.json", summary | {"status": "running", "step": 0})
    lines, source = metrics.read_text().splitlines(keepends=True), FolderSource(folder)
    changed = json.dumps(json.loads(lines[1]) | {"loss": 1.5}) + "\n"
    with lock_folder(folder):
        for whole, torn in ((lines[:1], lines[1][:20]), (lines, ""), ([lines[0], changed], "")):
            metrics.write_text("".join(whole) + torn)
            records, status = [json.loads(line) for line in whole], source.status()
            assert [point["loss"] for point in source.history()["losses"]] == [record["loss"] for record in records]
            assert (status["state"], status["step"]) == ("training", records[-1]["step"])
            assert bool(status["seconds_left"]) == (status["step"] < status["steps"])
    assert source.status()["state"] == "killed"


def test_the_history_is_asked_for_at_its_own_pace_and_never_for_a_viewer():
    asked, status = [], dict(STATUS)

    class Source:
        def status(self):
            asked.append("status")
            return status.copy()

        def history(self):
            asked.append("history")
            return HISTORY

    own = board.Board(Source())
    for _ in range(board.LOOKS_A_HISTORY + 1):
        own.look()
        assert [own.now()["alert"] for _ in range(20)] == [""] * 20
    assert (asked.count("status"), asked.count("history")) == (board.LOOKS_A_HISTORY + 1, 2)
    status["val_step"] = 150
    own.look()
    assert asked.count("history") == 3


def test_a_coordinator_that_hangs_counts_as_lost(monkeypatch):
    monkeypatch.setattr(board, "SILENT_SECONDS", 0)
    assert "does not answer" in board.Board(None).now()["alert"]


def test_bad_input_is_named(tmp_path):
    for address in ("", "http", "0", "70000", "127.0.0.1:"):
        with pytest.raises(BadInput, match="must be a port"):
            server.listen(address)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(BadInput, match="already in use"):
        server.listen(str(taken.getsockname()[1]))
    (tmp_path / "invite").touch()
    with pytest.raises(BadInput, match=r"For a coordinator's folder, give .*/invite"):
        FolderSource(tmp_path)


def test_by_default_the_page_is_for_this_machine_and_can_only_be_read(cli):
    tell(cli)
    command, link = serve(cli, port := free_port())
    assert link == f"http://127.0.0.1:{port}/" and link in command.output
    code, body, headers = get(link + "history.json", **{"Accept-Encoding": "gzip"})
    assert code == 200 and gzip.decompress(body) == get(link + "history.json", Host=f"localhost:{port}")[1]
    assert get(link + "history.json", **{"If-None-Match": headers["ETag"]})[0] == 304
    assert [get(link, Host="example.org")[0], get(link, b"")[0], get(link + "invite")[0]] == [403, 405, 404]
    os.kill(command.process.pid, signal.SIGINT)
    command.wait()


def test_served_to_others_it_needs_the_token_which_outlasts_a_restart(cli):
    tell(cli)
    command, link = serve(cli, f"0.0.0.0:{(port := free_port())}")
    root, token = f"http://127.0.0.1:{port}/", link.split("/")[-2]
    assert len(token) > 20 and get(link, Host="den.example")[0] == get(link.rstrip("/"))[0] == 200
    assert {get(root + path)[0] for path in ("", "now.json", f"{token[:-1]}/now.json", "%C3%A9/")} == {403}
    os.kill(command.process.pid, signal.SIGTERM)
    command.wait()
    again, same_link = serve(cli, f"0.0.0.0:{port}", where=f"eftdist://{'s' * 32}@127.0.0.1:1")
    [kept] = cli.folder.glob("eftdist/pages/*")
    assert same_link == link and kept.stat().st_mode & 0o777 == 0o600
    kept.unlink()
    assert "the page has stopped" in again.wait(2)


@pytest.mark.slow
def test_the_page_follows_the_run_on_a_phone_and_names_stay_text(cli):
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    command, link = serve(cli, free_port(), with_charts=True)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 740})
        trouble, expect = [], playwright.expect
        expect.set_options(timeout=30_000)
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(link) or trouble.append(request.url))
        page.add_init_script("const later = setTimeout; setTimeout = (call, ms) => later(call, ms / 20)")
        page.goto(link)
        expect(page.locator("#alert")).to_contain_text("cannot reach the coordinator")

        tell(cli, members=[*STATUS["members"], {"name": "unused", "tokens": 0, "state": "away", "tokens_per_s": None}])
        expect(page.locator(".role-legend-label")).to_have_text(["stage 1", "stage 2", "discarded"])
        expect(page.locator("#alert")).to_be_hidden()
        expect(page.locator("#members td:first-child")).to_have_text(["den", SHOWN_NAME])
        expect(page.locator("#members td:last-child")).to_have_text(["75%", "25%"])
        expect(page.locator("#samples p")).to_have_text("<b>Hello</b> </script><script>alert(1)</script>")
        assert page.evaluate("document.documentElement.scrollWidth") == 360 and page.locator("img, a").count() == 0

        dots = page.locator(".mark-symbol.role-mark").first.locator("path")
        expect(dots).to_have_count(1)
        more = HISTORY | {"losses": [*HISTORY["losses"], HISTORY["losses"][-1] | {"step": 160, "val_loss": 3.4}]}
        tell(cli, more, health=asdict(Health("waiting", "Waiting", "A node is missing.")))
        expect(page.locator("#cause")).to_have_text("A node is missing.")
        expect(dots).to_have_count(2)

        (cli.folder / "coordinator.json").unlink()
        expect(page.locator("#alert")).to_contain_text("What you see is from")
        expect(page.locator("h1")).to_have_text("Waiting")
        assert trouble == []
        command.process.kill()
        expect(page.locator("#alert")).to_contain_text("the machine that serves this page")
