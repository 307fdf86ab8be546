"""Draws the answer of `eftdist status`."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from eftdist.cli import terminal
from eftdist.units import printable, show_bit_rate, show_bytes, show_count, show_duration, show_waiting

_NONE = "–"


def _headline(status: dict[str, Any]) -> str:
    where = f"step {status['step']:,} of {status['steps']:,}"
    if status["state"] == "done":
        return f"Done, at {where}. `eftdist fetch` gets the model."
    if status["state"] == "waiting":
        return f"Standing still at {where}."
    if not status["seconds_left"]:
        return f"Training, at {where}."
    speed = f"{show_count(status['tokens_per_s'])} tokens/s"
    speed += f" ({status['speedup']:.2f}× the fastest node alone)" if status["speedup"] else ""
    return f"Training, at {where}: {speed}, and {show_duration(status['seconds_left'])} left."


def _losses(status: dict[str, Any]) -> str:
    parts = [] if status["loss"] is None else [f"Training loss {status['loss']:.4f}."]
    if status["val_loss"] is not None:
        parts.append(f"Validation loss {status['val_loss']:.4f} at step {status['val_step']:,}.")
    if status["sync_every"]:
        parts.append(f"A round takes {status['sync_every']:,} steps.")
    return " ".join(parts)


def _node_row(node: dict[str, Any]) -> list[str]:
    state = node["state"]
    if node.get("download_bytes"):
        state += f", {show_bytes(node['downloaded_bytes'])} of {show_bytes(node['download_bytes'])}"
    return [
        str(node["node"]),
        node.get("host") or _NONE,
        state,
        show_count(node["tokens_per_s"]) if node.get("tokens_per_s") else _NONE,
        f"{node['loss']:.4f}" if node.get("loss") else _NONE,
        show_waiting(node["waiting"], node["waits_for"]) if "waiting" in node else _NONE,
        show_bit_rate(node["upload_bits_per_s"]) if "upload_bits_per_s" in node else _NONE,
    ]


def draw_status(status: dict[str, Any]) -> RenderableType:
    lines = [_headline(status), _losses(status)] if "steps" in status else []
    lines += [f"Waiting for {status['waiting_for']}."] if status.get("waiting_for") else []
    lines += [f"Waiting: {status['error']}."] if "error" in status else []
    parts: list[RenderableType] = [Text(printable(line)) for line in lines if line]
    if status.get("nodes"):
        header = ["node", "host", "state", "tokens/s", "loss", "waiting", "uplink"]
        parts.append(terminal.make_table(header, map(_node_row, status["nodes"])))
    parts += [Text(printable(status["advice"]))] if status.get("advice") else []
    return Group(*parts)
