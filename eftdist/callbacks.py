"""Makes a `transformers.Trainer`, or one of TRL's trainers, a node of a project."""

import os
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from eftdist.rounds.local_steps import LocalSteps


def _check_supported(args: Any, model: Any) -> None:
    if args.deepspeed:
        raise ValueError("LocalStepsCallback does not work under DeepSpeed. Use DDP or FSDP2 within a node.")
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise ValueError("LocalStepsCallback needs FSDP2. Set fsdp_version to 2.")
    if args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end would replace the project's model by one node's own. Turn it off.")


def _shuffle_by_own_seed(loader: Any, seed: int) -> None:
    """Every Trainer has the seed 42, so friends who share a data set would all train on the same rows, and a node that
    starts again would repeat its first ones."""
    torch.manual_seed(seed)  # for a sampler that draws its seed from torch's generator
    holder = loader
    while holder is not None:  # Accelerate wraps a sampler in one or two batch samplers
        if hasattr(holder, "initial_seed"):
            holder.initial_seed = seed
        holder = getattr(holder, "batch_sampler", None) or getattr(holder, "sampler", None)


class LocalStepsCallback(TrainerCallback):
    """The length that the first node's Trainer works out becomes the project's, for all nodes together. The keywords
    are those of `LocalSteps`."""

    def __init__(self, invite: str | os.PathLike[str], **settings: Any) -> None:
        self._settings: dict[str, Any] = {"invite": invite} | settings
        self._loss: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        _check_supported(args, parts["model"])
        optimizer = getattr(parts["optimizer"], "optimizer", parts["optimizer"])  # inside Accelerate's wrapper
        self.local_steps = LocalSteps(optimizer, **{"steps": state.max_steps, "model": parts["model"]} | self._settings)
        self._follow_progress(state, parts["lr_scheduler"])
        _shuffle_by_own_seed(parts["train_dataloader"], self.local_steps.own_seed)

    def _follow_progress(self, state: Any, scheduler: Any) -> None:
        """Sets the rate that the Trainer's own schedule has at the project's progress."""
        step = round(self.local_steps.progress * state.max_steps)
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if isinstance(scheduler, LambdaLR):  # as all of the Trainer's are, but those that follow a metric
            scheduler.last_epoch = step
            rates = [peak * factor(step) for peak, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)]
            scheduler._last_lr = rates
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **parts: Any) -> None:
        self._loss = (logs or {}).get("loss", self._loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        examples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.local_steps.count_step(examples, self._loss)
        self._follow_progress(state, parts["lr_scheduler"])
        if self.local_steps.done or control.should_training_stop:
            self.local_steps.finish()  # before the last checkpoint is saved
            control.should_training_stop = True
            control.should_save = control.should_save or args.save_strategy == "steps"

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.local_steps.finish()
