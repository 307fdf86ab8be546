"""Adds to a config.json the keys by which transformers 4, and the programs built on it, know its settings.

transformers 5 writes `rope_parameters` and `dtype` alone. Version 4 ignores both without a word, and so runs the model
with a default RoPE. Version 5 reads either spelling.
"""

import json
from pathlib import Path
from typing import Any

from eftdist.storage import write_text

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_BY_LAYER_TYPE = ("gemma3_text", "olmo3")  # in version 4, their RoPE keys describe the layers of full attention


def _rope_keys(kind: str, rope: dict[str, Any]) -> dict[str, Any]:
    keys = {}
    if kind in _BY_LAYER_TYPE and "full_attention" in rope:
        keys = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]} if kind == "gemma3_text" else {}
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return {}
    keys |= {name: rope[name] for name in _NOT_SCALING if name in rope}
    if kind.startswith("gpt_neox"):
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    if rope.get("rope_type", "default") == "default":
        return keys
    if kind == "phi3" and "factor" not in rope:  # version 4 takes exactly these three
        scaling = {"type": rope["rope_type"]} | {name: rope[name] for name in ("short_factor", "long_factor")}
    else:
        scaling = {name: value for name, value in rope.items() if name not in _NOT_SCALING}
    return keys | {"rope_scaling": scaling}


def add_older_keys(path: Path) -> None:
    config = json.loads(path.read_bytes())
    older = _rope_keys(config.get("model_type", ""), config.get("rope_parameters") or {})
    older |= {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    write_text(path, json.dumps(config | older, indent=2, sort_keys=True) + "\n")
