"""The training loop, which is the same on one rank and on many."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, Any, NoReturn

from eftdist.data.stream.position import DataPosition
from eftdist.errors import Diverged, Exit, Failure, gist
from eftdist.health import DIVERGED_AFTER, Loss, last_good_validation
from eftdist.launcher.rank import Rank
from eftdist.models.batch import Batch
from eftdist.rounds.budget import BudgetClock, Ending, Moment
from eftdist.rounds.events import Event, Requests
from eftdist.run.assembly import rank_state
from eftdist.run.batches import Batcher, predicted_bytes, summed_loss
from eftdist.run.checkpoint.format import saved_steps
from eftdist.run.checkpoint.saver import SavedStep, Saver
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import Settings
from eftdist.run.engines.base import Engine
from eftdist.run.feed import Feed
from eftdist.run.folder_state import note_wait
from eftdist.run.peers import Peers
from eftdist.run.recorder import Recorder
from eftdist.run.samples import write_samples
from eftdist.run.start import Start
from eftdist.run.waiting import StepOutcome, follow
from eftdist.units import parse_duration

_FORESEE_EVERY = 10  # steps


def train(trainer: "Trainer") -> Exit:
    """The only loop, and the only place that decides when to save."""
    engine, peers = trainer.engine, trainer.peers
    trainer.begin()
    leaves = False
    while trainer.step < trainer.last_step and not leaves and trainer.wait_for_rows():
        for step, batch in trainer.batches():
            lr, logs = trainer.schedule.rate(step) * peers.rate_factor, trainer.logs(step)
            trainer.recorder.before_step(logs)
            trainer.count(batch)
            peers.before_step(Requests(trainer.rank.wants_pause(), trainer.save_is_overdue()))
            with trainer.while_compiling():
                loss = engine.step(batch, lr)
            outcome = trainer.follow(peers.after_step(loss, batch.tokens, batch.targets))

            trainer.keep_time()
            if logs:
                trainer.record(trainer.recorder.measure(step, lr, loss))

            has_jumped = trainer.take_new_weights()
            trainer.report_data_place()
            leaves = outcome.pause or trainer.step >= trainer.last_step
            trainer.save_if_due(requested=outcome.save or has_jumped, leaves=leaves)
            if leaves or has_jumped:  # the batches that were read ahead are of other steps
                break
    return trainer.conclude(has_left=leaves)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class Trainer:
    """Holds one rank's engine, data, metrics and saver, and decides when to log, validate and save."""

    settings: Settings
    schedule: LrSchedule
    rank: Rank
    engine: Engine
    peers: Peers
    batcher: Batcher
    feed: Feed
    start: Start
    recorder: Recorder
    saver: Saver
    outcome: StepOutcome  # of the last step
    step: int  # the last that has been taken
    lock: IO[str] | None  # held by the rank that keeps the run's folder on its disk
    saved_at: float  # by time.monotonic
    saved_step: int  # the last whose save began. Unlike the saver's, it is the same on every rank at every moment
    clock: BudgetClock | None  # under --budget, unless a coordinator keeps the time
    will_compile: bool  # in its next step

    @property
    def last_step(self) -> int:
        return min(self.schedule.last_step, self.settings.stop_at or self.schedule.last_step)

    def begin(self) -> None:
        if self.peers.ending:  # a coordinator may have moved the end while this node was away
            self.schedule.follow(self.peers.ending, self.step)
        self.recorder.begin()
        if self.take_new_weights() and self.step < self.last_step:
            self.save_if_due(requested=True, leaves=False)  # so that this node's folder alone is enough to go on
        self.report_data_place()
        if self.start.is_fine_tuning and not self.step:  # what the trained weights are worth, to compare with
            self.recorder.add_validation(0, self.validate())

    def follow(self, events: Iterator[Event]) -> StepOutcome:
        self.outcome = follow(events, self.rank, self.settings.join_timeout, self._save_at_once, self._note_wait)
        self.recorder.discount(self.outcome.untrained)
        return self.outcome

    def _note_wait(self, reason: str | None) -> None:
        if self.lock:
            note_wait(self.recorder.folder, reason)

    def while_compiling(self) -> AbstractContextManager[None]:
        """A compiled run's first step takes minutes. No work is unsaved then, so a signal may end it at once."""
        will_compile, self.will_compile = self.will_compile, False
        return self.rank.interruptible() if will_compile else nullcontext()

    def keep_time(self) -> None:
        """Under --budget, follows the ending that the coordinator, or else the first rank, now foresees."""
        step, ending = self.step, self.peers.ending
        if not ending:
            return
        if self.clock and (step == 1 or _due(step, _FORESEE_EVERY)):
            own = self.clock.ending(ending, step, step, Moment.now())
            ending = self.peers.ending = Ending(*self.rank.world.gather(own)[0])
        self.schedule.follow(ending, step)

    def report_data_place(self) -> None:
        self.peers.report_data_place(self.step, lambda: self.feed.position(self.step).as_bytes())

    def take_new_weights(self) -> bool:
        """Moves on to the run's step, if this node has just caught up with it."""
        jump = self.outcome.new_weights
        if jump:
            self.step = jump.step
            self.feed.seek(jump.step, DataPosition.from_bytes(jump.data_place) if jump.data_place else None)
            self.recorder.jump_to(jump.step, jump.tokens)
        return bool(jump and jump.step)

    def count(self, batch: Batch) -> None:
        self.step += 1
        self.recorder.count(batch.tokens)

    @property
    def has_finished(self) -> bool:
        return self.step == self.schedule.last_step and not self.outcome.is_cut_short

    def wait_for_rows(self) -> bool:
        """Returns False if the run is asked to pause first. A long wait begins with a save."""
        waits = self.feed.load(self.step + 1, self.settings.steps)
        if follow(waits, self.rank, math.inf, self._save_at_once, self._note_wait).pause:
            self.outcome = StepOutcome(pause=True)
            return False
        self.recorder.note_wait_for_rows(self.feed.waited_seconds)
        return True

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """Yields those that the loaded windows hold."""
        steps = self.feed.loaded_steps(self.step + 1, self.last_step)
        return self.batcher.steps(self.feed.rows, steps, lambda: self.peers.split)

    def validates(self, step: int) -> bool:
        return step in (self.schedule.last_step, *self.schedule.milestones) or _due(step, self.settings.eval_every)

    def logs(self, step: int) -> bool:
        return step == 1 or _due(step, self.settings.log_every) or self.validates(step)

    def save_is_overdue(self) -> bool:
        overdue = time.monotonic() - self.saved_at > parse_duration(self.settings.save_interval)
        return overdue and not self.saver.busy()

    def _samples(self) -> dict[str, Any]:
        """Each node's first rank draws them alone, and no trouble with them ends the run."""
        if self.rank.world.local_rank or (model := self.engine.whole_model()) is None:
            return {}
        try:
            return {"samples": write_samples(model, self.feed.corpus, self.settings.seq_len, seed=self.step)}
        except Exception as error:  # an architecture's own code may raise anything
            self.rank.reporter.warn(f"cannot generate samples: {gist(error)}. Training goes on.")
            return {}

    @cached_property
    def _validation_bytes(self) -> list[int]:
        corpus = self.feed.corpus
        return [max(1, predicted_bytes(each.rows, corpus.tokenizer)) for each, _ in corpus.validation]

    def validate(self) -> dict[str, Any]:
        """Returns the keys for a line of metrics. Each figure is the mean of the validation sets, by their shares."""
        losses, mean, bits_per_byte = {}, 0.0, 0.0
        with self.peers.showing_result():
            samples = self._samples()  # first, so that the other ranks wait for it here and not in the next step
            for (each, share), size in zip(self.feed.corpus.validation, self._validation_bytes, strict=True):
                own_loss, targets = summed_loss(self.engine.loss, self.batcher, each.rows, self.rank.reporter)
                loss = losses[each.name] = self.rank.world.sum(own_loss)[0] / targets
                mean += share * loss
                bits_per_byte += share * loss * targets / math.log(2) / size
        line: dict[str, Any] = {"val_loss": mean, "val_bits_per_byte": bits_per_byte}
        if len(losses) > 1:
            line["val_loss_by_source"] = losses
        return line | samples

    def record(self, line: dict[str, Any]) -> None:
        step = line["step"]
        has_this_steps_weights = not (self.outcome.is_cut_short or self.outcome.new_weights)
        if self.validates(step) and has_this_steps_weights:
            line |= self.validate()
            self._watch_validation(step, line["val_loss"])
        self.recorder.write(line)
        if step == self.schedule.last_step and not math.isfinite(line.get("val_loss", 0)) and not self.peers.is_mended:
            self._give_up(step, "the final validation loss is not finite")

    def _watch_validation(self, step: int, loss: float) -> None:
        """Pruning would soon delete every checkpoint from before the model got worse, so keep the last of those."""
        before = self.recorder.validation_losses()
        good = last_good_validation([Loss(*each) for each in (before | {step: loss}).items()])
        self.saver.last_good_step = None if good == step else good
        if good in (None, step):
            return
        best = min(before.values())
        self.rank.reporter.warn(
            f"the validation loss is {loss:.3f} at step {step:,}, and was as low as {best:.3f}. The loss was last good "
            f"at step {good:,}, so the checkpoint nearest to that is kept, and --branch-from goes on from it."
        )

    def _save_at_once(self, keeps_for_good: bool) -> None:
        if self.step > self.saved_step:
            self.save_if_due(requested=True, leaves=False)
        if keeps_for_good:
            self.saver.finish()
            if self.lock and (saved := saved_steps(self.recorder.folder.checkpoints)):
                kept = self.recorder.folder.keep_for_good(saved[max(saved)])
                self.rank.reporter.note(f"This node's own checkpoint is kept in {kept}.")

    def save_if_due(self, *, requested: bool, leaves: bool) -> None:
        s, step = self.settings, self.step
        if leaves and not self.has_finished:
            self.peers.leave()  # before the save, which the other nodes need not wait for
        due = leaves or requested or step in self.schedule.milestones or _due(step, s.save_every)
        # Reading the count waits for the device, so not on every step.
        skipping = self.peers.skipped()[1] if due or self.logs(step) or _due(step, DIVERGED_AFTER) else 0
        if skipping >= min(DIVERGED_AFTER, max(2, s.steps // 2)) and not self.peers.is_mended:
            self._give_up(step, f"the last {skipping} steps had a gradient that was not finite")
        due = due and (leaves or not skipping)  # a run in trouble must not push its good checkpoints out
        if due or not self.saver.busy():
            if trouble := self.saver.finish():
                self.rank.reporter.warn(trouble)
            self.recorder.note_saved(self.saver.saved_step)
        if due and self.peers.can_save:
            self._save(step, training_goes_on=not leaves)

    def _save(self, step: int, *, training_goes_on: bool) -> None:
        notes = {"position": self.feed.position(step).as_json(), "origin": self.start.origin}
        notes |= self.peers.checkpoint_notes() | self.schedule.checkpoint_notes()
        self.saver.write_shard(step, partial(rank_state, self.engine, self.peers))
        with self.peers.showing_result():
            saved = SavedStep(step, self.recorder.progress(), notes)
            self.saver.start(saved, self.engine.weights(), timed=training_goes_on)
        self.saved_at, self.saved_step = time.monotonic(), step

    def _give_up(self, step: int, why: str) -> NoReturn:
        self.saver.finish()
        self.recorder.end("diverged", step, self.saver.timing)
        self.rank.world.gather(None)
        s = self.settings
        raise Diverged(
            f"diverged at step {step:,}: {why}. Try a lower --lr, such as {s.lr / 3:.2g}, a longer --warmup or "
            f"--clip 1. Earlier checkpoints of {s.out} are kept, and --branch-from goes on from one."
        )

    def conclude(self, has_left: bool) -> Exit:
        step, outcome = self.step, self.outcome
        self.feed.close()
        if not has_left and step > self.saved_step:  # it has caught up with the run's end, and took no step
            self.save_if_due(requested=True, leaves=True)
        trouble = self.saver.finish()
        self.recorder.note_saved(self.saver.saved_step)
        if not self.has_finished:
            self.peers.close()
            if trouble:
                raise Failure(trouble)
            self.recorder.end("paused", step, self.saver.timing)
            if outcome.is_stage_over:
                return Exit.NEXT_STAGE
            if outcome.gave_up:
                self.rank.world.gather(None)
                raise Failure(f"{outcome.gave_up}. No work is lost, and the same command goes on")
            way_back = "The same command goes on." if self.settings.resume else "Add --resume to go on."
            when = "after" if self.peers.can_save else "while catching up from"
            self.rank.reporter.note(f"Paused {when} step {step:,}. {way_back}")
            return Exit.PAUSED if outcome.pause else Exit.DONE
        if not self.rank.world.gather(step in self.recorder.validation_losses())[0]:
            self.recorder.add_validation(step, self.validate())
        if trouble:
            self.rank.reporter.warn(trouble)  # the model alone may still fit
        self._write_result()
        self.recorder.end("done", step, self.saver.timing)
        self.rank.reporter.note(f"Done. The model is in {self.recorder.folder.model}.")
        self.follow(self.peers.finish())
        self.peers.close()
        return Exit.DONE

    def _write_result(self) -> None:
        try:
            with self.peers.showing_result():
                self.saver.write_result(self.engine.weights())
        except OSError as error:
            raise Failure(
                f"cannot write the model to {self.recorder.folder.model}: {error.strerror or gist(error)}. "
                "Once there is room, --resume writes the model."
            ) from error
