"""The DeepSpeed engine: our optimizers on ZeRO's shards, through Accelerate."""

import logging
import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from safetensors.torch import load_file
from torch import Tensor

from eftdist.checkpoint.format import shard_file
from eftdist.checkpoint.resume import Checkpoint
from eftdist.config.exchanges import EXCHANGES
from eftdist.config.resolve import rule_settings
from eftdist.config.rule_files import load_rule
from eftdist.config.settings import AUTO, Settings, flag
from eftdist.engines.base import Backend, Sent
from eftdist.engines.plan import Plan
from eftdist.errors import BadInput, gist, require_package
from eftdist.launcher.world import World
from eftdist.models.batch import Batch, MicroBatch
from eftdist.models.forward import reference_loss
from eftdist.optim import RuleOptimizer
from eftdist.optim.update import clip_or_skip, sum_of_squares
from eftdist.parallel.base import Cost, others_share
from eftdist.reporter import Reporter

_BUCKET = 2**26  # elements; ZeRO's own default is 2 GB
# A shard element, during a step: its gradient in float32, and a float64 copy for each norm that ZeRO takes of it.
_STEP_BYTES = 4 + 8
_EAGER_UPDATE_BYTES = 32  # the update's temporaries, where it runs uncompiled on the whole shard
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


def _plugin(plan: Plan, separate_disks: bool) -> Any:
    from accelerate import DeepSpeedPlugin

    s = plan.settings
    # With one sub-group, ZeRO calls step() once, on the rank's whole shard.
    bucket = min(plan.model.parameters, _BUCKET)
    zero = {"stage": s.zero_stage, "sub_group_size": 2**50, "reduce_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": plan.passes,
        "gradient_clipping": 0.0,  # _GuardedRule clips; DeepSpeed's own default is 1
        "bf16": {"enabled": s.precision == "bf16"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "checkpoint": {"use_node_local_storage": separate_disks},
    }
    return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)


class _GuardedRule(RuleOptimizer):
    """Takes the norm, clips and skips as our own engine does, so that the two engines give one curve."""

    clip: float | None
    counts: Tensor
    grad_norm: Tensor

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        squares = torch.stack([sum_of_squares(grad) for grad in grads]).sum()
        dist.all_reduce(squares)
        self.grad_norm = squares.sqrt()
        finite, factor = clip_or_skip(self.grad_norm, self.clip, self.counts)
        if finite:
            for grad in grads if self.clip else ():
                grad.mul_(factor)
            super().step()


