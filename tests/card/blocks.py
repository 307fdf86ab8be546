"""A transformer block's forward and backward passes, as functions of tensors that take a card's branches.

Attention is spelt out, since the fused kernels that a card would use for it are torch's own.
"""

from unittest import mock

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.stateless import _reparametrize_module

from eftdist.models import forward
from eftdist.models.batch import MicroBatch
from eftdist.models.spec import model_spec

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
ROWS, WIDTH = 2, 8
CASES = {  # the paper's model on padded rows, and the modern recipe's on packed ones
    "llama fp32": (SHAPE, torch.float32, torch.arange(ROWS * WIDTH - 3)),
    "qwen3 bf16": (SHAPE | {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 16}, torch.bfloat16, None),
}


class OnTheInputsDevice(fx.Interpreter):
    def run(self, *tensors):
        self.device = tensors[0].device
        return tuple(super().run(*tensors))

    def call_function(self, target, args, kwargs):
        return target(*args, **{name: self.device if name == "device" else x for name, x in kwargs.items()})


def passes(shape, dtype, real):
    model = model_spec(shape, 384, WIDTH).build(dtype, torch.device("cpu"), 0)
    layer, x = model.model.layers[0], torch.randn(ROWS * WIDTH if real is None else len(real), 32, dtype=dtype)
    batch = MicroBatch(torch.zeros(ROWS, WIDTH, dtype=torch.long), torch.arange(1))
    [layout] = forward.FastLoss(model, compiled=False, recompute=False)._layouts(batch, x, real)
    weights = dict(layer.named_parameters())
    tensors = [x, *(each.detach() for each in weights.values()), *(each for each in layout if each is not None)]

    def forward_pass(x, *rest):
        cos, sin, *real = rest[len(weights) :]
        with _reparametrize_module(layer, dict(zip(weights, rest, strict=False))):
            return (forward._block(x, forward._Block.of(layer), forward._Layout(cos, sin, None, *real or [None])),)

    def backward_pass(upstream, *inputs):
        leaves = [each.detach().requires_grad_() for each in inputs[: 1 + len(weights)]]
        return torch.autograd.grad(forward_pass(*leaves, *inputs[len(leaves) :]), leaves, upstream)

    return {"forward": (forward_pass, tensors), "backward": (backward_pass, [torch.randn_like(x), *tensors])}


def block_calls():
    calls = {}
    for case, arguments in CASES.items():
        for name, (function, tensors) in passes(*arguments).items():
            with mock.patch.object(forward, "_on_cpu", lambda x: False), sdpa_kernel(SDPBackend.MATH):
                graph = make_fx(function)(*tensors)
            calls[f"block {name} {case}"] = OnTheInputsDevice(graph).run, tensors
    return calls
