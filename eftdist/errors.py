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
    REJOIN = 4  # of a node's ranks, never of the command
    PAUSED = 75  # sysexits.h's EX_TEMPFAIL: run it again


class Failure(Exception):
    """Shown as one line, with no traceback."""

    code = Exit.FAILED


class BadInput(Failure):
    code = Exit.BAD_INPUT


class Diverged(Failure):
    code = Exit.DIVERGED


class Paused(Failure):
    code = Exit.PAUSED


class Rejoin(Failure):
    """This node has lost its place in a run that may go on."""

    code = Exit.REJOIN


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a mistyped name: it offers a right one that is near, and lists them all where they are few."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower()[:80], names, n=1, cutoff=0.6)
    hints = [f"Did you mean {nearest[0]!r}?"] if nearest else []
    hints += [f"Choose from {', '.join(names)}."] if not nearest or len(names) <= 12 else []
    hint = " ".join(hints)
    return BadInput(f"unknown {kind} {name[:80]!r}. {hint}")


def gist(error: BaseException) -> str:
    """A library's error as one short line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def require_package(name: str, asked_by: str) -> None:
    if not importlib.util.find_spec(name):
        raise BadInput(f"{asked_by} needs a package that is not installed: pip install {name}")
