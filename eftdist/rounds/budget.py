"""Under `--budget`, one clock keeps moving a run's last step, so that the run ends on time however its speed changes.

That clock is the coordinator's, or else the first rank's. Machines tell each other only durations, since their times
of day may be hours apart.
"""

import statistics
import time
from collections import deque
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_PERIODS = 9  # the speed is their median, so that neither compiling nor a lost node's timeout counts
_LEAST_PERIODS = 3
_PERIODS_A_DECAY = 500  # at most
_SHORTEST_DECAY = 0.2  # of its planned time. After a long pause, a run ends late rather than at a high rate


class Ending(NamedTuple):
    """How a run under a budget will end, as far as its clock can tell."""

    step: int  # the run's last
    decay_steps: int
    seconds_left: float | None = None  # of the budget. It is None until the first step, and below 0 in a late run


@dataclass(frozen=True)
class Budget:
    seconds: float
    decay_seconds: float
    longest: Ending | None  # the run ends like this if it gets that far in time. None sets no bound
    earliest_end: int = 0  # the run goes on to this step even if that makes it late


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Moment(NamedTuple):
    """A point in time on one machine."""

    boot_id: str
    uptime: float  # it counts on while the machine sleeps, and nobody can set it
    time_of_day: float

    @classmethod
    def now(cls) -> "Moment":
        return cls(_boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME), time.time())

    def seconds_since(self, earlier: "Moment") -> float:
        """The time of day can jump, so it only measures the time across a reboot."""
        if self.boot_id == earlier.boot_id:
            return max(0.0, self.uptime - earlier.uptime)
        return max(0.0, self.time_of_day - earlier.time_of_day)


class BudgetClock:
    """Counts a budget down from the first step, also during pauses, and fits the ending to the measured speed."""

    def __init__(self, budget: Budget, seconds_left: float | None = None, as_of: Moment | None = None) -> None:
        """After a restart, give the last known `seconds_left`, and the moment at which that much was left."""
        self._budget, self._as_of = budget, None
        self._seconds_left = budget.seconds
        if seconds_left is not None:
            self._seconds_left, self._as_of = seconds_left, as_of
        self._step_seconds: deque[float] = deque(maxlen=_PERIODS)
        self._period_start: tuple[int, Moment] | None = None

    def start(self, now: Moment) -> None:
        """Starts the clock, unless it is running."""
        self._as_of = self._as_of or now

    def seconds_left(self, now: Moment) -> float:
        if self._as_of is None:
            return self._seconds_left
        return self._seconds_left - now.seconds_since(self._as_of)

    def ending(self, before: Ending, step: int, first_free: int, now: Moment) -> Ending:
        """Returns the ending to follow from here. The run is at `step`, and no node has passed `first_free` yet.

        The rate never jumps: the decay begins when its share of the time is left, and then only changes its slope.
        """
        self.start(now)
        budget, seconds_left = self._budget, self.seconds_left(now)
        step_seconds = self._measure(step, now)
        if step_seconds is None or before.step <= first_free:
            return before._replace(seconds_left=seconds_left)

        height = min(1.0, (before.step - first_free) / before.decay_steps)  # the share of the decay that is to come
        seconds = seconds_left - (first_free - step) * step_seconds
        seconds = max(seconds, _SHORTEST_DECAY * height * budget.decay_seconds)
        steps = max(1, round(seconds / step_seconds), budget.earliest_end - first_free)
        decay_steps = budget.decay_seconds / step_seconds
        if budget.longest:
            steps = min(steps, budget.longest.step - first_free)
            decay_steps = min(decay_steps, budget.longest.decay_steps)
        decay_steps = steps / height if height < 1 else min(steps, decay_steps)
        return Ending(first_free + steps, max(1, round(decay_steps)), seconds_left)

    def _measure(self, step: int, now: Moment) -> float | None:
        """Returns the seconds that a step takes, each time that a period ends and enough periods are known."""
        self._period_start = self._period_start or (step, now)
        first_step, began = self._period_start
        seconds = now.seconds_since(began)
        if step <= first_step or seconds <= self._budget.decay_seconds / _PERIODS_A_DECAY:
            return None
        self._step_seconds.append(seconds / (step - first_step))
        self._period_start = step, now
        if len(self._step_seconds) < _LEAST_PERIODS:
            return None
        return statistics.median(self._step_seconds)


@dataclass
class BudgetState:
    """What a checkpoint, or a coordinator's ledger, keeps of a run under --budget."""

    budget: Budget
    ending: Ending
    as_of: Moment | None = None  # when `ending.seconds_left` were left, on the machine that keeps this state
    step_before_decay: int | None = None  # once the decay has begun

    @classmethod
    def of_format_4(cls, settings: dict[str, Any]) -> "BudgetState | None":
        """Format 4 kept the end among the settings, as a time of day, and `steps` did not bound such a run."""
        if not settings.get("deadline"):
            return None
        ends_at, decay_seconds = settings["deadline"]
        seconds_left = ends_at - time.time()
        last_step, decay_steps = settings["ending"]
        ending = Ending(last_step, decay_steps, seconds_left)
        return cls(Budget(seconds_left, decay_seconds, longest=None), ending, Moment.now())

    def clock(self) -> BudgetClock:
        return BudgetClock(self.budget, self.ending.seconds_left, self.as_of)

    def follow(self, ending: Ending) -> None:
        if ending != self.ending:
            self.ending, self.as_of = ending, Moment.now()

    def ending_now(self) -> Ending:
        if self.ending.seconds_left is None:  # the run has yet to take a step
            return self.ending
        return self.ending._replace(seconds_left=self.clock().seconds_left(Moment.now()))
