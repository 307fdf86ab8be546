"""The peers of `slow_link`: DDP with the bf16 hook, DDP with PowerSGD, and DeepSpeed ZeRO-1, each with AdamW.

They train the same model on the same rows, through the same forward pass, so that only exchange and optimizer differ.
"""

import json
import os
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from eftdist.models.batch import MicroBatch
from eftdist.reporter import Reporter
from eftdist.run.batches import Batcher, summed_loss
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.engines.zero import import_deepspeed
from eftdist.run.job import Job
from eftdist.tools.experiments import network


class Loss(torch.nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.model.build(torch.float32, torch.device("cpu"), job.settings.seed)
        self.loss = job.model.loss(self.model, compiled=job.settings.compile, recompute=False)

    def forward(self, ids: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return self.loss(MicroBatch(ids, places))


def _stepper(module: Loss, optimizer: torch.optim.Optimizer, peer: str, rows: int) -> Any:
    if peer == "zero1":
        config = {"train_batch_size": rows, "bf16": {"enabled": True}, "gradient_clipping": 0.0}
        config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 2**20}
        frequencies = module.model.model.rotary_emb.inv_freq
        engine, *_ = import_deepspeed(torch.device("cpu")).initialize(model=module, optimizer=optimizer, config=config)
        module.model.model.rotary_emb.inv_freq = frequencies
        return engine, lambda loss: (engine.backward(loss), engine.step())
    size = sum(param.nbytes for param in module.parameters()) / 2**20
    # Small buckets let DDP overlap as much as we do. PowerSGD's chained all-reduces need a single one on gloo.
    cap = size / 8 if peer == "ddp" else size + 1
    torch._dynamo.config.optimize_ddp = False  # each block is a graph of its own already
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 lacks the argument's new name
        ddp = torch.nn.parallel.DistributedDataParallel(module, bucket_cap_mb=cap, broadcast_buffers=False)
    if peer == "ddp":
        # Under its own name torch refuses this hook without NCCL.
        ddp.register_comm_hook(None, lambda state, bucket: default_hooks.bf16_compress_hook(state, bucket))
    else:
        rank = int(peer.removeprefix("powersgd"))
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def train(job: Job, peer: str, rank: int, namespace: str, address: str, out: Path) -> None:
    """Trains as one of two ranks. Rank 0 writes lines like those of metrics.jsonl."""
    network.enter(namespace)
    os.environ.update(GLOO_SOCKET_IFNAME="wire", RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2")
    torch.set_num_threads(max(1, job.machine.cores // 2))
    dist.init_process_group("gloo", f"tcp://{address}:29500", rank=rank, world_size=2)
    s, records, seconds = job.settings, [], 0.0
    module = Loss(job)
    optimizer = torch.optim.AdamW(module.parameters(), s.lr, weight_decay=s.weight_decay or 0, fused=True)
    forward, update = _stepper(module, optimizer, peer, s.batch_size)
    batcher, clock = Batcher(rank, 2, s.batch_size // 2, pin=False), time.perf_counter()
    for step, batch in batcher.steps(job.corpus.stream().rows_at_once, range(1, s.steps + 1)):
        optimizer.param_groups[0]["lr"] = LrSchedule(s).rate(step)
        [micro_batch] = batch.micro_batches
        update(forward(micro_batch.ids, micro_batch.places) * 2 / batch.targets)
        validates = step == s.steps or (s.eval_every and step % s.eval_every == 0)
        if step == 1 or validates or step % s.log_every == 0:
            seconds += time.perf_counter() - clock
            records.append({"step": step, "seconds": seconds})
            if validates:
                loss, targets = summed_loss(module.loss, batcher, job.corpus.validation[0][0].rows, Reporter())
                dist.all_reduce(total := torch.tensor(loss))
                records[-1]["val_loss"] = total.item() / targets
            clock = time.perf_counter()
    if rank == 0:
        out.write_text(json.dumps(records))
    dist.barrier()
    os._exit(0)
