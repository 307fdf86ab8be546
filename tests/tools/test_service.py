"""`eftdist service`, with a systemctl and a loginctl that only note what they are asked."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from eftdist.cli.main import run
from eftdist.tools import service

SECRET = "0123456789abcdef0123456789abcdef"
INVITE = f"eftdist://{SECRET}@127.0.0.1:29500"


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("systemctl", "loginctl"):
        script = f'#!/bin/sh\necho {name} "$@" >> "{tmp_path}/asked"\n! cat "{tmp_path}/{name}-error" >&2 2>/dev/null\n'
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "invite").write_text(INVITE)
    return tmp_path


@pytest.fixture
def eftdist(home, capsys):
    def call(line, *more, expect=0):
        code, output = run(["service", *shlex.split(line), *more]), "".join(capsys.readouterr())
        assert code == expect and SECRET not in output, output
        return output

    return call


def arguments_in(unit):
    return shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])[4:]


def test_installing_starts_a_unit_with_absolute_paths_and_removing_undoes_it(home, eftdist):
    line = "join invite --hours 22-8 --when-idle --no-compile --out run --data ./a.txt --data owner/corpus"
    printed = eftdist(f"install --print {line}")
    assert not (home / "asked").exists() and not (home / "config").exists()
    assert arguments_in(printed) == [
        *("join", f"{home}/invite", f"--data={home}/a.txt", "--data=owner/corpus", f"--out={home}/run"),
        *("--no-compile", "--hours=22-8", "--when-idle", "--follow"),
    ]
    assert eftdist(f"install --print {line} --follow").count("--follow") == 1
    eftdist(f"install {line}")
    assert service.unit_path("join").read_text() == printed
    assert (home / "asked").read_text().splitlines()[-3:] == [
        "systemctl --user enable eftdist-join.service",
        "systemctl --user restart eftdist-join.service",
        "loginctl --no-ask-password enable-linger",
    ]
    eftdist("install coordinate --master-addr 127.0.0.1")
    assert f"--out={home}/hub" in arguments_in(service.unit_path("coordinate").read_text())
    eftdist("remove join")
    assert "disable --now eftdist-join.service" in (home / "asked").read_text()
    assert not service.unit_path("join").exists() and service.unit_path("coordinate").exists()
    eftdist("remove")
    assert not service.unit_path("coordinate").exists() and (home / "invite").exists()
    assert "No such service" in eftdist("remove")


def test_an_invites_line_is_kept_where_only_its_owner_reads_it(home, eftdist):
    eftdist("install --print join", INVITE)
    eftdist("install join invite", INVITE, expect=2)
    assert "not an invite" in eftdist("install join", INVITE.rpartition(":")[0], expect=2)
    eftdist("install", INVITE, expect=2)
    assert not (home / "config").exists()
    eftdist("install join", INVITE)
    unit, kept = service.unit_path("join").read_text(), service.kept_invite_path()
    assert SECRET not in unit and arguments_in(unit)[1] == str(kept)
    assert kept.read_text().strip() == INVITE and kept.stat().st_mode & 0o777 == 0o600
    eftdist("remove")
    assert not kept.exists()


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("pretrain", "Choose from join, coordinate"),
        ("join", "Missing argument"),
        ("join gone", "cannot read the invite"),
        ("join invite --hours late", "--hours must be"),
        ("join invite --huors 1-2", "No such option"),
        ("coordinate --out hub", "needs --master-addr"),
    ],
)
def test_a_command_that_could_not_run_is_refused_before_anything_changes(home, eftdist, line, why):
    assert why in eftdist(f"install {line}", expect=2)
    assert not (home / "asked").exists()


def test_troubles_with_systemd_are_named_and_a_users_own_unit_is_left_alone(home, eftdist):
    (home / "systemctl-error").write_text("Failed to connect to bus")
    assert "Failed to connect to bus" in eftdist("install join invite", expect=1)
    assert not (home / "config").exists()
    (home / "systemctl-error").rename(home / "loginctl-error")
    assert "sudo loginctl enable-linger" in eftdist("install join invite")
    service.unit_path("join").write_text("[Service]\n")
    assert "not written by eftdist" in eftdist("install join invite", expect=2)
    eftdist("remove")
    assert service.unit_path("join").read_text() == "[Service]\n"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_reads_back_every_argument_as_it_was_given(home, eftdist, monkeypatch):
    (home / "100% $HOME's").mkdir()
    monkeypatch.chdir(home / "100% $HOME's")
    odd = "/tmp/a b %h ${HOME} \"q\" 'r' \\ ; é\nExecStartPre=false"
    unit = home / "eftdist-join.service"
    unit.write_text(eftdist("install --print join ../invite --out", odd))

    def verify(level):
        environment = os.environ | {"SYSTEMD_LOG_LEVEL": level}
        done = subprocess.run(["systemd-analyze", "verify", unit], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert unit.name not in verify("info")
    dump = verify("debug")
    assert f"WorkingDirectory: {home}/100% $HOME's\n" in dump and "-> ExecStartPre" not in dump
    words = shlex.split(re.search(r"Command Line: (.*)", dump)[1].replace("\\n", "\n").replace("\\$", "$"))
    assert words[0] == sys.executable and words[-2] == f"--out={odd}"
