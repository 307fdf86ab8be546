"""Tiny models of architectures that differ in what a trainer can get wrong."""

from eftdist.models.shapes import find_model
from eftdist.models.spec import model_spec

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
ZOO = {
    "llama": SIZES | {"attention_dropout": 0.1},
    "mistral": GROUPED | {"sliding_window": None},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED,
    "gpt2": {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 64},  # Conv1D, positions, dropout, tied
    "gpt_neox": SIZES,  # its tensors are renamed as they load
    "opt": SIZES | {"ffn_dim": 64, "word_embed_proj_dim": 16, "layerdrop": 0.2},  # narrower tables
    "gemma2": GROUPED | {"sliding_window": 4},  # gains start at 0, and the embedding has a buffer
    "phi3": GROUPED,  # its default pad lies outside a small vocabulary
    "apertus": GROUPED,  # its file holds buffers
    "bloom": {"hidden_size": 32, "n_head": 2, "n_layer": 2},  # eager attention, and no positions
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # no attention
}


def shape_for(kind):
    return {"model_type": kind} | ZOO[kind]


def spec_of(kind, vocabulary=128, seq_len=12):
    return model_spec(find_model(shape_for(kind)), vocabulary, seq_len)
