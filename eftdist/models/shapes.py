"""A model's shape: a preset's, or the part of a config.json that decides what it computes.

No torch is imported, so that a typo shows at once.
"""

import difflib
import json
import math
import re
from pathlib import Path
from typing import Any

from eftdist.config_files import read_mapping, shipped
from eftdist.errors import BadInput, unknown
from eftdist.models import hub
from eftdist.units import parse_count, parse_number, parse_switch

Shape = dict[str, Any]  # it has a model_type unless it is Llama's

FAST = ("llama", "mistral", "qwen2", "qwen3")  # the model types whose blocks forward.py computes
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_MAX_SIZE = 2**20
_WIDTH_KEYS = ("hidden_size", "n_embd", "n_embed", "d_model")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
# Keys that could name code to fetch and run, that follow from the tokenizer and precision, or that compute nothing.
_LEFT_OUT = re.compile(
    r"_(?!_float__).*|auto_map|custom_pipelines|.*_implementation|transformers.*|quantization_config"
    r"|vocab_size|(bos|eos|pad)_token_id|tokenizer_class|(torch_)?dtype"
    r"|architectures|id2label|label2id|task_specific_params|use_cache|gradient_checkpointing|return_dict|output_[ah].*s"
)


def _size(value: Any) -> int:
    if not 1 <= parse_count(value) <= _MAX_SIZE:
        raise ValueError(f"from 1 to {_MAX_SIZE:,}")
    return parse_count(value)


def _typed(value: Any) -> Any:
    """Restores numbers and booleans, which our YAML loader leaves as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items() if not _LEFT_OUT.fullmatch(str(key))}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str) and (_NUMBER.fullmatch(value) or value.lower() in ("true", "false")):
        value = json.loads(value.lower())
    # JSON has no infinity, and this is how transformers writes it.
    return {"__float__": json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value


_KEYS: dict[str, Any] = (
    dict.fromkeys((*_SIZES, "num_key_value_heads", "head_dim"), _size)
    | dict.fromkeys(("rms_norm_eps", "rope_theta", "initializer_range"), parse_number)
    | dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), parse_switch)
    | {"max_position_embeddings": parse_count, "hidden_act": str, "rope_scaling": _typed, "rope_parameters": _typed}
    | {"attention_dropout": parse_number, "original_max_position_embeddings": parse_count}
)


def _llama_keys(config: dict[str, Any], source: object) -> Shape:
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
    return {key: value for key, value in shape.items() if value or key != "attention_dropout"}


def _first(shape: Shape, keys: tuple[str, ...]) -> Any:
    return next((shape[key] for key in keys if key in shape), None)


def _checked(config: dict[str, Any], source: object) -> Shape:
    kind = str(config.get("model_type") or "llama").strip().lower()
    if not re.fullmatch(r"[\w-]{1,80}", kind):
        raise BadInput(f"{source}: {kind[:80]!r} is no model_type")
    if config.get("quantization_config"):
        raise BadInput(f"{source} describes a quantized model, which cannot be trained; use the unquantized one")
    if kind == "llama":
        return _llama_keys(config, source)
    kind = "ministral" if kind == "mistral" and config.get("layer_types") else kind  # as AutoConfig reads it
    shape = _typed(config) | {"model_type": kind} | (_llama_keys(config, source) if kind in FAST else {})
    for key in shape.keys() & {*_WIDTH_KEYS, *_DEPTH_KEYS, "sliding_window"}:
        if shape[key] is not None and not (isinstance(shape[key], int) and 1 <= shape[key] <= _MAX_SIZE):
            raise BadInput(f"{source}: {key} must be from 1 to {_MAX_SIZE:,}, not {str(shape[key])[:80]!r}")
    return shape


def find_model(model: str | dict[str, Any]) -> str | Shape:
    """Gives a preset's name, or a checked shape. config.yaml holds this, and so needs no other file, nor the hub."""
    if isinstance(model, dict):
        return _checked(model, "model")
    presets, name, path = shipped("models.yaml"), model.strip().lower().replace("_", "-"), Path(model)
    if name in presets:
        return name
    if path.exists() or path.suffix.lower() == ".json":
        path = path / "config.json" if path.is_dir() else path
        return _checked(read_mapping(path), path)
    if published := hub.hub_id(path):
        return _checked(read_mapping(hub.download(published, hub.CONFIG) / "config.json"), published)
    raise unknown("model", model, presets)


def shape_of(model: str | Shape) -> Shape:
    return shipped("models.yaml")[model] if isinstance(model, str) else model


def model_type(shape: Shape) -> str:
    return shape.get("model_type", "llama")


def model_label(model: str | Shape) -> str:
    if isinstance(model, str):
        return model
    width, depth = _first(model, _WIDTH_KEYS), _first(model, _DEPTH_KEYS)
    return model_type(model) + (f"-{width}x{depth}" if width and depth else "")


def padded_vocabulary(tokens: int) -> int:
    return -(-tokens // 128) * 128
