"""Updates a whole model as one flat tensor, so that `RuleOptimizer` can fuse the update into one kernel."""

from typing import Any

import torch
from torch import Tensor, nn

from eftdist.optim import RuleOptimizer
from eftdist.optim.fusion import can_compile

# Without a compiler, a CPU is faster on pieces whose temporaries stay in its cache.
EAGER_PIECE = 2**16


class FlatOptimizer:
    """Moves the model's parameters into one buffer. Each must have a gradient at every step."""

    def __init__(self, model: nn.Module, rule: str, lr: float, **settings: Any) -> None:
        self._params = list(model.parameters())
        self._weights = torch.cat([param.detach().flatten() for param in self._params])
        self._gradient = torch.empty_like(self._weights)
        for param, view in zip(self._params, self._views(self._weights), strict=True):
            param.data = view
        whole = self._weights.is_cuda or can_compile(self._weights.device)
        self._piece = len(self._weights) if whole else EAGER_PIECE
        self._pieces = self._weights.split(self._piece)
        for piece, gradient in zip(self._pieces, self._gradient.split(self._piece), strict=True):
            piece.grad = gradient
        self._optimizer = RuleOptimizer(self._pieces, rule, lr, **settings)

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([param.numel() for param in self._params])
        return [part.view_as(param) for part, param in zip(parts, self._params, strict=True)]

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float) -> None:
        gradients = torch.autograd.grad(loss, self._params)
        torch.cat([gradient.flatten() for gradient in gradients], out=self._gradient)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()

    def state(self) -> list[dict[str, Tensor]]:
        """Returns each parameter's `step` and its part of the optimizer's state."""
        held = [self._optimizer.state[piece] for piece in self._pieces]
        state = [{"step": torch.tensor(held[0]["step"])} for _ in self._params]
        for name in held[0].keys() - {"step"}:
            for own, view in zip(state, self._views(torch.cat([each[name] for each in held])), strict=True):
                own[name] = view
        return state

    def load_state(self, state: list[dict[str, Tensor]]) -> None:
        if len(state) != len(self._params):
            raise ValueError(f"the checkpoint has the state of {len(state)} tensors, not {len(self._params)}")
        for piece in self._pieces:
            self._optimizer.state[piece]["step"] = int(state[0]["step"])
        for name in state[0].keys() - {"step"}:
            flat = torch.cat([own[name].flatten() for own in state]).to(self._weights).view_as(self._weights)
            for piece, part in zip(self._pieces, flat.split(self._piece), strict=True):
                self._optimizer.state[piece][name] = part
