"""Failures that a user can act on, and the exit code of each."""

import difflib
import importlib.util
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    DIVERGED = 3
    PAUSED = 75  # sysexits.h's EX_TEMPFAIL: run it again
    NEXT_STAGE = 76  # only from a rank to its launcher: the project has moved on
    REVOKED = 77  # EX_NOPERM: trying again cannot help


class Failure(Exception):
    """An error that the command line shows as one line, with no traceback."""

    code = Exit.FAILED


class BadInput(Failure):
    code = Exit.BAD_INPUT


class SourceUnavailable(BadInput):
    """Rows cannot be made just now: the hub is down, a file is gone, or the cache's disk is full. A new run stops
    with this error, and a run that has begun waits."""


class Revoked(BadInput):
    code = Exit.REVOKED


class Diverged(Failure):
    code = Exit.DIVERGED


class Paused(Failure):
    code = Exit.PAUSED


class StageIsOver(Failure):
    code = Exit.NEXT_STAGE


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """Makes the error for a mistyped name. It suggests the nearest known name, and lists them all if they are few."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower()[:80], names, n=1, cutoff=0.6)
    hints = [f"Did you mean {nearest[0]!r}?"] if nearest else []
    hints += [f"Choose from {', '.join(names)}."] if not nearest or len(names) <= 12 else []
    hint = " ".join(hints)
    return BadInput(f"unknown {kind} {name[:80]!r}. {hint}")


def gist(error: BaseException) -> str:
    """Shortens a library's error to one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def require_package(name: str, asked_by: str) -> None:
    if not importlib.util.find_spec(name):
        raise BadInput(f"{asked_by} needs a package that is not installed: pip install {name}")
