"""The DeepSpeed engine: our rules on ZeRO's shards, through Accelerate."""

import logging
import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor

from eftdist.checkpoint.format import shard_file
from eftdist.config.rule_files import load_rule, rule_settings
from eftdist.engines.plan import Plan
from eftdist.engines.sharded import Engine
from eftdist.exchange.sharded import judge
from eftdist.models.forward import reference_loss
from eftdist.optim import RuleOptimizer
from eftdist.optim.update import sum_of_squares
from eftdist.train.batches import Batch, MicroBatch

_TAG = "zero"


def import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # its calls, not ours
    if device.type == "cpu":
        # Or it spends most of a minute building a shared-memory all-reduce, which is wrong between nodes anyway.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def zero_plugin(plan: Plan, micro_batch: int, separate_disks: bool) -> Any:
    from accelerate import DeepSpeedPlugin

    s = plan.settings
    # With one sub-group, ZeRO calls step() once, on the rank's whole shard. Its buckets default to 2 GB each.
    bucket = min(plan.parameters, 2**26)
    zero = {"stage": s.zero_stage, "sub_group_size": 2**50, "reduce_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": math.ceil(plan.rows / micro_batch),
        "gradient_clipping": 0.0,  # _GuardedRule clips; DeepSpeed's own default is 1
        "bf16": {"enabled": s.precision == "bf16"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "checkpoint": {"use_node_local_storage": separate_disks},
    }
    return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)


class _GuardedRule(RuleOptimizer):
    """Takes the norm, clips and skips as our own engine does, so that the two engines are one mathematics."""

    clip: float | None
    counts: Tensor
    grad_norm: Tensor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        squares = torch.stack([sum_of_squares(grad) for grad in grads]).sum()
        dist.all_reduce(squares)
        self.grad_norm = squares.sqrt()
        finite, factor = judge(self.grad_norm, self.clip, self.counts)
        if finite:
            for grad in grads if self.clip else ():
                grad.mul_(factor)
            super().step()


class ZeroEngine(Engine):
    lockstep = True

    def __init__(self, model: Any, plan: Plan, micro_batch: int, accelerator: Any) -> None:
        s = plan.settings
        self._model, self.device, self._ranks = model, model.device, plan.ranks
        self._deepspeed = import_deepspeed(self.device)
        if s.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._rule = _GuardedRule(model.parameters(), load_rule(s.opt), s.lr, fused=s.compile, **rule_settings(s))
        self._rule.clip, self._rule.counts = s.clip, torch.zeros(3, dtype=torch.int64, device=self.device)
        frequencies = model.model.rotary_emb.inv_freq
        self._engine, _ = accelerator.prepare(model, self._rule)
        model.model.rotary_emb.inv_freq = frequencies  # DeepSpeed casts buffers too, and these need float32
        self.wire_bytes = plan.wire_bytes("dense", micro_batch)  # the least that ZeRO can send: it keeps no count

    def loss(self, batch: MicroBatch) -> Tensor:
        return reference_loss(self._engine, batch.to(self.device))

    def step(self, batch: Batch, lr: float) -> Tensor:
        total = torch.zeros((), device=self.device)
        for group in self._rule.param_groups:
            group["lr"] = lr
        for micro_batch in batch.micro_batches:
            loss = self.loss(micro_batch) / batch.targets
            self._engine.backward(loss * self._ranks, scale_wrt_gas=False)  # DeepSpeed averages over ranks; we sum
            self._engine.step()
            total += loss.detach()
        self.grad_norm = self._rule.grad_norm
        return total

    def skipped(self) -> tuple[int, int]:
        _, in_all, in_a_row = self._rule.counts.tolist()
        return in_all, in_a_row

    def weights(self) -> dict[str, Tensor]:
        weights = {}
        for name, param in self._model.named_parameters():
            with self._deepspeed.zero.GatheredParameters([param]):
                weights[name] = param.detach().to("cpu", copy=True)
        return weights

    def save(self, folder: Path) -> dict[str, Tensor]:
        self._engine.save_checkpoint(str(folder), _TAG, save_latest=False)
        return {"counts": self._rule.counts}

    def load(self, folder: Path, saved_ranks: list[int]) -> None:
        from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig, LossScaleProfile, LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        # DeepSpeed's files are pickles, which it opens unguarded. Allow nothing in them but data and these classes.
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        allowed = [LossScaler, LossScaleConfig, LossScaleProfile, ZeroStageEnum, fragment_address]
        with torch.serialization.safe_globals(allowed):
            self._engine.load_checkpoint(str(folder), _TAG)
        self._rule.counts.copy_(load_file(folder / shard_file(saved_ranks[0]))["counts"])
