"""A model's weights, written to or read from a folder that `from_pretrained` opens."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eftdist.errors import BadInput, gist
from eftdist.models.architectures import empty_model, made_ready, model_class, skeleton, without_dropout
from eftdist.models.shapes import FAST
from eftdist.tensor_files import save_tensors

WEIGHTS = "model.safetensors"


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS}.index.json"
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if index.exists():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    raise BadInput(f"{folder} has no {WEIGHTS}. Pickled weights are not opened, because they can run code.")


def check_weights(config: Any, folder: Path) -> None:
    """Checks that the folder has every tensor of this model, in its shape. Only the files' headers are read."""
    found: dict[str, list[int]] = {}
    try:
        for path in _weight_files(folder):
            with safe_open(path, "pt") as file:
                found |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise BadInput(f"the weights in {folder} are damaged: {gist(error)}") from error
    model = skeleton(config)
    for name, param in model.named_parameters():
        shape = found.get(name, "missing")
        # transformers renames some tensors as it loads, and only then can tell what is missing.
        if config.model_type not in FAST:
            shape = found.get(name, found.get(name.removeprefix(f"{model.base_model_prefix}."), list(param.shape)))
        if shape != list(param.shape):
            raise BadInput(
                f"{folder} has {name} as {shape}; this model needs {list(param.shape)}. "
                "--fork-from takes its source's shape unless --model, or a config file, gives another."
            )


def _load_by_transformers(config: Any, dtype: torch.dtype, folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
    verbosity, generation = transformers.logging.get_verbosity(), transformers.GenerationConfig()
    options = {"use_safetensors": True, "output_loading_info": True, "generation_config": generation}
    try:
        transformers.logging.set_verbosity_error()  # it would print a table of the tensors that it passes over
        model, info = model_class(config).from_pretrained(
            folder, config=without_dropout(config), dtype=dtype, **options
        )
    except (RuntimeError, OSError, ValueError, SafetensorError) as error:
        raise BadInput(f"transformers cannot load the weights in {folder}: {gist(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(info["missing_keys"]):
        raise BadInput(f"{folder} has no {missing[0]}, which this model needs")
    return model


@torch.no_grad()
def load_model(config: Any, dtype: torch.dtype, device: torch.device, folder: Path) -> Any:
    if config.model_type not in FAST:
        return made_ready(_load_by_transformers(config, dtype, folder), dtype, device)
    model = empty_model(config, dtype, device)
    params = dict(model.named_parameters())
    unread = set(params)
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in unread & set(file.keys()):
                params[name].copy_(file.get_tensor(name))
                unread.remove(name)
    if unread:
        raise BadInput(f"{folder} has no {min(unread)}, which this model needs")
    return model


def write_model(folder: Path, weights: dict[str, Tensor], config: Any, side_files: dict[str, bytes]) -> list[str]:
    config = copy.deepcopy(config)
    config.dtype = next(iter(weights.values())).dtype
    config.save_pretrained(folder)
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    save_tensors(weights, folder / WEIGHTS)
    return ["config.json", *side_files, WEIGHTS]
