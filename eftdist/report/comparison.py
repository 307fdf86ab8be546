"""Run folders side by side: grouped over seeds, and as the paper's table."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eftdist.checkpoint.run_folder import RunFolder
from eftdist.errors import BadInput
from eftdist.models.shapes import model_label

_BY_CONTENT = ("rule", "tokenizer", "train_rows", "validation_rows")


@dataclass(frozen=True)
class Run:
    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the result, bar the seed. Ranks do too, unless the exchange is dense."""
        identity = self.summary["identity"]
        values = {name: x["content"] if name in _BY_CONTENT else x for name, x in identity.items() if name != "seed"}
        ranks = None if identity["exchange"] == "dense" else self.summary["hardware"]["ranks"]
        return values | {"ranks": ranks}

    def at(self, step: int, name: str) -> float | None:
        return next((record.get(name) for record in self.metrics if record["step"] == step), None)


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    label: str
    runs: list[Run]

    @property
    def rule(self) -> str:
        return self.runs[0].settings["opt"]

    @property
    def final(self) -> float:
        """The mean of the last validation losses. A diverged seed counts as infinite, and so does having none."""
        losses = [run.summary["val_loss"] for run in self.runs if run.summary["status"] == "done"]
        diverged = any(run.summary["status"] == "diverged" for run in self.runs)
        return statistics.mean(losses) if losses and not diverged else float("inf")

    def cell(self, step: int, name: str) -> str:
        values = [value for run in self.runs if (value := run.at(step, name)) is not None]
        kind = "validation" if name == "val_loss" else "train"
        paper = self.runs[0].summary["published"].get(str(step), {}).get(kind)
        text = f"{statistics.mean(values):.3f}" if values else "–"
        text += f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
        text += f" of {len(values)}" if 0 < len(values) < len(self.runs) else ""
        return text + (f" (paper {paper:.3f})" if paper else "")


def find_runs(paths: list[Path]) -> list[Run]:
    """Each path is a run, or a folder of runs."""
    runs = {}
    for path in paths:
        found = (
            [path] if (path / "summary.json").exists() else sorted(each.parent for each in path.glob("*/summary.json"))
        )
        if not found:
            raise BadInput(f"{path} is not a run that has started, nor a folder of runs")
        for folder in map(RunFolder, found):
            runs[folder.path.resolve()] = Run(folder.path.resolve().name, folder.summary(), folder.metrics())
    return list(runs.values())


def _label(settings: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The rule, and the settings that tell this group from the others. A rule's own settings count only against
    runs of the same rule."""
    words = [settings["opt"]]
    for name, value in settings.items():
        own = name in ("lr", "p1", "p2", "c1", "c2", "beta", "beta2", "eps", "lead", "weight_decay", "coupled_decay")
        others = [other.get(name) for other in everyone if not own or other["opt"] == settings["opt"]]
        implied = name in ("opt", *_BY_CONTENT) or (name == "warmup" and value == settings["steps"] // 10)
        if not implied and value is not None and any(other != value for other in others):
            shown = model_label(value) if name == "model" else f"{value:g}" if isinstance(value, float) else value
            words.append(f"{name}={shown}")
    return " ".join(words)


def group_runs(runs: list[Run]) -> list[Group]:
    """Best first."""
    distinct = [
        run.settings for index, run in enumerate(runs) if run.settings not in [r.settings for r in runs[:index]]
    ]
    labels = [_label(settings, distinct) for settings in distinct]
    groups = []
    for settings, label in zip(distinct, labels, strict=True):
        members = [run for run in runs if run.settings == settings]
        groups.append(Group(label if labels.count(label) == 1 else f"{label} ({members[0].name})", members))
    return sorted(groups, key=lambda group: group.final)


def mismatches(runs: list[Run]) -> list[str]:
    """Why these runs' losses may not be comparable."""
    warnings = []
    for name, what in (
        ("tokenizer", "tokenizers"),
        ("validation_rows", "validation rows"),
        ("train_rows", "training data"),
    ):
        if other := next((run for run in runs if run.settings[name] != runs[0].settings[name]), None):
            warnings.append(
                f"{runs[0].name} and {other.name} differ in their {what}, so compare their losses with care"
            )
    return warnings


def _status(run: Run) -> str:
    status, step = run.summary["status"], run.metrics[-1]["step"] if run.metrics else 0
    return run.name if status == "done" else f"{run.name} ({status}, step {step:,})"


def marks(groups: list[Group]) -> list[int]:
    """The checkpoints that any run has reached or the paper gives, and each run's last step."""
    summaries = [run.summary for group in groups for run in group.runs]
    steps = {int(step) for summary in summaries for step in (*summary["losses"], *summary["published"])}
    return sorted(steps | {summary["identity"]["steps"] for summary in summaries})


def loss_table(groups: list[Group], name: str) -> tuple[list[str], list[list[str]]]:
    """`name` is val_loss or loss. A cell is the mean over seeds ± their standard deviation."""
    steps = marks(groups)
    header = ["rule", *(f"step {step:,}" for step in steps), "seeds", "runs"]
    rows = []
    for group in groups:
        # The first stands for the rest, unless they have something to say.
        listed = [_status(run) for run in group.runs if run is group.runs[0] or run.summary["status"] != "done"]
        runs = ", ".join(listed + ["…"] * (len(listed) < len(group.runs)))
        seeds = len({run.summary["identity"]["seed"] for run in group.runs})
        rows.append([group.label, *(group.cell(step, name) for step in steps), str(seeds), runs])
    return header, rows
