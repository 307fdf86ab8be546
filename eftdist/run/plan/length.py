"""How long a new run is. A length that the user did not give follows the corpus."""

import math
from collections.abc import Callable
from dataclasses import replace

from eftdist.data.size import CorpusSize
from eftdist.errors import BadInput
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked, data_draw, data_request
from eftdist.run.config.settings import AUTO, LENGTH, Settings, names_where
from eftdist.run.continuing import with_fine_tuning_defaults
from eftdist.run.job import own_settings
from eftdist.run.node_plan import Plan
from eftdist.run.plan.budget import ANY_LENGTH, Measure, with_budget
from eftdist.units import counted, show_count

# Past four passes, repeated text is worth clearly less than fresh text (Muennighoff et al., 2023).
MOST_PASSES = 4
_FEWEST_STEPS = 100  # that `--batch-size auto` leaves a small corpus
MOST_RANKS_A_NODE = 8  # each rank needs a row, and a node cannot know the ranks of those that will join it


def size_of(s: Settings, reporter: Reporter) -> CorpusSize:
    return CorpusSize.measure(data_request(s), data_draw(s).weights, reporter)


def most_passes(asked: Asked, has_parent: bool) -> float | None:
    """Returns None where the user has chosen the length: for this run, or for a parent whose data and length stay."""
    if "epochs" in asked.typed:
        return asked.typed["epochs"]
    if asked.types_length:
        return None
    if has_parent and not asked.values.keys() & {"data", "mix", "budget", *names_where(LENGTH)}:
        return None
    return asked.suggested.get("epochs", MOST_PASSES)


def steps_in(passes: float, size: CorpusSize, asked: Asked, batch_size: int, fewest_rows: int) -> tuple[int, int]:
    """Returns the steps that make this many passes at most, and the batch size. Only `auto` lets the batch shrink."""
    rows = passes * size.rows_a_pass
    if math.isinf(rows):
        if "epochs" in asked.typed:
            raise BadInput("the size of the data is not known, so --epochs cannot be counted. Give --steps instead.")
        return ANY_LENGTH, batch_size
    if asked.values.get("batch_size") == AUTO:
        batch_size = min(batch_size, max(fewest_rows, int(rows / _FEWEST_STEPS)))
    return min(max(1, int(rows / batch_size)), ANY_LENGTH), batch_size


def note_limit(passes: float, steps: int, s: Settings, reporter: Reporter) -> None:
    tokens = show_count(steps * s.batch_size * s.seq_len)
    reporter.note(
        f"The data is small, so training ends after {passes:g} passes over it: {counted(steps, 'step')}, or {tokens} "
        "tokens. --epochs or --steps chooses another length."
    )


def with_length(
    asked: Asked,
    make_plans: Callable[[Asked], list[Plan]],
    reporter: Reporter,
    *,
    find_size: Callable[[Settings, Reporter], CorpusSize] = size_of,
    measure: Measure | None = None,
) -> Asked:
    """Settles the steps of a new run and, under --budget, its model too. A run that resumes has stored both."""
    if own_settings(asked.values):
        return asked
    asked = with_fine_tuning_defaults(asked)
    passes = most_passes(asked, has_parent="branch_from" in asked.values)
    if passes is None:
        return asked
    suggested = {name: value for name, value in asked.suggested.items() if name != "epochs"}
    asked = replace(asked, suggested=suggested)

    plan = make_plans(asked.with_values({"steps": ANY_LENGTH}))[0]
    s, size = plan.settings, find_size(plan.settings, reporter)
    fewest_rows = plan.ranks
    if plan.nodes > 1 or s.invite:
        fewest_rows = MOST_RANKS_A_NODE * plan.nodes
    steps, batch_size = steps_in(passes, size, asked, s.batch_size, fewest_rows)
    s = replace(s, batch_size=batch_size)
    if batch_size != plan.settings.batch_size:
        asked = asked.with_values({"batch_size": batch_size})

    if "budget" in asked.values and not asked.types_length:
        rows = min(steps * batch_size, size.rows_at_hand - s.start_step * batch_size)
        values = with_budget(
            asked.values, lambda each: make_plans(Asked(each)), reporter, measure=measure, most_tokens=rows * s.seq_len
        )
        return Asked(values)

    limited = {"steps": s.start_step + steps}
    if "epochs" in asked.typed and not asked.types_length:
        return asked.with_values(limited)
    usual = make_plans(asked)[0].settings
    if usual.steps <= limited["steps"]:
        return asked
    if "epochs" not in asked.typed:
        note_limit(passes, steps, s, reporter)
    if usual.budget:  # a branch may have its parent's
        limited["budget"] = round(usual.budget)
    return asked.with_values(limited)
