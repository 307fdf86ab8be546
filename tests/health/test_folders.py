"""`load_run`, `status` and `report` agree on a folder's state, and its health says why no step is taken."""

import json
import os
import shutil
import signal
import time

import pytest

import eftdist
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.folder_state import note_wait
from eftdist.storage import lock_folder, write_json
from eftdist.tools.page.sources import FolderSource
from eftdist.tools.report.runs import find_runs
from tests.harness import FIXTURES


def folder_with(tmp_path, status):
    folder = shutil.copytree(FIXTURES / "format-4/alone/run", tmp_path / "run")
    write_json(folder / "summary.json", json.loads((folder / "summary.json").read_text()) | {"status": status})
    return folder


def states(folder):
    [reported], _ = find_runs([folder])
    shown = FolderSource(folder).status()["state"].replace("training", "running")
    return {eftdist.load_run(folder).status, reported.summary["status"], shown}


@pytest.mark.parametrize(
    ("written", "with_a_process", "without", "health"),
    [
        ("running", "running", "killed", "stalled"),
        ("paused", "running", "paused", "waiting"),
        ("diverged", "diverged", "diverged", "diverged"),
        ("done", "done", "done", "done"),
    ],
)
def test_all_three_readers_give_one_state(tmp_path, written, with_a_process, without, health):
    folder = folder_with(tmp_path, written)
    with lock_folder(folder):
        assert states(folder) == {with_a_process}
    assert states(folder) == {without}
    (folder / ".lock").unlink()
    assert states(folder) == {without}
    assert eftdist.load_run(folder).health.state == health


def test_a_node_says_what_it_waits_for_and_a_long_silence_is_a_stall(tmp_path, monkeypatch):
    folder = folder_with(tmp_path, "running")
    os.utime(folder / "metrics.jsonl")
    with lock_folder(folder):
        note_wait(RunFolder(folder), "the coordinator")
        assert "waiting for the coordinator." in eftdist.load_run(folder).health.cause
        note_wait(RunFolder(folder), None)
        assert eftdist.load_run(folder).health.state == "improving"
        later = time.time() + 600
        monkeypatch.setattr(time, "time", lambda: later)
        health = eftdist.load_run(folder).health
        assert health.state == "stalled" and health.idle_seconds == pytest.approx(600, abs=30)


def test_a_real_run_is_followed_as_it_is_frozen_and_killed(cli):
    command = cli.start("pretrain --config micro.yaml --steps 20k --out run")
    command.until(lambda: cli.metrics("run"))
    assert eftdist.load_run(cli.folder / "run").health.state == "improving"
    os.killpg(command.process.pid, signal.SIGSTOP)
    command.until(lambda: "suspended" in eftdist.load_run(cli.folder / "run").health.cause)
    os.killpg(command.process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while eftdist.load_run(cli.folder / "run").status != "killed":
        assert time.monotonic() < deadline
        time.sleep(0.05)
