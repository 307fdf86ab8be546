"""Runs side by side: grouped over seeds, labelled by how they differ, and as the paper's table."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eftdist.models.shapes import model_label
from eftdist.tools.report.runs import Run
from eftdist.tools.report.scores import score_table
from eftdist.units import show_waiting

# These tell a run apart only from runs of the same optimizer, or of the same exchange.
_RULES_OWN = ("lr", "p1", "p2", "c1", "c2", "beta", "beta2", "eps", "lead", "weight_decay", "coupled_decay")
_OWNERS = dict.fromkeys((*_RULES_OWN, "rest_opt", "rest_lr"), "opt")
_OWNERS |= dict.fromkeys(("sync_every", "outer_lr", "outer_beta"), "exchange")
_UNLABELLED = ("opt", "rule", "rest_rule", "validation_rows", "validation_data", "schedule_start")
_LABEL_NAMES = {"start": "from", "train_rows": "data"}

Table = tuple[list[str], list[list[str]]]  # the header, and the rows
Columns = dict[str, Callable[["Group"], str]]  # by heading


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    label: str
    runs: list[Run]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def rule(self) -> str:
        return self.settings["opt"]

    @property
    def finals(self) -> list[float]:
        """The last validation loss of each seed that has ended; infinite if it diverged."""
        ended = [run.summary for run in self.runs if run.summary["status"] in ("done", "diverged")]
        return [s["val_loss"] if s["status"] == "done" and s["val_loss"] is not None else math.inf for s in ended]

    @property
    def final(self) -> float:
        return statistics.fmean(self.finals or [math.inf])

    def bits_per_byte(self) -> str:
        """At the latest validation that any seed has. Unlike the loss, it compares across tokenizers."""
        step = max((step for run in self.runs for step in run.validations), default=0)
        return self.cell(step, "val_bits_per_byte")

    def cell(self, step: int, name: str) -> str:
        values = [value for run in self.runs if (value := run.at(step, name)) is not None]
        kind = {"val_loss": "validation", "loss": "train"}.get(name)
        paper = self.runs[0].summary["published"].get(str(step), {}).get(kind)
        text = f"{statistics.mean(values):.3f}" if values else "–"
        text += f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
        text += f" of {len(values)}" if 0 < len(values) < len(self.runs) else ""
        return text + (f" (paper {paper:.3f})" if paper else "")


def key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def is_default_warmup(name: str, settings: dict[str, Any]) -> bool:
    """A default warm-up differs between runs only because their steps do."""
    return name == "warmup" and settings[name] == settings["steps"] // 10


def _short_path(path: str) -> str:
    path = re.sub(r"/model/?$", "", path).replace("/checkpoints/step-", "@")
    return re.sub(r"@0+(?=\d)", "@", path.rstrip("/").rpartition("/")[2])


def _shown(name: str, value: Any) -> str:
    if name == "model":
        return model_label(value)
    if isinstance(value, list):
        return ",".join(_shown(name, item) for item in value)
    if isinstance(value, dict) and "content" in value:
        return "+".join(map(_short_path, _shown(name, value["name"]).split(", ")))  # a mixture has several
    return f"{value:g}" if isinstance(value, float) else str(value)


def labels(runs: list[Run], ignored: frozenset[str] = frozenset()) -> list[str]:
    """Labels each run by its optimizer and the settings that tell it from the others, or else by its name too."""

    def peers(run: Run, name: str) -> tuple[str, Any]:
        return name, run.settings.get(_OWNERS.get(name, ""))

    names = dict.fromkeys(name for run in runs for name in run.settings)
    names = dict.fromkeys(name for name in names if name not in (*_UNLABELLED, *ignored))
    shown = [{n: _shown(n, run.identity.get(n, x)) for n, x in run.settings.items() if n in names} for run in runs]
    values, texts = defaultdict(set), defaultdict(set)
    for run, own in zip(runs, shown, strict=True):
        for name in names:
            values[peers(run, name)].add(key({name: run.settings.get(name)}))
            texts[peers(run, name)].add(own.get(name))
    plain = []
    for run, own in zip(runs, shown, strict=True):
        differing = [name for name in own if len(values[peers(run, name)]) > 1 and len(texts[peers(run, name)]) > 1]
        words = [f"{_LABEL_NAMES.get(n, n)}={own[n]}" for n in differing if not is_default_warmup(n, run.settings)]
        plain.append(" ".join([run.settings["opt"], *words]))
    counts = Counter(plain)
    return [label if counts[label] == 1 else f"{label} ({run.name})" for label, run in zip(plain, runs, strict=True)]


def group_runs(runs: list[Run]) -> list[Group]:
    """Groups runs that differ in their seed alone, and sorts the groups best first."""
    seeds = defaultdict(list)
    for run in runs:
        seeds[key(run.settings)].append(run)
    groups = map(Group, labels([members[0] for members in seeds.values()]), seeds.values())
    return sorted(groups, key=lambda group: group.final)


def mismatches(runs: list[Run]) -> list[str]:
    """Lists the reasons why these runs' losses may not be comparable."""
    warnings = []
    for name, what in (
        ("tokenizer", "tokenizers"),
        ("validation_rows", "validation rows"),
        ("train_rows", "training data"),
        ("start", "starting weights"),
    ):
        if other := next((run for run in runs if run.settings.get(name) != runs[0].settings.get(name)), None):
            warnings.append(
                f"{runs[0].name} and {other.name} differ in their {what}, so compare their losses with care"
            )
    return warnings


