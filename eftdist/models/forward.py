"""The loss of a micro-batch: transformers' own forward pass as the reference, and a faster one on the same modules."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from eftdist.errors import BadInput
from eftdist.models.batch import MicroBatch
from eftdist.optim.fusion import fused, own_compilation

HEAD_CHUNK = {"cpu": 512, "cuda": 4096}  # tokens whose logits exist at once


def reference_loss(model: nn.Module, batch: MicroBatch) -> Tensor:
    """Gives transformers' cross-entropy, summed over the tokens that are predicted."""
    if batch.documents is not None and getattr(model, "mixes_documents", False):
        raise BadInput("transformers' forward pass of this model cannot keep attention within each document of a row")
    # Where positions start again, transformers takes a new document to begin, and masks those before it.
    positions = {} if batch.documents is None else {"position_ids": batch.positions()}
    logits = model(input_ids=batch.ids, use_cache=False, **positions).logits
    return F.cross_entropy(logits.flatten(0, 1)[batch.places].float(), batch.targets(), reduction="sum")


def _on_cpu(x: Tensor) -> bool:
    """Every difference between the CPU and GPU paths asks this, so a test can replace it to run the GPU's path."""
    return x.device.type == "cpu"


def _operand(x: Tensor) -> Tensor:
    """Most CPUs multiply bf16 matrices tens of times slower than float32. Widening the operands and rounding the
    product is what bf16 hardware does anyway."""
    return x.float() if _on_cpu(x) else x


class _WidenedLinear(TorchFunctionMode):
    """Applies `_operand` inside linear layers, so that they can still be called as modules."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **(kwargs or {}))
        widened: list[Any] = [x if x is None else _operand(x) for x in args]
        return F.linear(*widened, **(kwargs or {})).to(args[0].dtype)


def _multiply(module: nn.Module, x: Tensor) -> Tensor:
    """Calls a linear layer or an MLP."""
    with _WidenedLinear() if _on_cpu(x) and x.dtype != torch.float32 else nullcontext():
        return module(x)


class _TakesFastForward:
    """`module(*inputs, fast=function)` runs `function(module, *inputs)` in place of transformers' forward. The call
    still goes through the module, so its hooks and any wrapper around it take effect."""

    def forward(self, *inputs: Any, fast: Callable[..., Tensor] | None = None, **options: Any) -> Any:
        return fast(self, *inputs) if fast else super().forward(*inputs, **options)  # type: ignore[misc]


@cache
def _with_fast_forward(kind: Any) -> type:
    return kind if issubclass(kind, _TakesFastForward) else type(kind.__name__, (_TakesFastForward, kind), {})


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [rows, heads, width, head]. No mask means plain causal attention."""
    group = q.shape[1] // k.shape[1]
    # On a GPU only flash attention shares keys between queries, and it takes neither float32 nor a mask. Given
    # shared keys, torch would pass over its memory-efficient kernel for one that keeps all the scores.
    if group > 1 and not _on_cpu(q) and (q.dtype == torch.float32 or mask is not None):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1)


