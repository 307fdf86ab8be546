"""The loss of a micro-batch: transformers' own pass as the reference, and a faster one on the same weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from eftdist.models.batch import MicroBatch
from eftdist.optim.fusion import fused, own_compilation

HEAD_CHUNK = {"cpu": 512, "cuda": 4096}  # tokens whose logits exist at once


def reference_loss(model: nn.Module, batch: MicroBatch) -> Tensor:
    """Summed over the real tokens."""
    logits = model(input_ids=batch.ids, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1)[batch.places].float(), batch.targets(), reduction="sum")


def _operand(x: Tensor) -> Tensor:
    """Most CPUs multiply bf16 matrices tens of times slower than float32. Widening the operands and rounding the
    product is what bf16 hardware does anyway."""
    return x if x.is_cuda else x.float()


def _linear(layer: Any, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else _operand(layer.bias)
    return F.linear(_operand(x), _operand(layer.weight), bias).to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _block(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [rows, width, hidden]; cos and sin are [1, width, 1, head]."""
    attention, mlp = layer.self_attn, layer.mlp
    normed = layer.input_layernorm(x)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (_linear(each, normed).unflatten(-1, (-1, attention.head_dim)) for each in projections)
    q, k, v = (_operand(each).transpose(1, 2) for each in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    x = x + _linear(attention.o_proj, mixed.transpose(1, 2).flatten(2).to(x.dtype))
    normed = layer.post_attention_layernorm(x)
    return x + _linear(mlp.down_proj, mlp.act_fn(_linear(mlp.gate_proj, normed)) * _linear(mlp.up_proj, normed))


def _blocks(layers: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    for layer in layers:
        x = _block(layer, x, cos, sin)
    return x


def _loss_and_slope(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss. Overwrites `logits` with the loss's gradient, softmax − one-hot."""
    wide = logits.float()
    top = wide.amax(1, keepdim=True)
    picked = wide.gather(1, targets[:, None]) - top
    total = wide.sub_(top).exp_().sum(1, keepdim=True)
    hit = torch.arange(wide.shape[1], dtype=torch.int32, device=wide.device) == targets[:, None].int()
    logits.copy_(wide.div_(total).sub_(hit.to(torch.uint8)))
    return (total.log() - picked).sum()


class _HeadLoss(torch.autograd.Function):
    """The head and the cross-entropy, a chunk of tokens at a time. A chunk's gradients are taken while its logits
    are at hand, so none are kept for backward and none are computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, kernel: Any, training: bool) -> Tensor:
        ctx.dtype, chunk = x.dtype, HEAD_CHUNK[x.device.type]
        x, weight = _operand(x), _operand(weight)
        loss, scratch = x.new_zeros((), dtype=torch.float32), x.new_empty(min(chunk, len(x)), len(weight))
        ctx.grads = (torch.empty_like(x), torch.empty_like(weight)) if training else None
        for start in range(0, len(x), chunk):
            part = slice(start, start + chunk)
            logits = torch.mm(x[part], weight.T, out=scratch[: len(x[part])])
            loss += kernel(logits, targets[part])
            if training:
                torch.mm(logits, weight, out=ctx.grads[0][part])
                ctx.grads[1].addmm_(logits.T, x[part], beta=1 if start else 0)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad.mul_(upstream).to(ctx.dtype) for grad in grads), None, None, None


class FastLoss:
    """`reference_loss`, with no work in the head for padding and never all the logits at once."""

    def __init__(self, model: Any, *, compiled: bool, recompute: bool, cuda_graphs: bool = False) -> None:
        self._model, self._recompute = model, recompute
        self._kernel = fused(_loss_and_slope) if compiled else _loss_and_slope
        # One compilation serves every block, and leaves backward free to send a block's gradients as it finishes.
        self._block = own_compilation(_block) if compiled else _block
        # Replaying all the blocks as one graph saves their launches, but yields their gradients all at once.
        self._graph = own_compilation(_blocks, mode="reduce-overhead") if cuda_graphs else None

    def __call__(self, batch: MicroBatch) -> Tensor:
        llama, training = self._model.model, torch.is_grad_enabled()
        x = llama.embed_tokens(batch.ids)
        positions = torch.arange(x.shape[1], device=x.device)[None]
        cos, sin = (angle[:, :, None] for angle in llama.rotary_emb(x, positions))
        if not training:  # validation is too short to repay compiling again
            x = _blocks(llama.layers, x, cos, sin)
        elif self._graph:
            torch.compiler.cudagraph_mark_step_begin()
            x = self._graph(llama.layers, x, cos, sin)
        else:
            for layer in llama.layers:
                inputs = (layer, x, cos, sin)
                x = checkpoint(self._block, *inputs, use_reentrant=False) if self._recompute else self._block(*inputs)
        x = llama.norm(x.flatten(0, 1).index_select(0, batch.places))
        return _HeadLoss.apply(x, self._model.lm_head.weight, batch.targets(), self._kernel, training)
