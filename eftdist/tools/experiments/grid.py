"""The runs of a sweep: a grid over any settings, from a YAML file and from flags."""

import math
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

from eftdist.config_files import find_config, read_mapping
from eftdist.errors import BadInput
from eftdist.run.config.asked import merge, refuse_code_from_files
from eftdist.run.config.settings import MEETING, names_where, parse, setting_name
from eftdist.storage import digest

MAX_RUNS = 10_000
_SET_BY_THE_SWEEP = ("out", "resume", *names_where(MEETING))

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Point:
    coordinates: dict[str, Any]  # the parsed values of the swept settings
    given: dict[str, Any]  # every setting, as the user wrote it

    @property
    def name(self) -> str:
        """Names the run's folder. Spelling and order do not change it, so a sweep can resume and grow."""
        exact = ",".join(f"{name}={value}" for name, value in sorted(self.coordinates.items()))
        safe = re.sub(r"[^\w=,.+-]+", "_", exact, flags=re.ASCII)
        return exact if safe == exact and len(exact) <= 120 else f"{safe[:100]}-{digest(exact)[:8]}"


def _axes(mapping: Any, source: str) -> Axes:
    if not isinstance(mapping, dict):
        raise BadInput(f"{source}: `grid` must hold lines of `setting: [values]`, or a list of such grids")
    axes = {setting_name(key, source): x if isinstance(x, list) else [x] for key, x in mapping.items()}
    for name, values in axes.items():
        if not values or not all(parse({name: value}, source) for value in values):
            raise BadInput(f"the grid has an empty value for {name}")
    return axes


def flag_axes(grids: list[str], seeds: str | None) -> Axes:
    texts = [text.partition("=") for text in [*grids, *([f"seed={seeds}"] if seeds else [])]]
    for name, equals, _ in texts:
        if not equals:
            raise BadInput(f"--grid takes SETTING=VALUE,VALUE, such as lr=1e-3,2e-3, not {name!r}")
    axes = _axes({name: values.split(",") for name, _, values in texts}, "")
    if len(axes) < len(texts):
        raise BadInput("a setting has more than one --grid")
    return axes


def points(config: str | None, flags: dict[str, Any], axes: Axes) -> list[Point]:
    """Lists the runs. Flags win over the file, so `--lr 0.01` fixes a rate that the file sweeps."""
    base, grids = {}, [axes]
    if config:
        path = find_config(config, "sweeps")
        base = read_mapping(path)
        listed = base.pop("grid", {})
        file_grids = [_axes(each, str(path)) for each in (listed if isinstance(listed, list) else [listed])]
        parse(base, str(path))
        base = {setting_name(key): value for key, value in base.items()}
        for opt in [base.get("opt") or "", *(opt for grid in file_grids for opt in grid.get("opt", []))]:
            refuse_code_from_files({"opt": opt}, flags | axes)
        grids = [{name: values for name, values in grid.items() if name not in flags} | axes for grid in file_grids]
    if not grids or not all(grids):
        raise BadInput("nothing to sweep: give --grid SETTING=VALUE,VALUE or --seeds, or `grid` in the --config")
    if taken := [name for name in _SET_BY_THE_SWEEP if name in base or any(name in grid for grid in grids)]:
        raise BadInput(f"a sweep sets {taken[0]} itself")
    if (size := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_RUNS:
        raise BadInput(f"the grid has {size:,} runs, and the limit is {MAX_RUNS:,}")
    found = {}
    for grid in grids:
        for values in product(*grid.values()):
            given = merge(merge(base, flags), dict(zip(grid, values, strict=True)))
            parsed = {"seed": 0} | parse(given)
            point = Point({name: parsed[name] for name in (*grid, "seed")}, given)
            found[point.name] = point
    return list(found.values())
