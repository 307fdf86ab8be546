"""The loss of a micro-batch: transformers' own forward pass as the reference, and a faster one on the same modules."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from eftdist.errors import BadInput
from eftdist.models.batch import MicroBatch
from eftdist.optim import fusion
from eftdist.optim.fusion import fused, own_compilation

HEAD_CHUNK = {"cpu": 1024, "cuda": 4096}  # tokens whose logits exist at once
_CPU_VOCABULARY_SLICE = 4096
WIDEST_BY_PRODUCTS = 2048  # tokens in a row. Attention by products keeps its weights, which grow as the square of that


def reference_loss(model: nn.Module, batch: MicroBatch) -> Tensor:
    """Gives transformers' cross-entropy, summed over the tokens that are predicted."""
    if batch.documents is not None and getattr(model, "mixes_documents", False):
        raise BadInput("this model cannot keep attention within each document or chat of a row. Pass --no-pack.")
    # Where positions start again, transformers takes a new document to begin, and masks those before it.
    positions = {} if batch.documents is None else {"position_ids": batch.positions()}
    logits = model(input_ids=batch.ids, use_cache=False, **positions).logits
    return F.cross_entropy(logits.flatten(0, 1)[batch.places].float(), batch.targets(), reduction="sum")


def _on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu"


def _operand(x: Tensor) -> Tensor:
    """On a CPU with no bf16, widens a product's operand. Rounding the result then does what bf16 hardware would."""
    return x.float() if _on_cpu(x) and not fusion.CPU_HAS_BF16 else x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(_operand(x), _operand(weight), bias if bias is None else _operand(bias)).to(x.dtype)


