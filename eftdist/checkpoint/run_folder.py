"""A run's folder: its settings, metrics and summary. docs/formats.md describes it."""

import fcntl
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from eftdist.config.settings import FREE, MATH, Settings, names_where, parse
from eftdist.config_files import read_mapping
from eftdist.errors import BadInput
from eftdist.storage import read_versioned, write_json, write_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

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
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def check_usable(self, resume: bool) -> None:
        """A folder may hold other things, such as a job's log, but nothing that a run would write over."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"--out {self.path} is not a folder")
        ours = (self.config, self._metrics, self.path / "summary.json", self.checkpoints, self.model)
        taken = [path.name for path in ours if path.exists()]
        if taken and not self.config.exists():
            raise BadInput(f"{self.path} has a {taken[0]} but is no run's folder. Choose another --out.")
        if taken and not resume:
            raise BadInput(f"{self.path} already holds a run. Go on with --resume, or choose another --out.")

    def lock(self) -> IO[str]:
        """Held until the file is closed or the process ends, however it ends."""
        file = (self.path / ".lock").open("a")
        for _ in range(10):  # the ranks of a run that was just killed may still be on their way out
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            except BlockingIOError:
                time.sleep(0.2)
        file.close()
        raise BadInput(f"another run is using {self.path}")

    def stored_settings(self) -> dict[str, Any] | None:
        if not self.config.is_file():
            return None
        stored = parse(read_mapping(self.config), str(self.config))
        if not stored.keys() >= {"model", "opt", "lr", "tokenizer", "exchange", "precision", "warmup"}:
            raise BadInput(f"{self.config} was not written by a run. Choose another --out.")
        return stored

    def write_settings(self, settings: Settings) -> None:
        values = {name: getattr(settings, name) for name in names_where(MATH, FREE)} | {"eval_at": [*settings.eval_at]}
        kept = {name: value for name, value in values.items() if value is not None}
        write_text(self.config, yaml.safe_dump(kept, sort_keys=False, default_flow_style=None, allow_unicode=True))

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines. The last may be cut short, by a crash or because it is being written."""
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        records = []
        for number, line in enumerate(lines, 1):
            try:
                records += [json.loads(line)] if line.strip() else []
            except ValueError as error:
                raise BadInput(f"{self._metrics} is damaged at line {number}. Remove that line.") from error
        return records

    def open_metrics(self, through_step: int) -> IO[str]:
        """For appending, after cutting off the steps that are about to be run again."""
        kept = [record for record in self.metrics() if record["step"] <= through_step]
        write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in kept))
        return self._metrics.open("a", buffering=1, encoding="utf-8")

    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        return read_versioned(path, FORMAT_VERSION) if path.exists() else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format_version": FORMAT_VERSION} | summary)

    def finished(self) -> bool:
        return self.summary().get("status") == "done" and self.model.is_dir()
