"""The training loop. One rank runs the same one as many."""

import math
import shutil
import time
from collections.abc import Callable

from eftdist.checkpoint.format import MODEL_FILES, PARTIAL
from eftdist.errors import Diverged, Exit, Failure
from eftdist.models.weights import write_model
from eftdist.storage import sync
from eftdist.train.diagnostics import layer_diagnostics, snapshot
from eftdist.train.evaluate import summed_loss
from eftdist.train.schedule import learning_rate
from eftdist.train.startup import Run
from eftdist.units import parse_duration

DIVERGED_AFTER = 20  # skipped steps in a row


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def train(run: Run, wants_pause: Callable[[], bool]) -> Exit:
    s, team, engine, recorder, saver = run.job.settings, run.team, run.engine, run.recorder, run.saver
    last, step, paused = min(s.steps, s.stop_at or s.steps), run.step, 0.0
    interval, saved_at = parse_duration(s.save_interval), time.monotonic()
    recorder.begin()
    for step, batch in run.batcher.steps(run.job.rows("train"), range(run.step + 1, last + 1), s.batch_size, s.seed):
        # Any rank may ask to pause or to save. The answer travels while the step runs.
        wishes = team.start_sum([wants_pause(), time.monotonic() - saved_at > interval and not saver.busy()])
        logs = step in (1, s.steps, *s.eval_at) or _due(step, s.log_every) or _due(step, s.eval_every)
        before = snapshot(engine) if logs and s.diagnostics else None

        lr = learning_rate(s, step)
        loss = engine.step(batch, lr)

        paused, overdue = wishes()
        leaves = bool(paused) or step == last
        saves = leaves or bool(overdue) or step in s.eval_at or _due(step, s.save_every)
        recorder.count(batch.tokens, engine.wire_bytes)
        if logs:
            record = recorder.measure(step, lr, loss, engine)
            record |= {"layers": layer_diagnostics(engine, before)} if before else {}
            if step in (s.steps, *s.eval_at) or _due(step, s.eval_every):
                record["val_loss"] = _validate(run)
            recorder.write(record)
            if step == s.steps and not math.isfinite(record["val_loss"]):
                _give_up(run, step, "the final validation loss is not finite")
        # Reading the count waits for the device, so not on every step.
        skipping = engine.skipped()[1] if logs or saves or _due(step, DIVERGED_AFTER) else 0
        if skipping >= min(DIVERGED_AFTER, max(2, s.steps // 2)):
            _give_up(run, step, f"the last {skipping} steps had a gradient that was not finite")
        saves = saves and (leaves or not skipping)  # a run in trouble must not push its good checkpoints out
        if (saves or not saver.busy()) and (trouble := saver.finish()):
            run.reporter.warn(trouble)
        if saves:
            saver.start(step, recorder.progress(), training_goes_on=not leaves)
            saved_at = time.monotonic()
        if leaves:
            break
    return _conclude(run, step, bool(paused))


def _validate(run: Run) -> float:
    rows = run.job.rows("validation")
    loss, targets = summed_loss(run.engine.loss, run.batcher, rows, run.reporter)
    return run.team.sum(loss)[0] / targets


def _give_up(run: Run, step: int, why: str) -> None:
    run.saver.finish()
    run.recorder.end("diverged", step, run.saver.timing)
    run.team.gather(None)
    s = run.job.settings
    raise Diverged(
        f"diverged at step {step:,}: {why}. Try a lower --lr, such as {s.lr / 3:.2g}, a longer --warmup or --clip 1. "
        f"Earlier checkpoints of {s.out} are kept, and --fork-from starts from one."
    )


def _conclude(run: Run, step: int, paused: bool) -> Exit:
    job, trouble = run.job, run.saver.finish()
    if step < job.settings.steps:
        if trouble:
            raise Failure(trouble)
        run.recorder.end("paused", step, run.saver.timing)
        run.reporter.note(f"Paused after step {step:,}. Add --resume to go on.")
        return Exit.PAUSED if paused else Exit.DONE
    if trouble:
        run.reporter.warn(trouble)  # the model alone may still fit
    weights = run.engine.weights()
    if run.lock and not job.folder.model.exists():
        draft = job.folder.model.with_suffix(PARTIAL)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        write_model(draft, weights, job.llama, job.store.folder)
        for name in MODEL_FILES:
            sync(draft / name)
        draft.rename(job.folder.model)
    run.recorder.end("done", step, run.saver.timing)
    run.reporter.note(f"Done. The model is in {job.folder.model}.")
    return Exit.DONE
