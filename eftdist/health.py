"""Says how a run is going. `assess` is a pure function, which a project and a run's folder both call.

Single losses are noisy, so they are judged in windows of several rounds' losses, each by its median. The latest windows
are compared with the best level that the stage has held. docs/watching.md gives the rules in words.
"""

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from eftdist.units import show_duration

State = Literal["improving", "worsening", "diverged", "stalled", "waiting", "done"]

# A window has at least this many losses, and spans at least a round and this many steps.
_WINDOW_LOSSES, _WINDOW_STEPS = 4, 25
# Large models take longer to get over a spike, so a window grows with the run, up to a limit.
_WINDOWS_IN_A_RUN, _LONGEST_WINDOW_STEPS = 300, 300
_WINDOWS_OF_PATIENCE = 3  # a rise that is over sooner is a spike
_RECOVERY = 1 / 3  # the share of a rise that must be gone for the loss to count as coming down again
_HOPELESS = 3  # times the best loss. Above that, coming down is no reason to wait
_MOST_LOSSES = 1000  # this many of the latest losses are all used, and about as many of the earlier ones
_SAME_VALIDATION = 1.02  # a validation loss within this factor of another is no worse
_MEMORIZING = 1.05  # the factor by which the validation loss must exceed its best to be called rising

_GOOD_VALIDATION = 1.25  # times the best validation loss so far
DIVERGED_AFTER = 20  # steps in a row whose gradient was not finite

_STALL_SECONDS = 60.0  # the least time without a step that counts as a stall, since validating and saving take time
_STALL_FACTOR = 5  # times the usual time between two reports of progress
_START_SECONDS = 900.0  # that a start may take, with compiling


class Loss(NamedTuple):
    step: int
    value: float  # NaN or infinite where the loss was not finite


class Reason(NamedTuple):
    """Both parts are whole sentences."""

    cause: str
    advice: str = ""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a run's current stage. Times are durations, since machines' clocks differ."""

    step: int = 0
    losses: Sequence[Loss] = ()  # the training losses of this stage, by rising step, at any spacing
    validations: Sequence[Loss] = ()  # likewise
    start_loss: Loss | None = None  # the smoothed loss where the stage began, if its parent had the same data
    warmup_end: int = 0  # the last step of the stage's warm-up
    round_steps: int = 1
    is_project: bool = False  # the owner has `eftdist change`; other runs are mended by a branch

    is_finished: bool = False
    gave_up: str | None = None  # why the run, or its nodes, stopped as diverged: "the last 20 steps had ..."
    waiting: Reason | None = None  # why no step can be taken, where that is by design: a pause, or too few nodes
    stuck: Reason | None = None  # why no step is taken, where one should be: a silent node, or a killed process
    is_starting: bool = False  # the nodes are loading or compiling, and have taken no step yet
    idle_seconds: float | None = None  # since the last step that is known of, or else since the start
    usual_idle_seconds: float = 0.0  # between two reports of progress
    slow: Reason | None = None  # what to blame if `idle_seconds` is far more than usual


@dataclass(frozen=True)
class Health:
    state: State
    summary: str  # a few words with no full stop, for somebody who does not know what a loss is
    cause: str
    advice: str = ""  # what to do, if anything
    since_step: int | None = None  # the last step before the trouble or the wait began
    idle_seconds: float | None = None  # for how long a stalled or waiting run has taken no step
    should_go_back: bool = False  # the run has diverged or stays far worse than its best; `since_step` was still good


class _Window(NamedTuple):
    first_step: int
    last_step: int
    loss: float  # the median, which is infinite if half of the losses were not finite


class _Margin(NamedTuple):
    """A loss is above a level if it exceeds the level by the largest of these three."""

    share: float  # of the level
    nats: float
    deviations: float  # of a single loss

    def above(self, level: float, noise: float) -> float:
        noise_share = min(self.deviations * noise, 0.9)  # however noisy the losses are, doubling counts
        return level + max(self.share * level, self.nats, noise_share * level)


_WORSE = _Margin(0.05, 0.05, 2)
_FAR_WORSE = _Margin(0.25, 0.5, 4)
_WORSE_AFTER_WARMUP = _Margin(0.25, 0.3, 2.5)
_FAR_WORSE_AFTER_WARMUP = _Margin(0.5, 1.0, 4)


class _Level(NamedTuple):
    """A loss that the stage has had, with the losses that would be worse and far worse."""

    step: int
    loss: float
    worse: float
    far_worse: float


def _infinite_if_nan(value: float) -> float:
    return value if math.isfinite(value) else math.inf


def _thinned(losses: Sequence[Loss]) -> list[Loss]:
    """Bounds the work on a month's losses."""
    earlier = max(0, len(losses) - _MOST_LOSSES)
    stride = earlier // _MOST_LOSSES + 1
    return [Loss(step, _infinite_if_nan(value)) for step, value in (*losses[:earlier:stride], *losses[earlier:])]