class _Adjacent(torch.autograd.Function):
    """Does what `torch.cat` would, with no copy, for matrices that lie end to end in one buffer."""

    @staticmethod
    def forward(ctx: Any, *matrices: Tensor) -> Tensor:
        ctx.rows, columns = [len(each) for each in matrices], matrices[0].shape[1]
        return matrices[0].detach().as_strided((sum(ctx.rows), columns), (columns, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.split(ctx.rows)


def _stacked(*layers: Any) -> tuple[Tensor, Tensor | None]:
    """Gives the weight and the bias of one product that does the work of several linear layers. The layers keep their
    own parameters, so checkpoints keep transformers' names and Muon sees each matrix by itself."""
    weights = [layer.weight for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    if not all(
        before.untyped_storage() is after.untyped_storage()
        and before.storage_offset() + before.numel() == after.storage_offset()
        for before, after in pairwise(weights)
    ):
        return torch.cat(weights), bias
    weight = _Adjacent.apply(*weights)
    torch._dynamo.mark_static_address(weight, guard=False)  # or a CUDA graph would keep a copy of it
    return weight, bias


class _Layout(NamedTuple):
    """What attention needs to know of a micro-batch's rows."""

    cos: Tensor  # [rows, width, 1, head]
    sin: Tensor
    mask: Tensor | None
    real: Tensor | None  # as in MicroBatch


class _Block(NamedTuple):
    layer: Any
    qkv: tuple[Tensor, Tensor | None]
    gate_up: tuple[Tensor, Tensor | None]

    @classmethod
    def of(cls, layer: Any) -> "_Block":
        attention, mlp = layer.self_attn, layer.mlp
        qkv = _stacked(attention.q_proj, attention.k_proj, attention.v_proj)
        return cls(layer, qkv, _stacked(mlp.gate_proj, mlp.up_proj))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _attend_by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """On a CPU with bf16, this takes under half the time of torch's fused kernel. The queries go in up to four parts,
    and each part leaves out the keys after its own."""
    width, group = q.shape[2], q.shape[1] // k.shape[1]
    q, k, v = (q * q.shape[3] ** -0.5).contiguous(), k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if mask is None:
        mask = q.new_full((width, width), -torch.inf).triu(1)
    parts, size = [], max(128, -(-width // 4))
    for start in range(0, width, size):
        stop = start + size
        scores = q[:, :, start:stop] @ k[:, :, :stop].mT + mask[..., start:stop, :stop].to(q.dtype)
        parts.append(scores.softmax(-1) @ v[:, :, :stop])
    return torch.cat(parts, dim=2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each is [rows, heads, width, head]. No mask means plain causal attention."""
    group = q.shape[1] // k.shape[1]
    if _on_cpu(q) and fusion.CPU_HAS_BF16 and q.dtype == torch.bfloat16 and q.shape[2] <= WIDEST_BY_PRODUCTS:
        return _attend_by_products(q, k, v, mask)
    if _on_cpu(q):  # where torch's backward is very slow in bf16
        q, k, v = q.float(), k.float(), v.float()
    # On a GPU only flash attention shares keys between queries, and it takes neither float32 nor a mask. Given
    # shared keys, torch would pass over its memory-efficient kernel for one that keeps all the scores.
    elif group > 1 and (q.dtype == torch.float32 or mask is not None):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=group > 1)


def _attention(attention: Any, qkv: Tensor, layout: _Layout) -> Tensor:
    """Takes [tokens, features], and lays the tokens out in their rows for as long as attention needs that."""
    (cos, sin, mask, real), head = layout, attention.head_dim
    rows, width = cos.shape[:2]
    if real is not None:
        qkv = qkv.new_zeros(rows * width, qkv.shape[1]).index_copy(0, real, qkv)
    heads = [each.out_features // head for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    q, k, v = qkv.view(rows, width, -1, head).split(heads, dim=2)
    if hasattr(attention, "q_norm"):  # Qwen3
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k, v = (each.transpose(1, 2) for each in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
    mixed = _attend(q, k, v, mask).transpose(1, 2).reshape(rows * width, -1).to(qkv.dtype)
    return mixed if real is None else mixed.index_select(0, real)


def _block(x: Tensor, block: _Block, layout: _Layout) -> Tensor:
    """x is [tokens, hidden]."""
    layer, attention, mlp = block.layer, block.layer.self_attn, block.layer.mlp
    mixed = _attention(attention, _linear(layer.input_layernorm(x), *block.qkv), layout)
    x = x + _linear(mixed, attention.o_proj.weight, attention.o_proj.bias)
    gate, up = _linear(layer.post_attention_layernorm(x), *block.gate_up).chunk(2, dim=1)
    return x + _linear(mlp.act_fn(gate) * up, mlp.down_proj.weight, mlp.down_proj.bias)


def _blocks(x: Tensor, blocks: list[_Block], layouts: list[_Layout]) -> Tensor:
    for block, layout in zip(blocks, layouts, strict=True):
        x = _block(x, block, layout)
    return x


def _compiled(function: Callable[..., Tensor], mode: str | None = None) -> Callable[..., Tensor]:
    """Compiles `_block` or `_blocks` once for any number of rows and tokens. Dynamo gives up after eight compilations,
    and both numbers change more often than that."""
    compiled = own_compilation(function, mode=mode)

    def call(x: Tensor, blocks: Any, layouts: Any) -> Tensor:
        for tensor in tree_leaves((x, layouts)):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(x, blocks, layouts)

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
    # A mask fuses into the kernel, where a scatter would split it.
    wide.sub_((torch.arange(wide.shape[1], dtype=torch.int32, device=wide.device) == targets[:, None].int()).byte())
    logits.copy_(wide)
    return (total.log() - picked).sum()


def _loss_and_slope_by_softmax(logits: Tensor, targets: Tensor) -> Tensor:
    """Does the same without compiling, and with no copy. On a CPU it is also faster than the compiled kernel."""
    places = torch.arange(len(targets), device=targets.device), targets  # gather and scatter would widen all the logits
    below_top = logits.amax(1).float() - logits[places].float()
    softmax = torch.softmax(logits, 1, out=logits)
    loss = below_top - softmax.amax(1).float().log()  # the target's own probability may underflow
    # A row's slope sums to zero. In bf16, p − 1 would lose all its digits where the model is sure.
    softmax[places] = softmax.new_zeros(())
    softmax[places] = -softmax.sum(1)
    return loss.sum()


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
                    # A CPU widens a whole operand before it adds, so the vocabulary goes in slices that fit its cache.
                    rows = _CPU_VOCABULARY_SLICE if _on_cpu(x) else len(weight)
                    for total, slopes in zip(ctx.grads[1].split(rows), logits.split(rows, dim=1), strict=True):
                        total.add_(slopes.T @ x[part])
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad.float().mul_(upstream).to(ctx.dtype) for grad in grads), None, None, None


class FastLoss:
    """Computes `reference_loss` with fewer products, with none for padding, and without all the logits at once."""

    def __init__(self, model: Any, *, compiled: bool, recompute: bool, cuda_graphs: bool = False) -> None:
        self._model, self._recompute = model, recompute
        self._windows = [_window(layer.self_attn) for layer in model.model.layers]
        is_fused = compiled and not _on_cpu(model.lm_head.weight)
        self._kernel = fused(_loss_and_slope) if is_fused else _loss_and_slope_by_softmax
        # One compilation serves every block, and leaves backward free to send a block's gradients as it finishes.
        self._block = _compiled(_block) if compiled else _block
        # Replaying all the blocks as one graph saves their launches, but yields their gradients all at once.
        self._graph = _compiled(_blocks, mode="reduce-overhead") if cuda_graphs else None

    def _layouts(self, batch: MicroBatch, x: Tensor, real: Tensor | None) -> list[_Layout]:
        angles = self._model.model.rotary_emb(x, batch.positions())
        cos, sin = (angle[:, :, None].expand(len(batch.ids), -1, -1, -1).contiguous() for angle in angles)
        dtype = torch.float32 if _on_cpu(x) else x.dtype
        by_window = {window: _Layout(cos, sin, _mask(batch, window, dtype), real) for window in set(self._windows)}
        return [by_window[window] for window in self._windows]

    def __call__(self, batch: MicroBatch) -> Tensor:
        body, training = self._model.model, torch.is_grad_enabled()
        real = None if self._graph else batch.real  # a CUDA graph is recorded anew for each number of tokens
        x = body.embed_tokens(batch.ids.flatten() if real is None else batch.ids.flatten()[real])
        layouts = self._layouts(batch, x, real)
        if training and self._graph:
            torch.compiler.cudagraph_mark_step_begin()
            x = self._graph(x, [*map(_Block.of, body.layers)], layouts)
        else:
            run = self._block if training else _block  # validation is too short to repay compiling again
            for block, layout in zip(map(_Block.of, body.layers), layouts, strict=True):
                recomputes = training and self._recompute
                x = checkpoint(run, x, block, layout, use_reentrant=False) if recomputes else run(x, block, layout)
        places = batch.places if real is None else torch.searchsorted(real, batch.places)
        x = body.norm(x.index_select(0, places))
        return _HeadLoss.apply(x, self._model.lm_head.weight, batch.targets(), self._kernel, training)
