"""A model's shape: a preset's, or the part of a Llama config.json that decides what it computes."""

import difflib
import json
from pathlib import Path
from typing import Any

from eftdist.config_files import read_mapping, shipped
from eftdist.errors import BadInput, unknown
from eftdist.units import parse_count, parse_number, parse_switch

Shape = dict[str, Any]

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_MAX_SIZE = 2**20


def _size(value: Any) -> int:
    if not 1 <= parse_count(value) <= _MAX_SIZE:
        raise ValueError(f"from 1 to {_MAX_SIZE:,}")
    return parse_count(value)


def _rope(value: Any) -> Any:
    """Numbers again, where a YAML file gave their text."""
    if isinstance(value, dict):
        return {key: _rope(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rope(item) for item in value]
    return (
        json.loads(value) if isinstance(value, str) and (value[:1].isdigit() or value in ("true", "false")) else value
    )


_KEYS: dict[str, Any] = (
    dict.fromkeys((*_SIZES, "num_key_value_heads", "head_dim"), _size)
    | dict.fromkeys(("rms_norm_eps", "rope_theta", "initializer_range"), parse_number)
    | dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), parse_switch)
    | {"max_position_embeddings": parse_count, "hidden_act": str, "rope_scaling": _rope, "rope_parameters": _rope}
)


def _checked(config: dict[str, Any], source: object) -> Shape:
    if str(config.get("model_type") or "llama").strip().lower() != "llama":
        raise BadInput(f"{source} describes a {config['model_type']} model, and eftdist trains Llama only")
    if config.get("attention_dropout") not in (None, 0, "0", "0.0") or config.get("quantization_config"):
        raise BadInput(f"{source}: attention_dropout and quantization_config are not supported; remove them")
    shape: Shape = {}
    for key, value in config.items():
        # Real configs hold many keys that don't matter here, so only a near miss counts as a typo.
        if key not in _KEYS and difflib.get_close_matches(str(key).lower(), _KEYS, cutoff=0.9):
            raise BadInput(f"{source}: {unknown('key', key, _KEYS)}")
        try:
            shape |= {key: _KEYS[key](value)} if key in _KEYS and value is not None else {}
        except ValueError as error:
            raise BadInput(f"{source}: {key} must be {error}, not {str(value)[:80]!r}") from error
    if missing := [key for key in _SIZES if key not in shape]:
        raise BadInput(f"{source} lacks {', '.join(missing)}")
    hidden, heads = shape["hidden_size"], shape["num_attention_heads"]
    if hidden % heads or shape.get("head_dim", hidden // heads) % 2:
        raise BadInput(f"{source}: hidden_size {hidden} must split into {heads} heads of an even size")
    if heads % shape.get("num_key_value_heads", heads):
        raise BadInput(f"{source}: num_key_value_heads must divide num_attention_heads")
    return shape


def find_model(model: str | dict[str, Any]) -> str | Shape:
    """A preset's name, or a checked shape. config.yaml holds this, and so needs no other file."""
    if isinstance(model, dict):
        return _checked(model, "model")
    presets, name, path = shipped("models.yaml"), model.strip().lower().replace("_", "-"), Path(model)
    if name in presets:
        return name
    if path.exists() or path.suffix.lower() == ".json":
        path = path / "config.json" if path.is_dir() else path
        return _checked(read_mapping(path), path)
    raise unknown("model", model, presets)


def shape_of(model: str | Shape) -> Shape:
    return shipped("models.yaml")[model] if isinstance(model, str) else model


def model_label(model: str | Shape) -> str:
    return model if isinstance(model, str) else f"llama-{model['hidden_size']}x{model['num_hidden_layers']}"


def padded_vocabulary(tokens: int) -> int:
    return -(-tokens // 128) * 128


def block_parameters(shape: Shape) -> int:
    """In all the transformer blocks, and the last norm."""
    hidden, inner, heads = shape["hidden_size"], shape["intermediate_size"], shape["num_attention_heads"]
    head = shape.get("head_dim", hidden // heads)
    query, key = heads * head, shape.get("num_key_value_heads", heads) * head
    block = hidden * (2 * query + 2 * key + 3 * inner + 2)
    block += (query + 2 * key + hidden) * shape.get("attention_bias", False)
    block += (2 * inner + hidden) * shape.get("mlp_bias", False)
    return shape["num_hidden_layers"] * block + hidden


def body_size(model: str | Shape) -> int:
    """The parameters outside the tables, by which a model's nearest preset is found."""
    return block_parameters(shape_of(model))


def parameters(shape: Shape, vocabulary: int) -> int:
    tables = 1 if shape.get("tie_word_embeddings") else 2
    return block_parameters(shape) + tables * vocabulary * shape["hidden_size"]


def flops_per_token(shape: Shape, vocabulary: int, seq_len: int) -> int:
    """Forward and backward, as PaLM counts them for MFU: 6 a multiplied weight, and attention's products."""
    attention = 12 * shape["num_hidden_layers"] * shape["hidden_size"] * seq_len
    return 6 * (block_parameters(shape) + vocabulary * shape["hidden_size"]) + attention
