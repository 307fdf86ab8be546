"""Finds run folders, and reads what a report needs of each."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eftdist.errors import BadInput
from eftdist.run.checkpoint.run_folder import RunFolder, TaskScore
from eftdist.run.folder_state import read_state

_NO_SETTINGS = ("seed", "fragments", "hidden_turns", "validation_data")  # `validation_rows` says more than the last
_SUMMARY_KEYS = {"status", "step", "val_loss", "losses", "published", "hardware", "identity"}


def is_exact(exchange: str) -> bool:
    """Whether it gives one rank's result on any number of ranks."""
    from eftdist.run.config.exchanges import EXCHANGES  # late, since it imports torch, which most reports do not need

    return exchange in EXCHANGES and EXCHANGES[exchange].exact


def _contents(value: Any) -> Any:
    """Replaces data, weights and the like by their fingerprints, since their names may differ."""
    if isinstance(value, list):
        return [_contents(item) for item in value]
    return value["content"] if isinstance(value, dict) and "content" in value else value


@dataclass(frozen=True)
class Run:
    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    scores: list[TaskScore] = field(default_factory=list)

    @property
    def identity(self) -> dict[str, Any]:
        return self.summary["identity"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides the result, bar the seed. What is unused is left out, as it is in runs that predate it."""
        used = {name: x for name, x in self.identity.items() if x is not None and x is not False and x != []}
        values = {name: _contents(x) for name, x in used.items() if name not in _NO_SETTINGS}
        hardware = self.summary["hardware"]
        # Nodes may come and go, and the summary only knows the last of them.
        nodes = sorted({record["nodes"] for record in self.metrics if record.get("nodes")} or {hardware["nodes"]})
        if max(hardware["ranks"], *nodes) > 1 and not is_exact(values["exchange"]):
            values["ranks"] = hardware["ranks"]
            if nodes != [1]:
                values["nodes"] = nodes[0] if len(nodes) == 1 else f"{nodes[0]}–{nodes[-1]}"
        return values

    @property
    def step(self) -> int:
        """A run that has stopped says where. One that is going, or was killed, is ahead of its summary."""
        ahead = self.metrics[-1]["step"] if self.metrics and self.summary["status"] in ("running", "killed") else 0
        return max(self.summary["step"], ahead)

    @cached_property
    def validations(self) -> dict[int, float]:
        return {record["step"]: record["val_loss"] for record in self.metrics if record.get("val_loss") is not None}

    @property
    def most_nodes(self) -> int:
        return max([self.summary["hardware"]["nodes"], *(record.get("nodes") or 1 for record in self.metrics)])

    def at(self, step: int, name: str) -> float | None:
        """The summary also has the losses at the checkpoints, should their lines be lost."""
        logged = next((record.get(name) for record in self.metrics if record["step"] == step), None)
        return self.summary["losses"].get(str(step), {}).get(name) if logged is None else logged


def _folders(path: Path) -> list[Path]:
    if (path / "summary.json").exists() or (path / "metrics.jsonl").exists():
        return [path]
    inside = {file.parent for name in ("summary.json", "metrics.jsonl") for file in path.glob(f"*/{name}")}
    if not inside:
        raise BadInput(f"{path} is not a run that has started, nor a folder of runs")
    return sorted(inside)


def _start(folder: RunFolder, warnings: list[str]) -> dict[str, str] | None:
    """Finds starting weights that the identity does not name. The first release kept their path in config.yaml."""
    try:
        source = (folder.stored_settings() or {}).get("fork_from")
    except (BadInput, OSError):
        warnings.append(f"{folder.config} is damaged, so that run's starting weights are unknown and it stands alone")
        return {"name": "unknown", "content": str(folder.path.resolve())}
    return {"name": source, "content": source} if source else None


def _nodes_by_step(run: Run) -> dict[int, int]:
    return {record["step"]: record.get("nodes") or run.summary["hardware"]["nodes"] for record in run.metrics}


def _same_run(one: Run, other: Run) -> bool:
    """Whether two folders are of one run's nodes. A node that joined does not know how many nodes there are until it
    logs a line, and earlier releases did not record a node's number."""
    first, second = ({name: _contents(value) for name, value in run.identity.items()} for run in (one, other))
    hardware = [run.summary["hardware"] for run in (one, other)]
    numbers_differ = hardware[0].get("node") != hardware[1].get("node")
    if first != second or not (numbers_differ or hardware[0] == hardware[1]):
        return False
    # Nodes validate the same weights, though their hardware may round differently.
    validated = one.validations.keys() & other.validations.keys()
    if not all(math.isclose(one.validations[step], other.validations[step], rel_tol=1e-3) for step in validated):
        return False
    counts, other_counts = _nodes_by_step(one), _nodes_by_step(other)
    if logged := counts.keys() & other_counts.keys():
        return any(counts[step] == other_counts[step] > 1 for step in logged)
    return numbers_differ or hardware[0]["nodes"] > 1  # one has yet to log, or came after the other had left


def _one_for_all_nodes(runs: dict[Path, Run]) -> dict[Path, Run]:
    """Keeps, of a run's nodes, the one that has come furthest, with the results that only the others have."""

    def progress(path: Path) -> tuple[int, bool, int]:
        return runs[path].step, runs[path].summary["status"] != "killed", len(runs[path].metrics)

    kept: dict[Path, Run] = {}
    for path in sorted(runs, key=progress, reverse=True):
        run = runs[path]
        if twin := next((other for other in kept if _same_run(kept[other], run)), None):
            summary = kept[twin].summary | {"losses": run.summary["losses"] | kept[twin].summary["losses"]}
            kept[twin] = replace(kept[twin], summary=summary, scores=kept[twin].scores or run.scores)
        else:
            kept[path] = run
    return {path: kept[path] for path in runs if path in kept}


def find_runs(paths: list[Path]) -> tuple[list[Run], list[str]]:
    """Reads each path as a run or a folder of runs, and also gives warnings of what could not be read."""
    runs: dict[Path, Run] = {}
    warnings: list[str] = []
    for whole, path in {each.resolve(): each for given in paths for each in _folders(given)}.items():
        folder = RunFolder(path)
        state, summary = read_state(folder), folder.summary()
        if not summary.keys() >= _SUMMARY_KEYS:
            warnings.append(f"{path} is left out, since its summary.json is missing or damaged")
            continue
        summary["identity"]["start"] = summary["identity"].get("start") or _start(folder, warnings)
        summary["status"] = state
        runs[whole] = Run(whole.name, summary, folder.metrics(), folder.scores())
    if not runs:
        raise BadInput(f"no run to report on: {warnings[0]}")
    runs = _one_for_all_nodes(runs)
    names = Counter(run.name for run in runs.values())
    named = [replace(r, name=f"{path.parent.name}/{r.name}") if names[r.name] > 1 else r for path, r in runs.items()]
    return named, warnings
