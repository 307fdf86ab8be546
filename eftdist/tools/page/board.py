"""What the page shows. It is looked up at one pace and kept ready, so that viewers cost the run nothing."""

import gzip
import hashlib
import json
import re
import time
from typing import Any, NamedTuple

from eftdist.errors import gist
from eftdist.tools.page import words
from eftdist.tools.page.chart import loss_over_stages
from eftdist.tools.page.sources import History, Source, Status
from eftdist.tools.report.charts import vega_lite
from eftdist.units import printable, show_duration

LOOKS_A_HISTORY = 6  # a history is a hundred times as large as a status
SILENT_SECONDS = 20.0  # without an answer, after which the coordinator counts as lost
_PHONE_WIDTH = 280  # pixels. The legend is laid out for these, and the page sets the chart's own width
_NO_HISTORY: History = {"losses": [], "samples": []}


class Content(NamedTuple):
    """A response's body, compressed once for all viewers."""

    kind: str
    plain: bytes
    gzipped: bytes
    tag: str

    @classmethod
    def of(cls, kind: str, text: str) -> "Content":
        plain = text.encode()
        return cls(kind, plain, gzip.compress(plain), hashlib.sha256(plain).hexdigest()[:16])


def _drawn(history: History) -> Content:
    chart = loss_over_stages(history["losses"])
    samples = [{name: printable(each[name], keep="\n\t") for name in ("prompt", "text")} for each in history["samples"]]
    # A chart that a finger has moved would stay there, and never show a new step.
    spec = vega_lite(chart, zooms=False, width=_PHONE_WIDTH) if chart.panels else None
    return Content.of("application/json", json.dumps({"chart": spec, "caption": chart.caption, "samples": samples}))


def _prose(text: str) -> str:
    """Ties each number to the word that it belongs to, so that no line breaks between them."""
    text = re.sub(r"(?<=\d) (?=(s|min|h|days)\b)", "\N{NO-BREAK SPACE}", printable(text))
    return re.sub(r"\b([Ss]teps?|[Ss]tage|[Nn]ode) (?=\d)", "\\1\N{NO-BREAK SPACE}", text)


class Board:
    def __init__(self, source: Source) -> None:
        self._source, self._looks = source, 0
        self._status: Status | None = None
        self._trouble: str | None = None
        self._heard_at = time.time()
        self.history = _drawn(_NO_HISTORY)

    def look(self) -> None:
        def news(status: Status) -> list[Any]:
            return [status.get(name) for name in ("state", "stage", "val_step")] + [status["health"]["summary"]]

        before, status = self._status, self._source.status()
        if not before or self._looks % LOOKS_A_HISTORY == 0 or news(status) != news(before):
            self.history = _drawn(self._source.history() if "steps" in status else _NO_HISTORY)
        self._status, self._trouble, self._heard_at, self._looks = status, None, time.time(), self._looks + 1

    def note_trouble(self, error: Exception) -> None:
        self._trouble = gist(error).rstrip(".")

    def _alert(self) -> str:
        silence = time.time() - self._heard_at
        if not self._trouble and silence < SILENT_SECONDS:
            return ""
        age = f" What you see is from {show_duration(silence)} ago." if self._status else ""
        return _prose(f"Out of touch with the run: {self._trouble or 'the coordinator does not answer'}.{age}")

    def now(self) -> dict[str, Any]:
        if not (status := self._status):
            return {"alert": self._alert()}
        health, figures = status["health"], words.figures(status)
        # An invite that nobody has trained with is of interest only to the owner, who sees it in the terminal.
        members = [x for x in status.get("members", ()) if x["tokens"] or x["state"] not in ("away", "revoked")]
        return {
            "alert": self._alert(),
            "health": health["state"],
            "headline": health["summary"],
            "cause": _prose(health["cause"]),
            "advice": _prose(health["advice"]),
            "position": _prose(words.position(status)),
            "progress": status["step"] / status["steps"] if "steps" in status else None,
            "notice": _prose(words.notice(status)),
            "figures": [[_prose(name), value] for name, value in figures.items()],
            "end": {"name": words.END, "at": self._heard_at + (status.get("seconds_left") or 0)},
            "members": [[printable(cell) for cell in row] for row in words.member_rows(members)],
            "stages": [_prose(line) for line in words.stage_lines(status)],
            "history": self.history.tag,
        }
