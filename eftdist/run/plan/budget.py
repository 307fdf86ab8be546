"""What `--budget` decides before a run starts: the model's size, the warm-up and the most steps."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from eftdist.config_files import shipped
from eftdist.errors import BadInput
from eftdist.models.shapes import model_label
from eftdist.reporter import Reporter
from eftdist.run.config.asked import SPARE_ROWS, Values
from eftdist.run.config.settings import LENGTH, Settings, names_where
from eftdist.run.node_plan import Plan, distinct
from eftdist.run.plan import estimates, speed
from eftdist.units import LinkRates, show_count, show_duration

MakePlans = Callable[[Values], list[Plan]]  # gives a plan for each node
Measure = Callable[[Plan], float]  # gives this machine's real speed over its estimated speed

ANY_LENGTH = 2**30  # steps
_MODEL_SETTINGS = {"model", "fork_from", "branch_from"}  # each of them fixes the model
# The Chinchilla law assumes fresh text, and would give a small corpus the largest model that has time to read it.
_LEAST_TOKENS_A_PARAMETER = 20


class _Candidate(NamedTuple):
    """What one model would get done within the budget."""

    name: str  # as a value of --model
    plans: list[Plan]
    tokens: float

    @property
    def parameters(self) -> int:
        return self.plans[0].model.parameters

    @property
    def label(self) -> str:
        return model_label(self.plans[0].settings.model)

    def expected_loss(self) -> float:
        """Follows the Chinchilla law, as Besiroglu et al. (2024) fitted it. It only serves to rank sizes."""
        s = self.plans[0].settings
        plans = speed.with_rounds_for(_known_link(s), self.plans, on_server=True)  # a larger model has longer rounds
        useful_tokens = self.tokens / speed.steps_to_match(plans, math.ceil(self.tokens / (s.batch_size * s.seq_len)))
        return 1.82 + 482.01 / self.parameters**0.3478 + 2085.43 / useful_tokens**0.3658

    def describe(self) -> str:
        return f"{self.label} {show_count(self.tokens)} ({self.tokens / self.parameters:,.1f} a parameter)"


def _known_link(settings: Settings) -> LinkRates | None:
    return settings.link if isinstance(settings.link, LinkRates) else None


def _tokens_in_budget(plans: list[Plan], speed_factor: float) -> float:
    s = plans[0].settings
    step = speed.step_time(speed.calibrated(plans, speed_factor), _known_link(s), on_server=True)
    return (s.budget or 0) / step.seconds * s.batch_size * s.seq_len


def expected_steps(plans: list[Plan]) -> int:
    """Returns the step at which a run should end, at the estimated speed."""
    s = plans[0].settings
    if not s.budget:
        return s.steps
    return min(s.steps, s.start_step + max(1, int(_tokens_in_budget(plans, 1.0) / (s.batch_size * s.seq_len))))


def _presets() -> Iterator[str]:
    """Yields the sizes from the smallest up. `--shapes modern` turns each into its Qwen3 counterpart."""
    return (name for name in shipped("models.yaml") if name.startswith("llama-"))


def _choose_model(
    values: Values, make_plans: MakePlans, speed_factor: float, most_tokens: float
) -> tuple[_Candidate, str]:
    """Returns the size that should end at the lowest loss, and a note that says why."""
    candidates: list[_Candidate] = []
    limit = ""
    for name in _presets():
        plans = make_plans(values | {"model": name})
        candidate = _Candidate(name, plans, min(_tokens_in_budget(plans, speed_factor), most_tokens))
        if candidates and not all(map(estimates.fits_node, distinct(plans))):
            limit = f" {candidate.label} does not fit into memory."
            break
        if candidates and most_tokens < _LEAST_TOKENS_A_PARAMETER * candidate.parameters:
            limit = f" The corpus is too small for {candidate.label}."
            break
        candidates.append(candidate)
        if min(candidates, key=_Candidate.expected_loss) is not candidate:
            break
    ranked = sorted(candidates, key=_Candidate.expected_loss)
    note = (
        f"{ranked[0].label} should end lowest in {show_duration(values['budget'])}, by the Chinchilla law and the "
        f"tokens that each size would see: {', '.join(each.describe() for each in ranked[:3])}.{limit} "
        "--model chooses another."
    )
    return ranked[0], note


def with_budget(
    values: Values,
    make_plans: MakePlans,
    reporter: Reporter,
    *,
    measure: Measure | None = None,
    most_tokens: float = math.inf,
) -> Values:
    """Fills in the model, the warm-up and the most steps of a new run under --budget. Its length follows its speed.

    `measure` is called once, with the plan that the estimated speed leads to, and the plan is then made again for the
    measured speed. `most_tokens` is the most that the run may take from its corpus."""
    endless = values | {"steps": ANY_LENGTH}

    def plan_for(speed_factor: float) -> tuple[Values, list[Plan], str | None]:
        if values.keys() & _MODEL_SETTINGS:
            return values, make_plans(endless), None
        best, note = _choose_model(endless, make_plans, speed_factor, most_tokens)
        return values | {"model": best.name}, best.plans, note

    speed_factor = 1.0
    chosen, plans, note = plan_for(speed_factor)
    if measure:
        speed_factor = measure(plans[0])
        chosen, plans, note = plan_for(speed_factor)
    if note:
        reporter.note(note)

    s, tokens = plans[0].settings, _tokens_in_budget(plans, speed_factor)
    if most_tokens < tokens:
        needed = show_duration(max(1, values["budget"] * most_tokens / tokens))
        reporter.note(f"The corpus allows {show_count(most_tokens)} tokens, so the run should end after only {needed}.")

    def last_step(tokens: float) -> int:
        return s.start_step + max(1, math.floor(min(tokens, most_tokens) / (s.batch_size * s.seq_len)))

    # The warm-up is a share of the steps that are expected. The run may get further, if more nodes join it.
    expected = make_plans(chosen | {"steps": last_step(tokens)})[0].settings
    return chosen | {"steps": last_step(SPARE_ROWS * tokens), "warmup": expected.warmup}


def check_nodes_agree(values: Values, nodes: int) -> None:
    """Without an invite, each node plans by itself, and the nodes' plans would differ."""
    is_fixed = values.keys() & names_where(LENGTH) and values.keys() & _MODEL_SETTINGS
    if "budget" in values and nodes > 1 and not is_fixed and "invite" not in values:
        raise BadInput("on several --nodes, --budget needs --invite, or else --model and --tokens from --dry-run")
