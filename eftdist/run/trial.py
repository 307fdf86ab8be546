"""A few real steps on made-up rows, which measure this machine before `--budget` chooses a model and a length.

The steps run in ranks of their own, so they leave no trace in the run's memory, random numbers or folder.
"""

import math
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from eftdist.errors import Exit, Failure, Paused
from eftdist.launcher.placement import Placement
from eftdist.launcher.rank import Launch, Rank
from eftdist.launcher.supervisor import run_node
from eftdist.models.batch import Batch, MicroBatch
from eftdist.models.shapes import model_label
from eftdist.parallel.dense import Dense
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates, fitting, speed
from eftdist.run.startup import start_accelerator
from eftdist.units import show_count

_WARM_UP_STEPS = 2  # they compile, and record a CUDA graph
_LEAST_TIMED_STEPS = 3
_LEAST_TIMED_SECONDS = 2.0
_MOST_MICRO_BATCHES = 2  # in a step. More would take longer, and show nothing new


def _on_this_node(plan: Plan) -> Plan:
    """Returns a plan for this node alone, with the run's own micro-batch, offloading and compiling."""
    s = plan.settings
    rows = min(math.ceil(s.batch_size / plan.ranks), _MOST_MICRO_BATCHES * plan.micro_batch)
    # Between two turns, a node under `local` trains as under `dense`.
    exchange = s.exchange if EXCHANGES[s.exchange].synchronous else Dense.name
    alone = replace(plan, nodes=1, ranks=plan.local_ranks, micro_batch=min(plan.micro_batch, rows), shares=None)
    return alone.with_settings(
        batch_size=rows * plan.local_ranks, exchange=exchange, share=None, min_nodes=None, tracker=None
    )


def _made_up_batch(plan: Plan) -> Batch:
    s = plan.settings
    micro_batches = []
    for ids in torch.randint(plan.model.vocabulary, (plan.rows, s.seq_len)).split(plan.micro_batch):
        places = torch.arange(ids.numel()).view_as(ids)[:, :-1].flatten()
        micro_batches.append(MicroBatch(ids, places))
    return Batch(micro_batches, s.batch_size * s.seq_len, s.batch_size * (s.seq_len - 1))


def _time_steps(plan: Plan, result_file: Path, rank: Rank) -> Exit:
    s, world = plan.settings, rank.world
    world.connect(plan.machine.gpus)
    accelerator = start_accelerator(plan, separate_disks=False)
    dtype = torch.float32 if s.precision == "fp32" else torch.bfloat16
    model = plan.model.build(dtype, accelerator.device, s.seed)
    engine, batch = engine_class(s)(model, plan, world, accelerator), _made_up_batch(plan)

    seconds: list[float] = []
    timed: list[float] = []
    while len(timed) < _LEAST_TIMED_STEPS or sum(timed) < _LEAST_TIMED_SECONDS:
        if any(world.gather(rank.wants_pause())):
            return Exit.PAUSED
        began = time.perf_counter()
        engine.step(batch, s.lr).item()  # which waits for the device
        seconds.append(max(world.gather(time.perf_counter() - began)))  # so that all ranks stop at the same step
        timed = seconds[_WARM_UP_STEPS:]
    if world.rank == 0:
        result_file.write_text(str(statistics.median(timed)))
    return Exit.DONE


def _step_seconds(plan: Plan, reporter: Reporter) -> float:
    s = plan.settings
    placement = Placement(1, 0, plan.local_ranks, "127.0.0.1", 0)
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "seconds")
        work = partial(_time_steps, plan, result_file)
        launch = Launch(work, placement, plan.machine, s.join_timeout, s.rank_timeout, fitting.out_of_memory_hint(plan))
        reporter.close()
        status = run_node(launch, reporter)
        if status.code == Exit.PAUSED:
            raise Paused("stopped during the trial steps, before the run began")
        if status.code != Exit.DONE:
            raise Failure(f"the trial steps of {model_label(s.model)} failed: {status.message}")
        return float(result_file.read_text())


def measure_speed(plan: Plan, reporter: Reporter) -> float:
    """Returns this node's real speed over its estimated speed. A short run cannot spare the time."""
    s = plan.settings
    if (s.budget or 0) < estimates.LONG_BUDGET:
        return 1.0
    RunFolder(Path(s.out)).check_usable(s.resume)  # so that these are not refused only after the trial
    fitting.check_offload_dir(plan)
    trial = _on_this_node(plan)
    reporter.note(f"Timing a few steps of {model_label(s.model)} on made-up rows, {estimates.compiling(plan)}.")
    measured = _step_seconds(trial, reporter)
    speed_factor = speed.step_time([trial]).seconds / measured
    tokens_per_second = trial.settings.batch_size * s.seq_len / measured
    reporter.note(f"This node trained {show_count(tokens_per_second)} tokens/s, {speed_factor:.0%} of the estimate.")
    return speed_factor