def _windows(losses: list[Loss], round_steps: int) -> list[_Window]:
    """Cuts the losses into windows, from the newest loss backward. The oldest few may be left over."""
    grown_steps = min(losses[-1].step // _WINDOWS_IN_A_RUN, _LONGEST_WINDOW_STEPS)
    least_steps = max(_WINDOW_STEPS, round_steps, grown_steps)
    windows, end = [], len(losses)
    for start in range(len(losses) - 1, 0, -1):
        steps = losses[end - 1].step - losses[start - 1].step
        if end - start >= _WINDOW_LOSSES and steps >= least_steps:
            median = statistics.median(loss.value for loss in losses[start:end])
            windows.append(_Window(losses[start].step, losses[end - 1].step, median))
            end = start
    return windows[::-1]


def _noise(losses: list[Loss]) -> float:
    """Estimates a single loss's standard deviation, as a share of the loss, in a way that ignores trends and spikes."""
    values = [loss.value for loss in losses if 0 < loss.value < math.inf]
    jumps = [abs(math.log(after) - math.log(before)) for before, after in pairwise(values)]
    # The median difference between two normal samples is 0.95 standard deviations.
    return statistics.median(jumps) / 0.95 if jumps else 0.0


def _level(step: int, loss: float, noise: float, *, is_early: bool) -> _Level:
    """A rising learning rate lifts a healthy run's loss too, so a loss from before the peak rate has wider margins."""
    if is_early:
        return _Level(step, loss, _WORSE_AFTER_WARMUP.above(loss, noise), _FAR_WORSE_AFTER_WARMUP.above(loss, noise))
    return _Level(step, loss, _WORSE.above(loss, noise), _FAR_WORSE.above(loss, noise))


def _levels(facts: Facts, losses: list[Loss], windows: list[_Window]) -> list[_Level]:
    """Lists the finite losses that the stage began with, and those that it has held for several windows."""
    noise = _noise(losses)
    levels = [_level(*first, noise, is_early=True) for first in (facts.start_loss, losses[0]) if first]
    for end in range(_WINDOWS_OF_PATIENCE, len(windows) + 1):
        held = windows[end - _WINDOWS_OF_PATIENCE : end]
        middle = sorted(held, key=lambda window: window.loss)[len(held) // 2]
        levels.append(_level(middle.last_step, middle.loss, noise, is_early=middle.first_step <= facts.warmup_end))
    levels = [level for level in levels if level.loss < math.inf]
    return _without_easier_data(levels, windows, facts.validations, noise)


def _without_easier_data(
    levels: list[_Level], windows: list[_Window], validations: Sequence[Loss], noise: float
) -> list[_Level]:
    """Where a sound run's training loss has risen and its validation loss has not, the rows have become harder and the
    model no worse. The levels from before are then no measure of the present, and are left out."""
    ends = [window.last_step for window in windows]

    def training_loss_before(step: int) -> float:
        return windows[max(0, bisect.bisect_right(ends, step) - 1)].loss

    for before, after in pairwise(validations):
        earlier, later = training_loss_before(before.step), training_loss_before(after.step)
        if not (_WORSE.above(earlier, noise) < later < math.inf and after.value <= _SAME_VALIDATION * before.value):
            continue
        if all(earlier <= level.worse for level in levels if level.step <= before.step):
            kept = [level for level in levels if level.step > after.step]
            levels = [_level(after.step, later, noise, is_early=False), *kept]
    return levels


def _show(loss: float) -> str:
    if loss < 100:
        return f"{loss:.2f}"
    return f"{loss:,.0f}" if loss < 1e9 else "over a billion"


def _how_to_go_back(facts: Facts, step: int) -> str:
    if facts.is_project:
        return f"The owner can go back with `eftdist change OWNER --from-step {step}` and a lower --lr."
    return f"Go on from a checkpoint of step {step:,} or before, with --branch-from and a lower --lr."


def _diverged(facts: Facts, cause: str, good_step: int) -> Health:
    advice = _how_to_go_back(facts, good_step)
    return Health("diverged", "Training has broken down", cause, advice, good_step, should_go_back=True)


def _rise(facts: Facts, windows: list[_Window], levels: list[_Level]) -> Health | None:
    """Judges a training loss that is above the stage's best. Returns None if the latest window is not."""
    worse, far_worse = min(level.worse for level in levels), min(level.far_worse for level in levels)
    best = min(levels, key=lambda level: level.loss)
    latest, now = windows[-_WINDOWS_OF_PATIENCE:], windows[-1].loss
    if now <= worse:
        return None
    good_step = max([levels[0].step, *(window.first_step for window in windows if window.loss <= worse)])
    if facts.validations:  # windows are coarse, and the weights that validated best are surely good
        best_validation = min(facts.validations, key=lambda each: _infinite_if_nan(each.value))
        if best_validation.value <= far_worse and len(facts.validations) > 1:
            good_step = max(good_step, best_validation.step)
    change = f"{_show(now)}, from {_show(best.loss)} at step {best.step:,}"
    rise = f"The model makes more errors: its loss has risen to {change}."

    def stays_above(limit: float) -> bool:
        return len(latest) == _WINDOWS_OF_PATIENCE and all(window.loss > limit for window in latest)

    if now == math.inf:
        cause = "The loss is no longer a finite number."
        if facts.is_finished or stays_above(far_worse):
            return _diverged(facts, cause, good_step)
        return Health("worsening", "Getting worse", cause, "A few such steps are skipped and do no harm.", good_step)
    if now > far_worse and facts.is_finished:
        return replace(_diverged(facts, rise, good_step), summary="Finished, but the model is spoilt")
    peak = max(window.loss for window in latest)
    is_recovering = now - best.loss < (1 - _RECOVERY) * (peak - best.loss) and now < _HOPELESS * best.loss
    if stays_above(far_worse) and not is_recovering:
        advice = _how_to_go_back(facts, good_step)
        return Health("worsening", "Far worse than before", rise, advice, good_step, should_go_back=True)
    if now > far_worse:
        return Health("worsening", "Getting worse", rise, "Wait a little: a spike often passes by itself.", good_step)
    if stays_above(worse):
        return Health("worsening", "Worse than before", rise, "If the loss stays up, lower --lr.", good_step)
    return None


def _memorizing(facts: Facts) -> Health | None:
    """Notices a validation loss that rises though the training loss does not. Going back would only repeat that."""
    settled = [each for each in facts.validations if each.step > facts.warmup_end and math.isfinite(each.value)]
    if len(settled) < 3:
        return None
    best = min(settled, key=lambda each: each.value)
    if any(each.value <= _MEMORIZING * best.value for each in settled[-2:]):
        return None
    cause = (
        f"On text that the model does not train on, the loss has risen to {_show(settled[-1].value)}, from "
        f"{_show(best.value)} at step {best.step:,}."
    )
    advice = "The model may be learning its training text by heart. Give it more data, or use an earlier step."
    return Health("worsening", "Getting worse", cause, advice, best.step)


def _progress(windows: list[_Window]) -> Health:
    """Describes a run that is in no trouble, by comparing the present with the middle of the stage."""
    if len(windows) < 2:
        return Health("improving", "Training", "Too few losses have been reported to say how the model is doing.")
    earlier, now = windows[(len(windows) - 1) // 2], windows[-1].loss
    if round(now, 2) < round(earlier.loss, 2) < math.inf:
        change = f"{_show(now)}, from {_show(earlier.loss)} at step {earlier.last_step:,}"
        cause = f"The model makes fewer errors: its loss has fallen to {change}."
        return Health("improving", "Going well", cause)
    return Health("improving", "Holding steady", f"The loss is about {_show(now)}, and has not fallen lately.")


def _trend(facts: Facts) -> Health:
    """Judges the losses alone."""
    losses = _thinned(facts.losses)
    windows = _windows(losses, facts.round_steps) if losses else []
    if facts.is_finished and len(losses) > 1 and not windows:  # a very short run is judged by its second half
        second_half = losses[len(losses) // 2 :]
        windows = [_Window(second_half[0].step, losses[-1].step, statistics.median(x.value for x in second_half))]
    if not windows:
        return _progress(windows)
    levels = _levels(facts, losses, windows)
    if not levels and windows[-1].loss == math.inf:
        return _diverged(facts, "The loss is not a finite number.", max(0, losses[0].step - 1))
    rise = _rise(facts, windows, levels) if levels else None
    return rise or _memorizing(facts) or _progress(windows)


def _standstill(facts: Facts) -> Health | None:
    """Returns None while steps are being taken, or are about to be."""
    idle = facts.idle_seconds
    patience = _START_SECONDS if facts.is_starting else max(_STALL_SECONDS, _STALL_FACTOR * facts.usual_idle_seconds)
    for_how_long = "" if idle is None else f"No step for {show_duration(idle)}. "
    if facts.waiting:
        return Health("waiting", "Waiting", for_how_long + facts.waiting.cause, facts.waiting.advice, facts.step, idle)
    reason = facts.stuck
    if not reason and idle is not None and idle > patience:
        reason = facts.slow or Reason("The cause is not known.")
    if reason:
        return Health("stalled", "Standing still", for_how_long + reason.cause, reason.advice, facts.step, idle)
    return None


def _last_good_step(facts: Facts, trend: Health) -> int:
    """For a run that has given up, perhaps too suddenly for any window to show it."""
    if trend.since_step is not None:
        return trend.since_step
    firsts = [each for each in (facts.start_loss, *facts.losses[:1]) if each and math.isfinite(each.value)]
    if not firsts:
        return facts.losses[0].step - 1 if facts.losses else facts.step
    limit, good_step = _FAR_WORSE.above(firsts[0].value, 0.0), firsts[0].step
    for step, value in _thinned(facts.losses):
        if value <= limit:
            good_step = step
    return good_step


def assess(facts: Facts) -> Health:
    """Damage to the model comes first, since it outlasts any wait. Then come the end, a standstill, and the trend."""
    trend = _trend(facts)
    if facts.gave_up:
        return _diverged(facts, f"Training stopped because {facts.gave_up}.", _last_good_step(facts, trend))
    if trend.state == "diverged":
        return trend
    if facts.is_finished and trend.state == "worsening":
        return Health("done", "Finished, but past its best", trend.cause, since_step=trend.since_step)
    if facts.is_finished:
        return Health("done", "Finished", "The model is ready.")
    standstill = _standstill(facts)
    if standstill and trend.should_go_back:
        return replace(trend, cause=f"{trend.cause} {standstill.cause}", idle_seconds=standstill.idle_seconds)
    if standstill:
        return standstill
    if facts.is_starting and trend.state == "improving":
        return Health("improving", "Starting", "The model and the data are being loaded.")
    return trend


def last_good_validation(validations: Sequence[Loss]) -> int | None:
    """Returns the last step whose validation loss was not far worse than the best."""
    best = min((each.value for each in validations if math.isfinite(each.value)), default=math.inf)
    return max((each.step for each in validations if each.value <= _GOOD_VALIDATION * best < math.inf), default=None)


def smoothed_loss(losses: Sequence[Loss]) -> Loss | None:
    """Returns the median of the last few losses, as the `start_loss` of a stage that goes on from there."""
    last = [_infinite_if_nan(loss.value) for loss in losses[-2 * _WINDOW_LOSSES :]]
    return Loss(losses[-1].step, statistics.median(last)) if last else None
