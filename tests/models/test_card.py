"""The fast path as a GPU runs it, on a CPU."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from eftdist.models import forward
from eftdist.models.batch import MicroBatch
from eftdist.models.spec import model_spec
from eftdist.optim.fusion import can_compile
from eftdist.parallel.flat import Flat

CPU, FP32, BF16 = torch.device("cpu"), torch.float32, torch.bfloat16
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 2}
SPEC = model_spec(SHAPE | {"num_key_value_heads": 2}, 128, 8)
BATCH = MicroBatch(torch.arange(16).view(2, 8), torch.arange(7))
COMPILE = torch.compile


def whole_graphs(record):
    """In place of torch.compile: a graph break in the blocks is an error, and each graph's products are counted."""

    def backend(graph, _):
        record(sum(node.target is F.linear for node in graph.graph.nodes))
        return graph.forward

    def compile(function, dynamic, mode):
        blocks = function.__name__ in ("_block", "_blocks")
        return COMPILE(function, dynamic=dynamic, fullgraph=True, backend=backend) if blocks else function

    return compile


@pytest.mark.parametrize("option", [None, "recompute", "cuda_graphs"])
@pytest.mark.parametrize(("dtype", "buffer"), [(FP32, FP32), (BF16, BF16), (BF16, FP32)])
@pytest.mark.slow
def test_a_block_compiles_once_and_whole(card_arithmetic, monkeypatch, dtype, buffer, option):
    products, grads = [], []
    monkeypatch.setattr(torch, "compile", whole_graphs(products.append))
    monkeypatch.setattr(forward, "fused", lambda function: forward._loss_and_slope_by_softmax)
    for options in ({"compiled": False}, {"compiled": True} | ({option: True} if option else {})):
        model = SPEC.build(dtype, CPU, 0)
        flat, loss_of = Flat([list(model.parameters())], buffer), SPEC.loss(model, **{"recompute": False} | options)
        for _ in range(2):
            with flat.gradients_hidden():
                loss = loss_of(BATCH)
            loss.backward()
        grads.append(flat.grad)
    assert products == [8 if option == "cuda_graphs" else 4]
    assert grads[0].any() and torch.equal(*grads)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.slow
def test_blocks_do_not_compile_again_for_each_number_of_rows(monkeypatch, dtype):
    products = []
    monkeypatch.setattr(torch, "compile", whole_graphs(products.append))
    monkeypatch.setattr(forward, "fused", lambda function: function)
    model = SPEC.build(dtype, CPU, 0)
    compiled, eager = (SPEC.loss(model, compiled=each, recompute=False) for each in (True, False))
    for rows in range(1, 12):
        ids = torch.arange(8 * rows).view(rows, 8)
        batch = MicroBatch(ids, torch.arange(4), ids // 3, torch.arange(8 * rows - 1 - rows % 3))
        assert compiled(batch) == eager(batch)
    assert products == [4, 4], "one compilation for a single row, and one for any other number"


def record_graphs():
    products = []
    torch.compile = whole_graphs(lambda n: (products.append(n), Path("graphs.json").write_text(json.dumps(products))))


@pytest.mark.skipif(not can_compile(CPU), reason="needs a C++ compiler")
@pytest.mark.slow
def test_a_run_with_an_fp32_buffer_compiles_whole_blocks(cli):
    flags = "--precision bf16 --batch-size 17 --micro-batch-size 1 --activation-checkpointing --compile --steps 2"
    cli(f"pretrain --config tiny.yaml --pack {flags}", before=record_graphs)
    assert json.loads((cli.folder / "graphs.json").read_text()) == [4]


def test_the_heads_gradient_is_summed_in_float32(card_arithmetic, monkeypatch):
    monkeypatch.setitem(forward.HEAD_CHUNK, "cpu", 8)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=BF16)
    x, weight, targets = draw(64 * 8, 16), draw(32, 16) * 0.02, torch.arange(64 * 8) % 32
    exact = weight.double().requires_grad_()
    F.cross_entropy(x.double() @ exact.T, targets, reduction="sum").backward()
    forward._HeadLoss.apply(x, weight.requires_grad_(), targets, forward._loss_and_slope, True).backward()
    assert (weight.grad - exact.grad).norm() < 0.004 * exact.grad.norm()  # summed in bf16, it is off by 0.01


@pytest.mark.parametrize(("dtype", "masked", "key_heads"), [(FP32, False, 4), (BF16, True, 4), (BF16, False, 2)])
def test_grouped_queries_reach_a_kernel_that_keeps_no_scores(card_arithmetic, monkeypatch, dtype, masked, key_heads):
    """Of a card's fused kernels only flash attention takes shared keys, and it takes neither float32 nor a mask."""
    model, attend, calls = SPEC.build(dtype, CPU, 0), F.scaled_dot_product_attention, set()
    batch = BATCH._replace(documents=BATCH.ids // 3 if masked else None)
    expected = forward.reference_loss(model, batch).item()

    def spy(q, k, v, *mask, **options):
        calls.add((q.dtype, k.shape[1], v.shape[1], options["enable_gqa"]))
        return attend(q, k, v, *mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    assert SPEC.loss(model, compiled=False, recompute=False)(batch).item() == pytest.approx(expected, rel=1e-3)
    assert calls == {(dtype, key_heads, key_heads, key_heads < 4)}
