"""The memory that a forward and backward pass takes. It errs high, since a run sizes its micro-batches by it."""

from dataclasses import dataclass
from typing import Any

from eftdist.models.forward import HEAD_CHUNK, WIDEST_BY_PRODUCTS
from eftdist.models.shapes import FAST

# The C library's heap keeps the holes that a pass's temporaries leave between the tensors that it saves. A GPU's
# allocator has them too, and the plan leaves room for those.
_HEAP_GROWTH = {"cpu": 1.6, "cuda": 1.0}


@dataclass(frozen=True)
class Pass:
    """How a forward and backward pass runs, as far as that affects its memory."""

    rows: int
    device_type: str
    weight_bytes: int
    compiled: bool
    recompute: bool
    fast: bool  # through `ModelSpec.loss`, and not transformers' own forward pass


def _kept_by_a_block(model: Any, width: int, compiled: bool) -> float:
    """Returns the bytes a token that one block keeps for backward. `width` is the bytes of an operand's element."""
    config, attention = model.config, model.model.layers[0].self_attn
    hidden, inner = max(config.hidden_size, attention.q_proj.out_features), config.intermediate_size
    norms = 4 if hasattr(attention, "q_norm") else 2
    products = (6 + norms) * hidden * width + 3 * inner * width
    # Compiled blocks recompute their element-wise steps. An eager norm keeps its input in float32, and its result.
    return products + (0 if compiled else norms * hidden * (4 + width) + inner * width)


def _kept_by_any_block(model: Any, matrices: list[Any], seq_len: int, width: int) -> float:
    """Bounds the same for an unknown block: twice what its products read and write, and eager attention's scores."""
    config = model.config
    features = sum(sum(matrix.shape) for matrix in matrices) / config.num_hidden_layers
    fused = config._attn_implementation == "sdpa"
    scores = 0 if fused else getattr(config, "num_attention_heads", 0) * seq_len * (4 + 2 * width)
    scan = 6 * getattr(config, "state_size", 0) * getattr(config, "intermediate_size", 0) * 4  # a state space's states
    return 2 * features * width + 8 * config.hidden_size * 4 + scores + scan


def activation_bytes(model: Any, matrices: list[Any], seq_len: int, each: Pass) -> float:
    """`model` may be on the meta device. `matrices` are its hidden ones."""
    config, tokens = model.config, each.rows * seq_len
    layers, table = config.num_hidden_layers, config.vocab_size * config.hidden_size
    width = each.weight_bytes if each.device_type == "cuda" else 4  # a CPU may multiply in float32
    widened = 4 * (width > each.weight_bytes)  # and keeps its float32 copy of each weight for backward
    weights, known = sum(matrix.numel() for matrix in matrices) / layers, config.model_type in FAST
    if known:
        a_token = _kept_by_a_block(model, width, each.compiled and each.fast)
        if widened and seq_len <= WIDEST_BY_PRODUCTS:  # a CPU with bf16 keeps the attention's weights
            a_token += config.num_attention_heads * seq_len * each.weight_bytes
    else:
        a_token = _kept_by_any_block(model, matrices, seq_len, width)
    block = tokens * a_token + weights * widened
    # Backward works on one block more, and makes its weights' gradients before it adds them to the buffer.
    kept = layers * (tokens * config.hidden_size * width if each.recompute else block)
    backward = (1 + each.recompute) * block + weights * width
    masks = 2 * tokens * seq_len * width  # of sliding windows and of documents
    # transformers makes all the logits at once, with their softmax and both gradients.
    logits = min(tokens, HEAD_CHUNK[each.device_type]) * width if each.fast and known else tokens * 16
    tables = table * (4 + each.weight_bytes + widened)  # the head's gradient in float32, and the embedding's
    head = logits * config.vocab_size + tables
    if each.device_type == "cuda" and each.fast and known:
        # The head, with the last norm's tensors, has freed its memory before the blocks' backward begins.
        # A block's gradients are no larger than what a compiled block keeps.
        backward -= tokens * (a_token - _kept_by_a_block(model, width, compiled=True))
        return kept + masks + max(backward + table * width, head + 8 * tokens * config.hidden_size * width)
    return _HEAP_GROWTH[each.device_type] * (kept + backward) + masks + head
