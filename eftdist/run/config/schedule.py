"""A run's last step, and the learning rate of each step."""

import math
from typing import Any

import msgspec

from eftdist.rounds.budget import Budget, BudgetState, Ending
from eftdist.run.config.settings import Recipe

FLOOR = 0.1  # the last step's share of the peak rate, unless --min-lr is given
WSD_DECAY = 0.2  # the share of the steps after the warm-up that decay, unless --decay-steps is given


def saved_budget(manifest: dict[str, Any]) -> BudgetState | None:
    """Returns the state of the budget that a checkpoint keeps, if its run has a budget."""
    if manifest.get("schedule"):
        return msgspec.convert(manifest["schedule"], BudgetState)
    return BudgetState.of_format_4(manifest.get("settings") or {})


class LrSchedule:
    """Owns a run's last step and its learning rate. Both follow from the recipe, unless a budget moves the end.

    Under --budget, the recipe's `steps` is an upper bound, and the decay gets the share of the time that it has of
    those steps.
    """

    def __init__(self, recipe: Recipe, saved: BudgetState | None = None) -> None:
        self._recipe, self.state = recipe, saved
        if recipe.budget and not saved:
            longest = Ending(recipe.steps, max(1, self.decay_steps))
            decay_seconds = recipe.budget * longest.decay_steps / (recipe.steps - recipe.start_step)
            self.state = BudgetState(Budget(recipe.budget, decay_seconds, longest), longest)

    @property
    def last_step(self) -> int:
        return self.state.ending.step if self.state else self._recipe.steps

    @property
    def decay_steps(self) -> int:
        """The number of last steps over which the rate falls."""
        s = self._recipe
        if self.state:
            return self.state.ending.decay_steps
        after_warmup = s.steps - s.start_step - s.warmup
        return s.decay_steps or math.ceil(after_warmup * (WSD_DECAY if s.schedule == "wsd" else 1))

    @property
    def holds_peak(self) -> bool:
        return self._recipe.schedule == "wsd" or bool(self._recipe.decay_steps)

    @property
    def last_step_at_peak(self) -> int:
        return self.last_step - self.decay_steps

    @property
    def milestones(self) -> set[int]:
        """The steps whose checkpoints are kept. A longer run can branch from the last one before the decay."""
        steps = set(self._recipe.eval_at)
        if self.state and self.state.step_before_decay:
            steps.add(self.state.step_before_decay)
        return steps

    def follow(self, ending: Ending, step: int) -> None:
        """Takes the ending that the budget's clock foresees after this step."""
        state = self.state
        assert state
        state.follow(ending)
        if self.holds_peak and state.step_before_decay is None and step >= self.last_step_at_peak:
            state.step_before_decay = step

    def rate(self, step: int) -> float:
        """Steps count from 1, and the first one moves the weights. A branch's schedule may start later."""
        s, decay_steps = self._recipe, self.decay_steps
        first_step, first_rate = s.schedule_start or (0, 0.0)
        step, steps = step - first_step, self.last_step - first_step
        warming = math.inf
        if step <= s.warmup:
            warming = first_rate + (s.lr - first_rate) * step / s.warmup
        if step <= min(s.warmup, steps - decay_steps):  # a budget may begin the decay within the warm-up
            return warming
        if s.decay_steps or self.state:
            done = max(0.0, 1 - (steps - step) / decay_steps)
            wsd_height = 1 - done
        else:
            done = (step - s.warmup) / (steps - s.warmup)
            wsd_height = min(1.0, (1 - done) / WSD_DECAY)
        heights = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "wsd": wsd_height, "constant": 1.0}
        floor = FLOOR if s.min_lr is None else s.min_lr / s.lr
        return min(s.lr * (floor + (1 - floor) * heights[s.schedule]), warming)

    def checkpoint_notes(self) -> dict[str, Any]:
        """Returns the keys for a checkpoint's manifest that `saved_budget` reads."""
        return {"schedule": msgspec.to_builtins(self.state)} if self.state else {}


def as_checkpoint_ends(stored: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    budget = saved_budget(manifest)
    return as_it_ends(stored, budget.ending if budget else None)


def as_it_ends(stored: dict[str, Any], ending: Ending | None) -> dict[str, Any]:
    """Returns the stored settings of a run under --budget as those of a plain run with the same ending."""
    if not ending:
        return stored
    first_step = (stored.get("schedule_start") or [0])[0]
    steps = ending.step - first_step
    warmup = min(stored["warmup"], steps - 1)
    decay_steps = None if stored["schedule"] == "constant" else min(ending.decay_steps, steps - warmup)
    plain = {name: value for name, value in stored.items() if name != "budget"}
    return plain | {"steps": ending.step, "warmup": warmup, "decay_steps": decay_steps}
