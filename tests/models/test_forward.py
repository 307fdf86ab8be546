import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eftdist.models import forward
from eftdist.models.batch import MicroBatch
from eftdist.models.forward import FastLoss, reference_loss
from eftdist.models.shapes import find_model
from eftdist.models.spec import model_spec
from eftdist.parallel.flat import Flat

SHAPE = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
VARIANTS = [
    {},
    {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 500.0},
    {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu"},
    {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 8}},
    {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 5},
    {"model_type": "mistral", "num_key_value_heads": 4, "sliding_window": None, "head_dim": 4},
    {"model_type": "qwen2", "num_key_value_heads": 1, "tie_word_embeddings": True, "sliding_window": 2},
    {"model_type": "qwen2", "num_key_value_heads": 2} | SECOND_LAYER_SLIDES,
    {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
    {"model_type": "qwen3", "num_key_value_heads": 4, "head_dim": 4, "attention_bias": True} | SECOND_LAYER_SLIDES,
]


def compare(variant, lengths, dtype, tolerance, device="cpu", starts=None, **options):
    """`starts` are the positions, over all rows, at which a document begins."""
    spec, seeded = model_spec(find_model(SHAPE | variant | {"initializer_range": 0.2}), 128, 12), torch.Generator()
    model = spec.build(dtype, torch.device(device), 0)
    assert spec.fast and sum(param.numel() for param in model.parameters()) == spec.parameters
    for vector in (param for param in model.parameters() if param.ndim == 1):  # or a bias left out would not show
        vector.data += 0.2 * torch.randn(vector.shape, generator=seeded).to(vector)
    ids = torch.randint(128, (len(lengths), 12), generator=seeded)
    places = torch.from_numpy(np.flatnonzero(np.arange(12) < np.array(lengths)[:, None] - 1))
    documents = starts and torch.from_numpy(np.isin(np.arange(ids.numel()), starts).cumsum()).view_as(ids)
    real = torch.from_numpy(np.flatnonzero(np.arange(12) < np.array(lengths)[:, None])) if sum(lengths) % 2 else None
    batch, results = MicroBatch(ids, places, documents, real).to(torch.device(device)), []
    Flat([list(model.parameters())], None)  # where sizes fill whole blocks, q, k and v then lie end to end
    fast = FastLoss(model, **{"compiled": False, "recompute": False} | options)
    for loss in (reference_loss(model, batch), fast(batch)):
        grads = torch.autograd.grad(loss * 0.3, list(model.parameters()))
        results.append((loss.item(), torch.cat([grad.float().flatten() for grad in grads])))
    assert results[1][0] == pytest.approx(results[0][0], rel=tolerance)
    assert (results[1][1] - results[0][1]).norm() < 10 * tolerance * results[0][1].norm()


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=6)
@given(
    st.lists(st.integers(2, 12), min_size=1, max_size=3),
    st.none() | st.lists(st.integers(0, 35), min_size=1, max_size=6),
    st.booleans(),
)
def test_fast_loss_and_gradients_match_transformers(variant, lengths, starts, recompute):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(forward.HEAD_CHUNK, "cpu", 5)
        compare(variant, lengths, torch.float32, 1e-5, starts=starts, recompute=recompute)


def test_fast_loss_in_bf16():
    compare({}, [12, 7], torch.bfloat16, 5e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_cpu_with_bf16_multiplies_in_bf16(bf16_cpu, monkeypatch, variant):
    operands, linear = set(), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *more: operands.add(x.dtype) or linear(x, *more))
    monkeypatch.setattr(forward, "_CPU_VOCABULARY_SLICE", 50)
    compare(variant, [12, 7], torch.bfloat16, 5e-3)
    compare(variant, [12, 7], torch.bfloat16, 5e-3, starts=[4, 9, 15])
    assert operands == {torch.bfloat16}


def test_one_product_for_q_k_and_v_copies_no_weights():
    model = model_spec(SHAPE, 128, 12).build(torch.float32, torch.device("cpu"), 0)
    flat, layer = Flat([list(model.parameters())], None), model.model.layers[0]
    _, (qkv, _), (gate_up, _) = forward._Block.of(layer)
    assert qkv.untyped_storage() is gate_up.untyped_storage() is flat.replica.untyped_storage()
    assert torch.equal(gate_up, torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]))


@pytest.mark.parametrize("starts", [None, [4, 9, 15]])
@pytest.mark.parametrize("variant", VARIANTS)
def test_fast_loss_in_a_cards_arithmetic(card_arithmetic, variant, starts):
    compare(variant, [12, 7], torch.float32, 1e-5, starts=starts)
    compare(variant, [12, 7], torch.bfloat16, 5e-3, starts=starts)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"compiled": True}, {"compiled": True, "cuda_graphs": True}])
def test_fast_loss_on_a_card(options):
    compare(VARIANTS[1], [12, 7], torch.bfloat16, 1e-2, "cuda", **options)
    compare(VARIANTS[-1], [12, 7], torch.bfloat16, 1e-2, "cuda", starts=[4, 9, 15], **options)


@pytest.mark.parametrize(("name", "millions"), [("llama-9m", 9), ("llama-60m", 58), ("llama-1b", 1340)])
def test_presets_have_their_sizes(name, millions):
    assert round(model_spec(name, 32128, 256).parameters / 1e6) == millions


@pytest.mark.parametrize("width", [5, 300, 700])
@pytest.mark.parametrize("window", [None, 150])
def test_attention_by_products_is_torchs_attention(width, window):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, width, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2))
    mask = forward._mask(MicroBatch(torch.zeros(2, width), None), window, torch.float64)
    ours = forward._attend_by_products(q, k, v, mask)
    theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (ours, theirs)))


@pytest.mark.parametrize("kernel", [forward._loss_and_slope, forward._loss_and_slope_by_softmax])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 2e-2)])
def test_the_loss_and_its_slope_hold_where_the_model_is_sure_and_where_it_is_far_off(kernel, dtype, tolerance):
    logits, targets = torch.tensor([[8.0, 0, 0], [200, 0, -1], [1, 2, 3]]), torch.tensor([0, 2, 1])
    exact = logits.double().requires_grad_()
    loss = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    slopes = logits.to(dtype, copy=True)
    assert kernel(slopes, targets).item() == pytest.approx(loss.item(), abs=tolerance)
    torch.testing.assert_close(slopes.double(), torch.autograd.grad(loss, exact)[0], rtol=tolerance, atol=1e-30)
