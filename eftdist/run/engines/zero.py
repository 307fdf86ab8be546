"""The DeepSpeed engine: our optimizers on ZeRO's shards, through Accelerate."""

import logging
import os
import time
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

from eftdist.errors import BadInput, gist, require_package
from eftdist.launcher.world import World
from eftdist.models.batch import Batch, MicroBatch
from eftdist.models.forward import reference_loss
from eftdist.optim import RuleOptimizer
from eftdist.optim.fusion import fused
from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, clip_or_skip, sum_of_squares, update
from eftdist.parallel.base import Cost, others_share
from eftdist.parallel.groups import Group
from eftdist.parallel.offload import pin
from eftdist.rounds.costs import Local
from eftdist.rounds.weights import LocalWeights, PlainWeights
from eftdist.run.checkpoint.format import shard_file
from eftdist.run.checkpoint.resume import Checkpoint
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.resolve import rule_settings
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.settings import AUTO, Settings, flag
from eftdist.run.engines.base import TURN_BYTES, UPDATE_BYTES, Engine, Footprint, Sent
from eftdist.run.node_plan import Plan

_BUCKET = 2**26  # elements; ZeRO's own default is 2 GB
_CHUNK = 2**22  # elements that are updated at once, which bounds the temporaries
# A shard element, during a step: its gradient in float32, and a float64 copy for each norm that ZeRO takes of it.
_STEP_BYTES = 4 + 8
_LIVE_PARAMETERS = 10**9  # the most that ZeRO-3 keeps gathered, by its own default
_TAG = "zero"
_NEEDS_NODES = (
    "with --engine deepspeed, --exchange local shards the model within each node and sends signs between nodes. So it "
    "needs several --nodes or an --invite, and eftdist's own launcher. On one machine, use --exchange dense."
)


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
    zero: dict[str, Any] = {"stage": s.zero_stage, "sub_group_size": 2**50, "reduce_bucket_size": bucket}
    if plan.offloads("optimizer"):
        # DeepSpeed fails where the system refuses to pin its float32 shard and gradient, so try as much first.
        can_pin = plan.machine.gpus and pin(torch.empty(2 * plan.model.parameters // plan.local_ranks))
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": bool(can_pin)}
    config = {
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": 2,  # it only matters that this is above 1: step marks the last micro-batch
        "gradient_clipping": 0.0,  # _GuardedRule clips; DeepSpeed's own default is 1
        "bf16": {"enabled": s.precision == "bf16"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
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
        squares = torch.stack([sum_of_squares(part) for grad in grads for part in grad.split(_CHUNK)]).sum()
        squares = squares.to(self.counts.device)  # an offloaded gradient is on the host, where NCCL cannot reach it
        dist.all_reduce(squares)
        self.grad_norm = squares.sqrt()
        finite, factor = clip_or_skip(self.grad_norm, self.clip, self.counts)
        if finite:
            for grad in grads if self.clip else ():
                grad.mul_(factor.to(grad.device))
            super().step()

    def _update(self, param: Tensor, rule: Rule, h: Hyper, step: Step, fuse: bool) -> None:
        """`param` is the rank's whole shard, flat and in float32."""
        assert param.grad is not None
        kernel = fused(update, rule) if fuse else update
        tensors = [param, param.grad, *(self.state[param][name] for name in rule.state)]
        for w, g, *state in zip(*(x.split(_CHUNK) for x in tensors), strict=True):
            kernel(rule, h, w, g, state, step)


class _ZeroWeights(PlainWeights):
    """ZeRO's float32 master weights, wherever it keeps them."""

    saved_by_optimizer = True

    def numel(self, param: Any) -> int:
        return getattr(param, "ds_numel", param.numel())

    def gather(self, param: Any) -> Tensor:
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(param)

    def assign(self, param: Any, flat: Tensor) -> None:
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_set_full_fp32_param

        safe_set_full_fp32_param(param, flat)
        with GatheredParameters([param], modifier_rank=0):  # the model's own copy does not follow until the next step
            param.detach().copy_(flat.view(param.shape))
        if hasattr(param, "ds_tensor"):  # a small parameter stays gathered, and so its partition is left as it was
            size = param.ds_tensor.numel()
            own = flat[dist.get_rank() * size :][:size]
            param.ds_tensor[: len(own)] = own


class ZeroEngine(Engine):
    compresses = False
    lockstep = True
    times_its_waits = False

    @classmethod
    def complete(cls, settings: Settings) -> Settings:
        rule = load_rule(settings.opt)
        kind = EXCHANGES[settings.exchange]
        if rule.matrix:
            raise BadInput(
                f"--opt {settings.opt} needs whole matrices, and DeepSpeed's ZeRO cuts them up. Leave out --engine: "
                "the default one shards its state too, and offloads it where need be. For a model that still does not "
                "fit, use DeepSpeed with --opt eftom or --opt adamw."
            )
        refused = {
            f"--exchange {settings.exchange}": kind.synchronous and not kind.exact,
            f"--opt {settings.opt}": rule.gain or rule.row_state,
            "--share auto": kind.synchronous and settings.share == AUTO,
            "--precision bf16-pure": settings.precision == "bf16-pure",
        } | {
            flag(name): getattr(settings, name)
            for name in ("rest_lr", "rest_opt", "lr_factors", "no_decay", "diagnostics")
        }
        for what in (what for what, asked in refused.items() if asked):
            raise BadInput(f"DeepSpeed's ZeRO cannot run {what}; --engine accelerate can")
        if not kind.synchronous and (settings.nodes or 1) == 1 and not settings.invite:
            raise BadInput(_NEEDS_NODES)
        require_package("deepspeed", "--engine deepspeed")
        return replace(settings, zero_stage=settings.zero_stage or 1)

    @classmethod
    def describe(cls, settings: Settings) -> str:
        outside = "" if EXCHANGES[settings.exchange].synchronous else f" within {settings.exchange}"
        return f"ZeRO-{settings.zero_stage}{outside}"

    @classmethod
    def bound_to_ranks(cls, settings: Settings) -> str | None:
        return "DeepSpeed"

    @classmethod
    def cost(cls, plan: Plan) -> Cost:
        """The traffic is the least that ZeRO can send, since it keeps no count of its own."""
        synchronous, stage = EXCHANGES[plan.settings.exchange].synchronous, plan.settings.zero_stage or 1
        sizes = plan.sizes if synchronous else plan.sizes.of_one_node()
        state = 4 * (sizes.state_elements + sizes.parameters) / sizes.ranks
        # What a rank does not keep whole, it exchanges for each micro-batch: weights in forward and again in backward.
        reduces, gathers = plan.passes if stage >= 2 else 1, 2 * plan.passes if stage == 3 else 1
        sent = sizes.parameters * (reduces + gathers) * sizes.weight_bytes
        buffers = 2 * min(sizes.parameters, _BUCKET) * sizes.weight_bytes
        cost = Cost(state, buffers, state, sent * others_share(sizes.ranks_per_node), sent * others_share(sizes.nodes))
        return cost if synchronous else Local.around(cost, plan.sizes, saves_own_weights=False)

    @classmethod
    def footprint(cls, plan: Plan) -> Footprint:
        """The sizes are read from DeepSpeed's source."""
        cost, model, width, stage = cls.cost(plan), plan.model, plan.weight_bytes, plan.settings.zero_stage or 1
        ranks = (plan.sizes.of_one_node() if cost.outer else plan.sizes).ranks
        whole, shard, offloads = model.parameters, model.parameters / ranks, bool(plan.offloads("optimizer"))
        resident = {
            "weights": width * (shard + min(whole, _LIVE_PARAMETERS) if stage == 3 else whole),
            "gradients": width * (whole if stage == 1 else 0 if offloads else shard),
            "optimizer": 0 if offloads else cost.state,
            "exchange": cost.buffers,
        }
        largest = model.vocabulary * model.hidden_size  # a turn gathers it, pads it, and steps this rank's part
        passing = {
            "activations": plan.activation_bytes(fast=False),
            "update": 0 if offloads else shard * _STEP_BYTES + min(shard, _CHUNK) * UPDATE_BYTES,
            "turn": largest * (8 + TURN_BYTES / ranks) * bool(cost.outer),
            "whole model, at the start": width * whole - resident["weights"],
        }
        # A save copies a shard of the state to the host. Under ZeRO-3, one rank of a node gathers the model there.
        saving = 4 * shard * (not offloads) * bool(plan.machine.gpus) + (stage == 3) * width * whole / plan.local_ranks
        if not offloads:
            return Footprint(resident, passing, host=saving)
        # The host holds the gradient in float32 and as it accumulates, which each micro-batch fetches and puts back.
        host = cost.state + shard * (4 + 2 * width) + saving
        return Footprint(resident, passing, 0, host, shard * (2 * width * plan.passes + 4 + width), shard)

    @classmethod
    def make_accelerator(cls, plan: Plan, separate_disks: bool, **options: Any) -> Any:
        import_deepspeed(torch.device(plan.device_type))
        if not plan.machine.gpus:
            PartialState(cpu=True)  # Accelerator(cpu=True) would ignore the plugin
        return Accelerator(deepspeed_plugin=_plugin(plan, separate_disks), **options)

    def __init__(self, model: Any, plan: Plan, world: World, accelerator: Any, node_group: Any = None) -> None:
        super().__init__(model, plan, world, accelerator, node_group)
        s, rule = plan.settings, load_rule(plan.settings.opt)
        if plan.machine.gpus and dist.get_backend() != "nccl":
            raise BadInput("DeepSpeed needs a GPU for each rank, and some ranks share one; --engine accelerate can")
        if node_group and dist.get_world_size(node_group) < world.size:
            raise BadInput(_NEEDS_NODES)
        self._deepspeed = import_deepspeed(self.device)
        if plan.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._rule = _GuardedRule(model.parameters(), rule, s.lr, fused=plan.compiled, **rule_settings(s, rule))
        self._rule.clip, self._rule.counts = s.clip, torch.zeros(3, dtype=torch.int64, device=self.device)
        buffers = dict(model.named_buffers())
        self._engine, _ = accelerator.prepare(model, self._rule)
        for name, buffer in buffers.items():  # DeepSpeed casts them too, and rotary frequencies need float32
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        self._cost, self._steps = self.cost(plan), 0
        self._ranks_per_node = plan.sizes.ranks_per_node

    def loss(self, batch: MicroBatch) -> Tensor:
        return reference_loss(self._engine, batch.to(self.device))

    def step(self, batch: Batch, lr: float) -> Tensor:
        total = torch.zeros((), device=self.device)
        for group in self._rule.param_groups:
            group["lr"] = lr
        for micro_batch in batch.micro_batches:
            self._engine.set_gradient_accumulation_boundary(micro_batch is batch.micro_batches[-1])
            loss = self.loss(micro_batch) / batch.targets
            self._engine.backward(loss * self._world.size, scale_wrt_gas=False)  # DeepSpeed averages over ranks; we sum
            with self.update_timer.waiting(on_device=self.device.type == "cuda" and bool(self._node_group)):
                self._engine.step()
            total += loss.detach()
        self.grad_norm, self._steps = self._rule.grad_norm, self._steps + 1
        return total

    def local_weights(self) -> LocalWeights:
        return _ZeroWeights(list(self._model.parameters()), Group(None, self.device, self.meter))

    def reset_optimizer(self) -> None:
        self._rule.counts.zero_()
        for state in self._rule.state.values():  # in place, since ZeRO keeps views of it
            state.update({name: x.zero_() if isinstance(x, Tensor) else 0 for name, x in state.items()})

    def time_passes(self, batch: Batch) -> float:
        """Times forward alone, since backward would add to ZeRO's gradients, and counts backward as twice that."""
        seconds = []
        with torch.no_grad():
            for _ in range(2):
                began = time.perf_counter()
                torch.stack([self.loss(micro_batch) for micro_batch in batch.micro_batches]).sum().item()
                seconds.append(time.perf_counter() - began)
        return 3 * min(seconds)

    def bytes_sent(self) -> Sent:
        between_nodes = self._cost.between_nodes / self._ranks_per_node
        return Sent(self._steps * round(self._cost.in_node), self._steps * round(between_nodes))

    def skipped(self) -> tuple[int, int]:
        _, in_all, in_a_row = self._rule.counts.tolist()
        return in_all, in_a_row

    def whole_model(self) -> Any:
        return None if self._settings.zero_stage == 3 else self._model

    def weights(self) -> dict[str, Tensor]:
        """Under ZeRO-3 only each node's first rank, which writes them, gets the weights, on its host."""
        if self._settings.zero_stage != 3:
            return dict(self._model.named_parameters())
        weights = {}
        for name, param in self._model.named_parameters():
            with self._deepspeed.zero.GatheredParameters([param]):
                if not self._world.local_rank:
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
