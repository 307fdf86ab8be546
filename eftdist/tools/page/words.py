"""A run's status in words, which are the same in the terminal and on the page."""

import time
from typing import Any

from eftdist.units import show_count, show_duration

NONE = "–"
END = "expected end"  # the figure that a page words by itself, in its viewer's time zone
MEMBER_HEADER = ["member", "state", "tokens/s", "tokens", "share"]


def position(status: dict[str, Any]) -> str:
    if "steps" not in status:
        return ""
    stage = f", in stage {status['stage']}" if status.get("stage", 1) > 1 else ""
    return f"Step {status['step']:,} of {status['steps']:,}{stage}"


def stage_lines(status: dict[str, Any]) -> list[str]:
    """Tells how each stage began, and how much of its work is in the model. A lone stage needs no line."""
    stages = status.get("stages", [])
    if len(stages) < 2:
        return []
    return [f"{_beginning(stage)}{_fate(stage)}" for stage in stages]


def _beginning(stage: dict[str, Any]) -> str:
    name, first_step = f"Stage {stage['stage']}", stage["first_step"]
    if stage["went_back_from"] is not None:
        line = f"{name} went back from step {stage['went_back_from']:,} to step {first_step:,}."
    elif first_step:
        line = f"{name} began after step {first_step:,}."
    else:
        line = f"{name} began the run."
    return f"{line} {stage['mending']}" if stage["mending"] else line


def _fate(stage: dict[str, Any]) -> str:
    if stage["kept_until"] >= stage["last_step"]:
        return ""
    return f" Its steps {stage['kept_until'] + 1:,} to {stage['last_step']:,} were discarded."


def notice(status: dict[str, Any]) -> str:
    """Says where the present stage went back, if it did, and whatever else the coordinator has to tell."""
    lines = [_beginning(stage) for stage in status.get("stages", [])[-1:] if stage["went_back_from"] is not None]
    return " ".join(filter(None, [*lines, status.get("news")]))


def figures(status: dict[str, Any]) -> dict[str, str]:
    """Returns the figures that are known, by their names."""
    found = {}
    is_moving = status["health"]["idle_seconds"] is None
    if status.get("seconds_left") and is_moving:
        found["time left"] = show_duration(status["seconds_left"])
        found[END] = time.strftime("%a %-d %b, %H:%M", time.localtime(time.time() + status["seconds_left"]))
    elif status.get("seconds_left"):
        found["left once training goes on"] = show_duration(status["seconds_left"])
    if status.get("tokens"):
        found["tokens in all"] = show_count(status["tokens"])
    if status.get("tokens_per_s") and is_moving:
        found["tokens/s"] = show_count(status["tokens_per_s"])
    if status.get("loss") is not None:
        found["training loss"] = _show_loss(status["loss"])
    if status.get("val_loss") is not None:
        found[f"validation loss at step {status['val_step']:,}"] = _show_loss(status["val_loss"])
    if status.get("val_bits_per_byte") is not None:
        found["bits a byte"] = f"{status['val_bits_per_byte']:.4g}"
    if status.get("speedup") and is_moving:
        found["speed against the fastest node alone"] = f"{status['speedup']:.2f}×"
    return found


def _show_loss(loss: float) -> str:
    return f"{loss:.4f}" if loss < 100 else show_count(loss)


def member_rows(members: list[dict[str, Any]]) -> list[list[str]]:
    """Those who have given most come first."""
    total = sum(member["tokens"] for member in members)
    return [
        [
            member["name"],
            member["state"],
            show_count(member["tokens_per_s"]) if member["tokens_per_s"] else NONE,
            show_count(member["tokens"]),
            f"{member['tokens'] / total:.0%}" if total else NONE,
        ]
        for member in sorted(members, key=lambda member: -member["tokens"])
    ]
