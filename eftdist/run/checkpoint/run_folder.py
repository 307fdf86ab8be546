"""A run's folder: its settings, metrics and summary. docs/architecture.md describes it."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from eftdist.config_files import read_mapping
from eftdist.errors import BadInput
from eftdist.run.checkpoint.format import newest_manifest, saved_steps
from eftdist.run.checkpoint.metrics_log import Record, read_metrics
from eftdist.run.checkpoint.model_card import CARD, write_card
from eftdist.run.config.schedule import as_checkpoint_ends
from eftdist.run.config.settings import FREE, MATH, Settings, names_where, parse
from eftdist.storage import NewerFormat, read_versioned, write_json, write_text

FORMAT_VERSION = 1
TaskScore = dict[str, Any]  # one of lm-eval's figures, with the keys below
_SCORE_IDENTITY = ("step", "task", "metric", "shots", "limit")
_RESOLVED = {"model", "opt", "lr", "tokenizer", "exchange", "precision", "warmup"}  # in every run's config.yaml


def stored_form(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names_where(MATH | FREE)} | {"eval_at": [*settings.eval_at]}
    values["budget"] = settings.budget and f"{settings.budget:.0f}s"
    return {name: value for name, value in values.items() if value is not None}


def stored_values(mapping: dict[str, Any] | None, source: Path) -> dict[str, Any] | None:
    if mapping is None:
        return None
    stored = parse(mapping, str(source))
    if not stored.keys() >= _RESOLVED:
        raise BadInput(f"{source} was not written by a run. Choose another --out.")
    if stored["exchange"] == "local":
        stored.setdefault("fragments", 4)  # format 2 always had four, and did not write it
        stored.setdefault("hidden_turns", 1)  # as up to format 4
    if "rowadam" in (stored["opt"], stored.get("rest_opt")):
        stored.setdefault("counts_padding", True)  # format 4 always did
    return stored


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def holding(cls, weights: Path) -> "RunFolder | None":
        """Finds the run whose final model or checkpoint this folder is."""
        weights = weights.absolute()
        run = cls(weights.parent.parent if weights.parent.name == "checkpoints" else weights.parent)
        return run if (weights == run.model or weights.parent == run.checkpoints) and run.summary() else None

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    def check_usable(self, resume: bool) -> None:
        """A folder may hold other things, such as a job's log, but nothing that a run would write over."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"--out {self.path} is not a folder")
        ours = (self.config, self.metrics_file, self.path / "summary.json", self.checkpoints, self.model)
        taken = [path.name for path in ours if path.exists()]
        if taken and not self.config.exists() and not saved_steps(self.checkpoints):
            raise BadInput(f"{self.path} has a {taken[0]} but is no run's folder. Choose another --out.")
        if taken and not resume:
            raise BadInput(f"{self.path} already holds a run. Continue it with --resume, or choose another --out.")

    def stored_settings(self) -> dict[str, Any] | None:
        """Reads config.yaml or, if that is gone or damaged, the newest checkpoint's copy of it."""
        try:
            return stored_values(read_mapping(self.config), self.config)
        except BadInput:
            if copy := stored_values(newest_manifest(self.checkpoints).get("settings"), self.checkpoints):
                return copy
            if self.config.exists():
                raise
            return None

    def write_settings(self, settings: Settings) -> None:
        text = yaml.safe_dump(stored_form(settings), sort_keys=False, default_flow_style=None, allow_unicode=True)
        write_text(self.config, text)

    def files(self) -> list[dict[str, str]]:
        """Reads the role of each local file of the corpus. A missing or damaged list counts as empty."""
        try:
            return [{"path": x["path"], "role": x["role"]} for x in json.loads((self.path / "files.json").read_bytes())]
        except (OSError, ValueError, KeyError, TypeError):
            return []

    def metrics(self) -> list[Record]:
        return read_metrics(self.metrics_file)

    def summary(self) -> dict[str, Any]:
        """Reads summary.json. A missing or damaged one counts as empty, since a run writes it anew."""
        try:
            summary = read_versioned(self.path / "summary.json", FORMAT_VERSION)
        except NewerFormat:
            raise
        except (BadInput, FileNotFoundError, NotADirectoryError):
            return {}
        return summary if summary.keys() >= {"status", "step", "identity"} else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format_version": FORMAT_VERSION} | summary)
        if self.finished() and not (self.model / CARD).exists():  # the card needs the final losses
            self.write_card(self.model)

    def write_card(self, folder: Path, story: dict[str, Any] | None = None) -> None:
        """Writes the card of the run's final model into `folder`."""
        if settings := self.stored_settings():
            settings = as_checkpoint_ends(settings, newest_manifest(self.checkpoints))
            write_card(folder, settings, self.summary()["step"], self.summary()["tokens"], self.metrics(), story)

    def scores(self) -> list[TaskScore]:
        """Reads what `eval --tasks` has kept. A missing or damaged file counts as empty."""
        try:
            scores = read_versioned(self.path / "scores.json", FORMAT_VERSION)["scores"]
            return [score for score in scores if score.keys() >= {*_SCORE_IDENTITY, "value", "stderr"}]
        except NewerFormat:
            raise
        except (BadInput, FileNotFoundError, KeyError, TypeError, AttributeError):
            return []

    def add_scores(self, scores: list[TaskScore]) -> None:
        """A score replaces an earlier one of the same step that was measured alike."""
        finite = [score for score in scores if math.isfinite(score["value"] + (score["stderr"] or 0))]
        latest = {
            (*map(score.get, _SCORE_IDENTITY), bool(score.get("chat"))): score for score in self.scores() + finite
        }
        write_json(self.path / "scores.json", {"format_version": FORMAT_VERSION, "scores": [*latest.values()]})

    def keep_for_good(self, checkpoint: Path) -> Path:
        """Copies a checkpoint to where nothing prunes it."""
        names = (self.path / "other-histories" / f"{checkpoint.name}-{number}" for number in range(1, 10**6))
        return shutil.copytree(checkpoint, next(name for name in names if not name.exists()))

    def finished(self) -> bool:
        return self.summary().get("status") == "done" and self.model.is_dir()

    def finished_note(self) -> str:
        return f"{self.path} has finished. The model is in {self.model}."

    def has_saved(self) -> bool:
        """Whether the run once had a checkpoint, by what it left outside checkpoints/."""
        summary = self.summary()
        return self.model.exists() or bool(summary.get("saved_step")) or summary.get("status") in ("paused", "done")
