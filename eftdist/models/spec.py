"""All that the rest of eftdist knows of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eftdist.models import shapes, weights
from eftdist.models.batch import MicroBatch
from eftdist.models.forward import FastLoss
from eftdist.models.memory import Pass, activation_bytes
from eftdist.models.shapes import Shape

Loss = Callable[[MicroBatch], Tensor]  # summed over the micro-batch's real tokens


class Role(StrEnum):
    """What a parameter is for, in the order in which the forward pass first needs each."""

    EMBEDDING = "embeddings"  # a tied head too
    VECTOR = "norms"  # gains and biases
    HIDDEN = "hidden"
    HEAD = "head"


@dataclass(frozen=True)
class ModelSpec:
    shape: Shape
    seq_len: int
    config: Any  # transformers'

    @property
    def vocabulary(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @cached_property
    def _skeleton(self) -> Any:
        return weights.skeleton(self.config)

    @cached_property
    def parameters_by_role(self) -> dict[Role, int]:
        groups = self.by_role(self._skeleton)
        return {role: sum(param.numel() for param in params) for role, params in groups.items()}

    @property
    def parameters(self) -> int:
        return sum(self.parameters_by_role.values())

    @property
    def flops_per_token(self) -> int:
        return shapes.flops_per_token(self.shape, self.vocabulary, self.seq_len)

    def build(self, dtype: torch.dtype, device: torch.device, seed: int, weights_from: Path | None = None) -> Any:
        model = weights.build_model(self.config, dtype, device, seed)
        if weights_from:
            weights.load_weights(model, weights_from)
        return model

    def loss(self, model: Any, *, compiled: bool, recompute: bool, cuda_graphs: bool = False) -> Loss:
        return FastLoss(model, compiled=compiled, recompute=recompute, cuda_graphs=cuda_graphs)

    def by_role(self, model: Any) -> dict[Role, list[Tensor]]:
        roles = {model.get_output_embeddings().weight: Role.HEAD, model.get_input_embeddings().weight: Role.EMBEDDING}
        groups: dict[Role, list[Tensor]] = {role: [] for role in Role}
        for param in model.parameters():
            groups[roles.get(param, Role.HIDDEN if param.ndim > 1 else Role.VECTOR)].append(param)
        return groups

    def check_weights(self, folder: Path) -> None:
        weights.check_weights(self.config, folder)

    def write(self, folder: Path, tensors: dict[str, Tensor], side_files: dict[str, bytes]) -> list[str]:
        """A folder that `from_pretrained` opens. Gives the names of its files."""
        return weights.write_model(folder, tensors, self.config, side_files)

    def activation_bytes(self, each: Pass) -> float:
        return activation_bytes(self._skeleton, self.seq_len, each)


def model_spec(model: str | Shape, vocabulary: int, seq_len: int, end_token: int = 0) -> ModelSpec:
    """`model` is the setting, as `find_model` gives it."""
    shape = shapes.shape_of(model)
    return ModelSpec(shape, seq_len, weights.llama_config(shape, vocabulary, seq_len, end_token))
