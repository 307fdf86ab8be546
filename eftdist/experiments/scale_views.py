"""The tables and the plot of `eftdist scale`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eftdist.report.figures import figure
from eftdist.units import show_bit_rate, show_bytes, show_count

_TIMES = ("step_seconds", "compute_seconds", "wait_seconds")
_TIME_HEADER = ("step", "compute", "waiting")


def _times(row: dict[str, Any]) -> list[str]:
    return [f"{row[name] * 1e3:,.0f} ms" if row["step_seconds"] < 10 else f"{row[name]:,.1f} s" for name in _TIMES]


def _layout(row: dict[str, Any]) -> str:
    return f"{row['nodes']} × {row['ranks'] // row['nodes']}"


def _measured_cells(row: dict[str, Any]) -> list[str]:
    speed = [show_count(row["tokens_per_s"]), f"{row['efficiency']:.0%}"]
    sizes = [show_bytes(row["wire_bytes"]), show_bytes(row["peak_memory_bytes"])]
    return [row["scaling"], row["exchange"], _layout(row), *_times(row), *speed, *sizes]


def _projected_cells(row: dict[str, Any]) -> list[str]:
    return [row["model"], row["exchange"], _layout(row), show_bit_rate(row["link"]), *_times(row)]


def tables(results: dict[str, Any]) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yields the title, header and rows of each table."""
    rate = results["measured_link_rate"]
    title = f"Measured; the link between nodes carried {show_bit_rate(rate)}" if rate else "Measured"
    header = ["scaling", "exchange", "nodes × ranks", *_TIME_HEADER, "tokens/s", "efficiency", "sent", "memory"]
    yield title, header, [_measured_cells(row) for row in results["measured"]]
    if results["projected"]:
        title = "Projections, not measurements: the same hardware and rows per rank, at other sizes and on other links"
        header = ["model", "exchange", "nodes × ranks", "link", *_TIME_HEADER]
        yield title, header, [_projected_cells(row) for row in results["projected"]]


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    scalings = list(dict.fromkeys(row["scaling"] for row in rows))
    height = len(scalings) * (1.3 + 0.35 * len(rows) / len(scalings))
    with figure(path, len(scalings), 2, (11, height + 0.5)) as (page, axes):
        for scaling, time, speed in zip(scalings, axes[::2], axes[1::2], strict=True):
            own = [row for row in rows if row["scaling"] == scaling][::-1]
            labels = [f"{row['exchange']}, {_layout(row)}" for row in own]
            compute, waiting = ([row[name] * 1e3 for row in own] for name in _TIMES[1:])
            parts = [time.barh(labels, compute, color="C0"), time.barh(labels, waiting, left=compute, color="C1")]
            time.set(title=f"{scaling.capitalize()} scaling", xlabel="ms per step", ylabel="nodes × ranks")
            bars = speed.barh(labels, [row["tokens_per_s"] for row in own], color="C2")
            speed.bar_label(bars, [f"{row['efficiency']:.0%}" for row in own], padding=3)
            speed.set(title="Throughput, and efficiency per rank", xlabel="tokens/s", yticks=[])
        page.legend(parts, ["compute", "waiting"], loc="outside lower center", ncols=2)