def _attention(attention: Any, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    q, k, v = (_multiply(each, x).unflatten(-1, (-1, attention.head_dim)) for each in projections)
    if hasattr(attention, "q_norm"):  # Qwen3
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k, v = (_operand(each).transpose(1, 2) for each in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
    return _multiply(attention.o_proj, _attend(q, k, v, mask).transpose(1, 2).flatten(2).to(x.dtype))


def _block(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
    """x is [rows, width, hidden]; cos and sin are [1 or rows, width, 1, head]."""
    x = x + layer.self_attn(layer.input_layernorm(x), cos, sin, mask, fast=_attention)
    return x + _multiply(layer.mlp, layer.post_attention_layernorm(x))


def _blocks(layers: Any, x: Tensor, cos: Tensor, sin: Tensor, masks: list[Tensor | None]) -> Tensor:
    for layer, mask in zip(layers, masks, strict=True):
        x = layer(x, cos, sin, mask, fast=_block)
    return x


def _compiled(function: Callable[..., Tensor], mode: str | None = None) -> Callable[..., Tensor]:
    """Compiles `_block` or `_blocks` once for any number of rows. Dynamo gives up after eight compilations, and
    `--share auto` changes the rows more often than that."""
    compiled = own_compilation(function, mode=mode)

    # Without these guards, one block's compilation would serve a block whose submodules have other hooks.
    @torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
    def call(layers: Any, x: Tensor, cos: Tensor, sin: Tensor, masks: Any) -> Tensor:
        for tensor in (x, cos, sin, *(masks if isinstance(masks, list) else [masks])):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(layers, x, cos, sin, masks)

    return call


def _window(attention: Any) -> int | None:
    """How many positions a query sees, with its own. Qwen says so for each layer, and Mistral for all."""
    return getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))


def _mask(batch: MicroBatch, window: int | None, dtype: torch.dtype) -> Tensor | None:
    """Gives a [1 or rows, 1, width, width] mask to add to the scores. Each block would copy a boolean one."""
    width = batch.ids.shape[1]
    reach = min(window or width, width)
    if batch.documents is None and reach == width:
        return None
    index = torch.arange(width, device=batch.ids.device)
    first = index - batch.positions().clamp(max=reach - 1)  # the earliest key of each query
    hidden = (index < first[:, None, :, None]) | (index > index[:, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _loss_and_slope(logits: Tensor, targets: Tensor) -> Tensor:
    """Gives the summed loss, and overwrites `logits` with the loss's gradient, softmax − one-hot."""
    wide = logits.float()
    top = wide.amax(1, keepdim=True)
    picked = wide.gather(1, targets[:, None]) - top
    total = wide.sub_(top).exp_().sum(1, keepdim=True)
    wide.div_(total)
    if torch.compiler.is_compiling():  # a mask fuses into the kernel, where a scatter would split it
        wide.sub_((torch.arange(wide.shape[1], dtype=torch.int32, device=wide.device) == targets[:, None].int()).byte())
    else:
        wide.scatter_add_(1, targets[:, None], torch.full_like(total, -1))
    logits.copy_(wide)
    return (total.log() - picked).sum()


class _HeadLoss(torch.autograd.Function):
    """Fuses the output head with the cross-entropy, a chunk of tokens at a time. A chunk's gradients are taken while
    its logits are at hand, so no logits are kept for backward and none are computed twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, kernel: Any, training: bool) -> Tensor:
        ctx.dtype, chunk = x.dtype, HEAD_CHUNK[x.device.type]
        x, weight = _operand(x), _operand(weight)
        loss, scratch = x.new_zeros((), dtype=torch.float32), x.new_empty(min(chunk, len(x)), len(weight))
        # Summed over chunks in bf16, the head's gradient would be rounded again with each one.
        ctx.grads = (torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)) if training else None
        for start in range(0, len(x), chunk):
            part = slice(start, start + chunk)
            logits = torch.mm(x[part], weight.T, out=scratch[: len(x[part])])
            loss += kernel(logits, targets[part])
            if training:
                torch.mm(logits, weight, out=ctx.grads[0][part])
                if x.dtype == torch.float32:
                    ctx.grads[1].addmm_(logits.T, x[part], beta=1 if start else 0)
                else:
                    ctx.grads[1].add_(logits.T @ x[part])
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad.float().mul_(upstream).to(ctx.dtype) for grad in grads), None, None, None


class FastLoss:
    """Computes `reference_loss` without running the output head on padding, and without all the logits at once."""

    def __init__(self, model: Any, *, compiled: bool, recompute: bool, cuda_graphs: bool = False) -> None:
        self._model, self._recompute = model, recompute
        blocks = [module for module in model.modules() if "self_attn" in dict(module.named_children())]
        attentions = [module for module in model.modules() if "q_proj" in dict(module.named_children())]
        for module in (*blocks, *attentions, model.lm_head):
            module.__class__ = _with_fast_forward(module.__class__)
        self._windows = [_window(attention) for attention in attentions]
        self._kernel = fused(_loss_and_slope) if compiled else _loss_and_slope
        # One compilation serves every block, and leaves backward free to send a block's gradients as it finishes.
        self._block = _compiled(_block) if compiled else _block
        # Replaying all the blocks as one graph saves their launches, but yields their gradients all at once.
        self._graph = _compiled(_blocks, mode="reduce-overhead") if cuda_graphs else None

    def _head_loss(self, head: Any, x: Tensor, targets: Tensor) -> Tensor:
        return _HeadLoss.apply(x, head.weight, targets, self._kernel, torch.is_grad_enabled())

    def __call__(self, batch: MicroBatch) -> Tensor:
        body, training = self._model.model, torch.is_grad_enabled()
        x = body.embed_tokens(batch.ids)
        cos, sin = (angle[:, :, None] for angle in body.rotary_emb(x, batch.positions()))
        by_window = {window: _mask(batch, window, _operand(cos).dtype) for window in set(self._windows)}
        masks = [by_window[window] for window in self._windows]
        if not training:  # validation is too short to repay compiling again
            x = _blocks(body.layers, x, cos, sin, masks)
        elif self._graph:
            torch.compiler.cudagraph_mark_step_begin()
            x = self._graph(body.layers, x, cos, sin, masks)
        else:
            for layer, mask in zip(body.layers, masks, strict=True):
                if self._recompute:
                    x = checkpoint(layer, x, cos, sin, mask, fast=self._block, use_reentrant=False)
                else:
                    x = layer(x, cos, sin, mask, fast=self._block)
        x = body.norm(x.flatten(0, 1).index_select(0, batch.places))
        return self._model.lm_head(x, batch.targets(), fast=self._head_loss)