class ZeroEngine(Backend):
    compresses = False
    lockstep = True

    @classmethod
    def complete(cls, settings: Settings) -> Settings:
        rule = load_rule(settings.opt)
        refused = {
            f"--exchange {settings.exchange}": not EXCHANGES[settings.exchange].exact,
            f"--opt {settings.opt}": rule.gain or rule.matrix,
            "--share auto": settings.share == AUTO,
            "--precision bf16-pure": settings.precision == "bf16-pure",
        } | {flag(name): getattr(settings, name) for name in ("rest_lr", "rest_opt", "no_decay", "diagnostics")}
        for what in (what for what, asked in refused.items() if asked):
            raise BadInput(f"DeepSpeed's ZeRO cannot run {what}; --engine accelerate can")
        require_package("deepspeed", "--engine deepspeed")
        return replace(settings, zero_stage=settings.zero_stage or 1)

    @classmethod
    def describe(cls, settings: Settings) -> str:
        return f"ZeRO-{settings.zero_stage}"

    @classmethod
    def bound_to_ranks(cls, settings: Settings) -> str | None:
        return "DeepSpeed"

    @classmethod
    def cost(cls, plan: Plan) -> Cost:
        """The traffic is the least that ZeRO can send, since it keeps no count of its own."""
        sizes = plan.sizes
        state = 4 * (sizes.state_elements + sizes.parameters) / sizes.ranks
        gathers = 2 if plan.settings.zero_stage == 3 else 1  # for backward too
        sent = sizes.parameters * (sizes.grad_bytes + gathers * sizes.weight_bytes)
        buffers = 2 * min(sizes.parameters, _BUCKET) * sizes.grad_bytes
        return Cost(state, buffers, state, sent * others_share(sizes.ranks_per_node), sent * others_share(sizes.nodes))

    @classmethod
    def memory(cls, plan: Plan) -> dict[str, float]:
        cost, parameters, stage = cls.cost(plan), plan.model.parameters, plan.settings.zero_stage or 1
        return {
            "weights": parameters * plan.weight_bytes / (plan.ranks if stage == 3 else 1),
            "gradients": parameters * plan.grad_bytes / (plan.ranks if stage >= 2 else 1),
            "optimizer": cost.state,
            "update": parameters / plan.ranks * (_STEP_BYTES + (0 if plan.compiled else _EAGER_UPDATE_BYTES)),
            "exchange": cost.buffers,
            "activations": plan.activation_bytes(fast=False),
        }

    @classmethod
    def make_accelerator(cls, plan: Plan, separate_disks: bool, **options: Any) -> Any:
        import_deepspeed(torch.device(plan.device_type))
        if not plan.machine.gpus:
            PartialState(cpu=True)  # Accelerator(cpu=True) would ignore the plugin
        return Accelerator(deepspeed_plugin=_plugin(plan, separate_disks), **options)

    def __init__(
        self, model: Any, plan: Plan, world: World, accelerator: Any, reporter: Reporter, node_group: Any = None
    ) -> None:
        super().__init__(model, plan, world, accelerator, reporter, node_group)
        s, rule = plan.settings, load_rule(plan.settings.opt)
        if plan.machine.gpus and dist.get_backend() != "nccl":
            raise BadInput("DeepSpeed needs a GPU for each rank, and some ranks share one; --engine accelerate can")
        self._deepspeed = import_deepspeed(self.device)
        if s.activation_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._rule = _GuardedRule(model.parameters(), rule, s.lr, fused=plan.compiled, **rule_settings(s, rule))
        self._rule.clip, self._rule.counts = s.clip, torch.zeros(3, dtype=torch.int64, device=self.device)
        buffers = dict(model.named_buffers())
        self._engine, _ = accelerator.prepare(model, self._rule)
        for name, buffer in buffers.items():  # DeepSpeed casts them too, and rotary frequencies need float32
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        self._cost, self._steps = self.cost(plan), 0

    def loss(self, batch: MicroBatch) -> Tensor:
        return reference_loss(self._engine, batch.to(self.device))

    def train_step(self, batch: Batch, lr: float) -> Tensor:
        total = torch.zeros((), device=self.device)
        for group in self._rule.param_groups:
            group["lr"] = lr
        for micro_batch in batch.micro_batches:
            loss = self.loss(micro_batch) / batch.targets
            self._engine.backward(loss * self._world.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks; we sum
            self._engine.step()
            total += loss.detach()
        self.grad_norm, self._steps = self._rule.grad_norm, self._steps + 1
        return total

    def bytes_sent(self) -> Sent:
        between_nodes = self._cost.between_nodes / self._world.local_ranks
        return Sent(self._steps * round(self._cost.in_node), self._steps * round(between_nodes))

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
        failures: list[Exception] = []

        def guarded(write: Any) -> Any:
            """Records a failed write. Raising would leave the other ranks waiting at DeepSpeed's barriers."""

            def attempt(*arguments: Any, **options: Any) -> None:
                try:
                    write(*arguments, **options)
                except (OSError, RuntimeError) as error:  # torch.save raises the second for a full disk
                    failures.append(error)

            return attempt

        engine, writer = self._engine, self._engine.checkpoint_engine
        writes = [(writer, "save"), (writer, "makedirs"), (engine, "_copy_recovery_script")]
        with ExitStack() as patches:
            for owner, name in writes:
                patches.enter_context(patch.object(owner, name, guarded(getattr(owner, name))))
            engine.save_checkpoint(str(folder), _TAG, save_latest=False)
        if failures:
            raise OSError(gist(failures[0]))
        return {"counts": self._rule.counts}

    def load(self, saved: Checkpoint) -> None:
        if saved.ranks != self._world.size:
            raise ValueError(f"DeepSpeed goes on with the {saved.ranks} ranks that saved, not with {self._world.size}")
        from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig, LossScaleProfile, LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        # DeepSpeed's files are pickles, which it opens unguarded. Allow nothing in them but data and these classes.
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        allowed = [LossScaler, LossScaleConfig, LossScaleProfile, ZeroStageEnum, fragment_address]
        with torch.serialization.safe_globals(allowed):
            self._engine.load_checkpoint(str(saved.folder), _TAG)
        for group in self._rule.param_groups:  # DeepSpeed has restored the saved ones, which a branch may change
            group.update(rule_settings(self._settings, self._rule.rule_of(group)))
        for rank in saved.shards[:1]:
            self._rule.counts.copy_(load_file(saved.folder / shard_file(rank))["counts"])