def _status(run: Run) -> str:
    status = run.summary["status"]
    return run.name if status == "done" else f"{run.name} ({status}, step {run.step:,})"


def marks(groups: list[Group]) -> list[int]:
    """Gives the table's steps: the `--eval-at` steps that any run or the paper has, and each run's last. A run that
    has not finished adds the step of its latest validation."""
    summaries = [run.summary for group in groups for run in group.runs]
    steps = {int(step) for summary in summaries for step in (*summary["losses"], *summary["published"])}
    unfinished = (run for group in groups for run in group.runs if run.summary["status"] not in ("done", "diverged"))
    steps |= {max(run.validations) for run in unfinished if run.validations}
    return sorted(steps | {summary.get("steps", summary["identity"]["steps"]) for summary in summaries})


def task_table(groups: list[Group]) -> Table:
    """Lists the scores that `eval --tasks` has kept, with a column for each group and step."""
    columns = []
    for group in groups:
        scores = [score for run in group.runs for score in run.scores]
        for step in sorted({score["step"] for score in scores}):
            columns.append((f"{group.label}, step {step:,}", [score for score in scores if score["step"] == step]))
    return score_table(columns)


def nodes_table(groups: list[Group]) -> Table:
    """Lists each run of several nodes under `local`, by the medians of the lines that one of its nodes logged."""
    rows = []
    for run in (run for group in groups for run in group.runs):
        if lines := [record for record in run.metrics if record.get("speedup") and record["nodes"] > 1]:
            speedup, waiting = (statistics.median(line[name] for line in lines) for name in ("speedup", "waiting"))
            waits_for, advice = (statistics.mode(line.get(name) for line in lines) for name in ("waits_for", "advice"))
            rows.append(
                [run.name, str(run.most_nodes), f"{speedup:.2f}×", show_waiting(waiting, waits_for), advice or ""]
            )
    return ["run", "nodes", "tokens/s, against the fastest alone", "waiting", "what would help most"], rows


def tables_of(groups: list[Group], extra: Columns) -> dict[str, Table]:
    """Gives each table's header and rows, by its title. The training loss comes last."""
    if any(group.bits_per_byte() != "–" for group in groups):  # earlier releases did not measure it
        extra = extra | {"last, in bits a byte": Group.bits_per_byte}
    found = {"Validation loss": loss_table(groups, "val_loss", extra), "Scores from lm-eval": task_table(groups)}
    found["What the nodes give"] = nodes_table(groups)
    found["Training loss, of that step's batch"] = loss_table(groups, "loss", {})
    return {title: table for title, table in found.items() if table[1]}


def loss_table(groups: list[Group], name: str, extra: Columns) -> Table:
    """`name` is val_loss or loss. A cell is the mean over seeds ± their standard deviation."""
    steps = marks(groups)
    header = ["optimizer", *(f"step {step:,}" for step in steps), *extra, "seeds", "runs"]
    rows = []
    for group in groups:
        # The first stands for the rest, unless they have something to say.
        listed = [_status(run) for run in group.runs if run is group.runs[0] or run.summary["status"] != "done"]
        runs = ", ".join(listed + ["…"] * (len(listed) < len(group.runs)))
        seeds = len({run.summary["identity"]["seed"] for run in group.runs})
        cells = [group.cell(step, name) for step in steps] + [cell(group) for cell in extra.values()]
        rows.append([group.label, *cells, str(seeds), runs])
    return header, rows
