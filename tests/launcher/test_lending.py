"""`--hours` and `--when-idle`, with a clock and an nvidia-smi that read files."""

import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.errors import BadInput
from eftdist.launcher import lending
from eftdist.launcher.lending import Lending
from eftdist.reporter import Reporter
from eftdist.run.config.settings import parse

HEADER = """\
# gpu         pid   type     sm    mem    enc    dec    jpg    ofa    command
# Idx           #    C/G      %      %      %      %      %      %    name
"""
DESKTOP = [(1446, "G", 6, "Xorg"), (1529, "G", "-", "gnome-shell"), (1700, "C+G", 9, "Web Content")]
GAME = (9001, "C+G", 48, "GameThread")
RUN = "pretrain --config micro.yaml --steps 300 --log-every 5"


class Driver:
    def __init__(self, folder):
        self.folder, self.path = folder, f"{folder}:{os.environ['PATH']}"
        script = f'#!/bin/sh\ncd "{folder}"\necho "$@" >> asked\nif [ "$1" = pmon ]; then cat pmon; else cat gpus; fi\n'
        (folder / "nvidia-smi").write_text(script)
        (folder / "nvidia-smi").chmod(0o755)
        self.show()

    def show(self, *processes, percent=3, used=900):
        rows = [f"    0 {pid:>10} {kind:>5} {sm:>6}      -      -    {name}\n" for pid, kind, sm, name in processes]
        for name, text in (("pmon", HEADER + "".join(rows)), ("gpus", f"{percent}, {used}, 8192\n")):
            replace_text(self.folder / name, text)


def replace_text(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def hurry(set_value=setattr):
    for name in ("READING_SECONDS", "LOOK_SECONDS", "QUIET_SECONDS"):
        set_value(lending, name, 0.01)


def with_clock(path):
    hurry()
    lending._minute_of_day = lambda: int(Path(path).read_text())


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    driver = Driver(tmp_path_factory.mktemp("driver"))
    monkeypatch.setenv("PATH", driver.path)
    hurry(monkeypatch.setattr)
    return driver


@pytest.mark.parametrize("text", ["22:00-08:00", "22-8", " 22:00 – 8:00 ", "22.00-08.00"])
def test_hours_as_people_type_them(text):
    assert parse({"hours": text}) == {"hours": "22:00-08:00"}


@pytest.mark.parametrize("text", ["22:00", "10pm-8am", "25-3", "24:30-3", "8:60-9", "8-8", "0-24"])
def test_hours_that_are_no_span_are_refused(text):
    with pytest.raises(BadInput, match="--hours must be a span"):
        parse({"hours": text})


@given(st.integers(0, 1439), st.integers(1, 1439))
def test_the_hours_are_the_minutes_from_their_start_up_to_their_end(start, length):
    hours = "-".join(f"{minute // 60}:{minute % 60:02}" for minute in (start, (start + length) % 1440))
    with pytest.MonkeyPatch.context() as patch:
        for offset in (-1, 0, length - 1, length):
            patch.setattr(lending, "_minute_of_day", lambda offset=offset: (start + offset) % 1440)
            assert (Lending(hours).why_to_wait() is None) == (0 <= offset < length)


def test_a_game_counts_and_a_desktop_and_the_ranks_do_not(driver):
    rank = (os.getpid(), "C", 99, "python")
    driver.show(*DESKTOP, rank, percent=100)
    assert not Lending(when_idle=True, uuids=("a", "b")).why_to_pause([os.getpid()])
    assert "-i GPU-a,GPU-b" in (driver.folder / "asked").read_text()
    driver.show(*DESKTOP, rank, GAME, percent=100)
    assert "busy" in Lending(when_idle=True).why_to_pause([os.getpid()])
    assert not Lending().why_to_pause([os.getpid()])


@pytest.mark.parametrize("game", [0, 60])
def test_where_no_process_is_listed_the_load_is_read_while_the_ranks_stand_still(driver, monkeypatch, game):
    with subprocess.Popen(["sleep", "100"]) as process:
        rank = psutil.Process(process.pid)
        monkeypatch.setattr(lending, "READINGS", 30)
        monkeypatch.setattr(Lending, "_whole_percent", lambda _: game if rank.status() == "stopped" else 100)
        reason, status = Lending(when_idle=True).why_to_pause([rank.pid]), rank.status()
        process.kill()
    assert bool(reason) == bool(game) and status != "stopped"


def test_a_node_comes_back_only_after_a_quiet_while(monkeypatch):
    clock = type("Clock", (), {"now": 0.0})
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(lending, "time", clock)
    # A loading screen, more of the game, and then the game in the background.
    spans = [(60, 90, 5000), (120, 2, 900), (300, 90, 5000), (600, 2, 5000), (9999, 2, 900)]
    monkeypatch.setattr(
        Lending, "_uses", lambda _: [next(lending._Use(*x[1:], 8192) for x in spans if clock.now < x[0])]
    )
    assert Lending(when_idle=True).wait(Reporter(), lambda: False)
    assert clock.now == pytest.approx(600 + lending.QUIET_SECONDS, abs=lending.LOOK_SECONDS + 1)


def test_terms_that_cannot_be_kept_are_refused(cli, driver):
    driver.show(percent="[N/A]")
    assert "needs nvidia-smi" in cli(f"{RUN} --when-idle", expect=2, PATH=driver.path)
    nodes = "--nodes 2 --node-rank 0 --master-addr 127.0.0.1"
    assert "so that the others train on" in cli(f"{RUN} --hours 1-2 {nodes}", expect=2)


def test_a_run_that_gives_way_to_the_day_and_to_a_game_ends_as_if_left_alone(cli, driver):
    clock = cli.folder / "minute"
    replace_text(clock, "720")
    flags = "--hours 22:00-08:00 --when-idle --out lent --cache-dir cache"
    run = cli.start(f"{RUN} {flags}", before=partial(with_clock, clock), PATH=driver.path)

    def until_waiting(reason, times):
        run.until(lambda: run.output.count(f"Waiting, since {reason}") == times)
        assert not [child for child in run.ranks() if child.name().startswith("py")]
        return len(cli.metrics("lent"))

    assert until_waiting("this machine trains only during 22:00-08:00", 1) == 0
    assert not [*cli.folder.glob("cache/*/*.safetensors")], "the preparation waits too"
    replace_text(clock, "1320")
    run.until(lambda: cli.metrics("lent"))
    replace_text(clock, "480")
    lines = until_waiting("this machine trains only", 2)
    assert cli.summary("lent")["status"] == "paused"
    replace_text(clock, "0")
    run.until(lambda: len(cli.metrics("lent")) > lines)
    driver.show(percent=80)
    until_waiting("another program is busy", 1)
    driver.show()
    assert run.wait().count("Resuming after step") == 2
    cli(f"{RUN} --out alone")
    assert cli.weights("lent") == cli.weights("alone") and [*cli.folder.glob("cache/*/*.safetensors")]


@pytest.mark.parametrize("flags", ["--hours 22-8", "--when-idle"])
def test_a_signal_or_the_time_limit_ends_a_wait_as_paused(cli, driver, flags):
    replace_text(cli.folder / "minute", "720")
    driver.show(percent=80)
    options = {"before": partial(with_clock, cli.folder / "minute"), "PATH": driver.path}
    run = cli.start(f"{RUN} {flags}", **options)
    run.until_output("Waiting, since")
    os.kill(run.process.pid, signal.SIGTERM)
    run.wait(75)
    cli(f"{RUN} {flags} --time-limit 0.1s", expect=75, **options)
