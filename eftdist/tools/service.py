"""`eftdist service`: a systemd user unit that runs one of eftdist's commands from boot on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from eftdist.errors import BadInput, Exit, Failure
from eftdist.reporter import Reporter
from eftdist.storage import write_private, write_text

COMMANDS = ("join", "coordinate")
_MARK = "# Written by `eftdist service install`."
# A service inherits nothing from the shell. None of these holds a secret.
_KEPT_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "TZ"),
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "XDG_CACHE_HOME", "HF_HOME"),
)
_UNIT = """\
{mark}
[Unit]
Description=eftdist {command}
StartLimitIntervalSec=0

[Service]
WorkingDirectory={folder}
Environment={environment}
ExecStart={line}
# At boot, the network or a disk may not be there yet, so any failure is tried again.
Restart=on-failure
RestartSec=30
# A revoked invite never works again.
RestartPreventExitStatus={revoked}
# To stop, only the first process gets the signal. It has its ranks save, and then exits with this code.
KillMode=mixed
TimeoutStopSec=10min
SuccessExitStatus={paused}

[Install]
WantedBy=default.target
"""


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").absolute()


def unit_path(command: str) -> Path:
    return _config_home() / "systemd" / "user" / f"eftdist-{command}.service"


def kept_invite_path() -> Path:
    """Where an invite that was given as its one line is kept, since anybody may read a unit."""
    return _config_home() / "eftdist" / "service-invite"


def _quoted(word: str) -> str:
    escaped = (
        each if each.isprintable() and each not in '\\"' else "".join(f"\\x{byte:02x}" for byte in os.fsencode(each))
        for each in word
    )
    return '"' + "".join(escaped).replace("%", "%%") + '"'


def unit_text(command: str, arguments: list[str]) -> str:
    folder = str(Path.cwd())
    if not folder.isprintable() or folder.endswith((" ", "\\")):  # systemd has no quoting for this one
        raise BadInput(f"systemd cannot work in a folder named {folder!r}. Install the service from another.")
    # The colon keeps systemd from expanding $NAME, and -P keeps Python from importing files of the working folder.
    words = [f":{sys.executable}", "-P", "-m", "eftdist", command, *arguments]
    variables = [f"{name}={os.environ[name]}" for name in _KEPT_VARIABLES if name in os.environ]
    return _UNIT.format(
        mark=_MARK,
        command=command,
        folder=folder.replace("%", "%%"),
        environment=" ".join(map(_quoted, variables)),
        line=" ".join(map(_quoted, words)),
        paused=int(Exit.PAUSED),
        revoked=int(Exit.REVOKED),
    )


def _trouble_with(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return f"there is no {command[0]}"
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return (
        (" ".join(answer.stderr.split()).rstrip(".") or f"exit code {answer.returncode}") if answer.returncode else None
    )


def _systemctl(*arguments: str) -> None:
    if trouble := _trouble_with("systemctl", "--user", *arguments):
        raise Failure(
            f"`systemctl --user {' '.join(arguments)}` failed: {trouble}. A service needs systemd and a login of your "
            "own, not one by su or sudo. Under WSL2, set systemd=true in /etc/wsl.conf."
        )


def _is_ours(unit: Path) -> bool:
    return unit.is_file() and unit.read_bytes().startswith(_MARK.encode())


def install(command: str, arguments: list[str], invite_line: str | None, reporter: Reporter) -> None:
    """Replaces an earlier service for the same command."""
    unit, text = unit_path(command), unit_text(command, arguments)
    if unit.exists() and not _is_ours(unit):
        raise BadInput(f"{unit} was not written by eftdist. Move it, or keep using it.")
    _systemctl("daemon-reload")  # without systemd, this fails before anything is written
    if invite_line:
        write_private(kept_invite_path(), invite_line + "\n")
    unit.parent.mkdir(parents=True, exist_ok=True)
    write_text(unit, text)
    _systemctl("daemon-reload")
    _systemctl("enable", unit.name)
    _systemctl("restart", unit.name)
    reporter.note(f"Started {unit}. `journalctl --user -u {unit.stem} -f` shows what it says.")
    if trouble := _trouble_with("loginctl", "--no-ask-password", "enable-linger"):
        reporter.warn(
            f"the service runs only while you are logged in ({trouble}). To start the service at boot, run "
            "`sudo loginctl enable-linger $USER`."
        )


def remove(commands: tuple[str, ...], reporter: Reporter) -> None:
    """A node saves before it stops, and its folder stays."""
    units = [unit for unit in map(unit_path, commands) if _is_ours(unit)]
    for unit in units:
        _systemctl("disable", "--now", unit.name)
        unit.unlink()
        if unit == unit_path("join"):
            kept_invite_path().unlink(missing_ok=True)
        _systemctl("daemon-reload")
        reporter.note(f"Stopped and removed {unit}.")
    if not units:
        reporter.note("No such service of eftdist's is installed.")
