import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eftdist.models import forward
from eftdist.models.batch import MicroBatch
from eftdist.models.forward import FastLoss, reference_loss
from eftdist.models.shapes import find_model, parameters, shape_of
from eftdist.models.weights import build_model, llama_config

SHAPE = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = [
    {},
    {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 500.0},
    {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "hidden_act": "gelu"},
    {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 8}},
]


def compare(variant, lengths, dtype, tolerance, device="cpu", **options):
    shape = find_model(SHAPE | variant | {"initializer_range": 0.2})
    model = build_model(llama_config(shape, 128, 12, 0), dtype, torch.device(device), 0)
    assert sum(param.numel() for param in model.parameters()) == parameters(shape, 128)
    ids = torch.randint(128, (len(lengths), 12), generator=torch.Generator().manual_seed(0))
    places = torch.from_numpy(np.flatnonzero(np.arange(12) < np.array(lengths)[:, None] - 1))
    batch, results = MicroBatch(ids, places).to(torch.device(device)), []
    fast = FastLoss(model, **{"compiled": False, "recompute": False} | options)
    for loss in (reference_loss(model, batch), fast(batch)):
        grads = torch.autograd.grad(loss * 0.3, list(model.parameters()))
        results.append((loss.item(), torch.cat([grad.float().flatten() for grad in grads])))
    assert results[1][0] == pytest.approx(results[0][0], rel=tolerance)
    assert (results[1][1] - results[0][1]).norm() < 10 * tolerance * results[0][1].norm()


@settings(max_examples=15)
@given(st.sampled_from(VARIANTS), st.lists(st.integers(2, 12), min_size=1, max_size=3), st.booleans())
def test_fast_loss_and_gradients_match_transformers(variant, lengths, recompute):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(forward.HEAD_CHUNK, "cpu", 5)
        compare(variant, lengths, torch.float32, 1e-5, recompute=recompute)


def test_fast_loss_in_bf16():
    compare({}, [12, 7], torch.bfloat16, 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"compiled": True}, {"compiled": True, "cuda_graphs": True}])
def test_fast_loss_on_a_card(options):
    compare(VARIANTS[1], [12, 7], torch.bfloat16, 1e-2, "cuda", **options)


@pytest.mark.parametrize(("name", "millions"), [("llama-9m", 9), ("llama-60m", 58), ("llama-1b", 1340)])
def test_presets_have_their_sizes(name, millions):
    assert round(parameters(shape_of(name), 32128) / 1e6) == millions
