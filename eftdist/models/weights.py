"""A model's weights, written to or read from a folder that `from_pretrained` opens."""

import copy
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from eftdist.config_files import read_mapping
from eftdist.errors import BadInput, gist
from eftdist.models.architectures import empty_model, made_ready, model_class, skeleton, without_dropout
from eftdist.models.older_keys import add_older_keys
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


def _stored_tensors(folder: Path) -> dict[str, tuple[Path, list[int]]]:
    """Gives each tensor's file and shape. Only the files' headers are read."""
    found: dict[str, tuple[Path, list[int]]] = {}
    try:
        for path in _weight_files(folder):
            with safe_open(path, "pt") as file:
                found |= {name: (path, file.get_slice(name).get_shape()) for name in list(file.keys())}
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise BadInput(f"the weights in {folder} are damaged: {gist(error)}") from error
    return found


def _read(name: str, stored: dict[str, tuple[Path, list[int]]]) -> Tensor:
    with safe_open(stored[name][0], "pt") as file:
        return file.get_tensor(name)


def _vocabulary_parameters(model: Any) -> list[str]:
    """Names the parameters that have a row for each token: the embedding, the output head and any bias of that."""
    names = {module: name for name, module in model.named_modules()}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [f"{names[module]}.{name}" for module in ends for name, _ in module.named_parameters()]


def _stored_name(name: str, model: Any, stored: Container[str]) -> str | None:
    """A tied pair may be stored under either of its names, and old files leave out a prefix such as `transformer.`."""
    pair = _vocabulary_parameters(model)[:2]
    names = [name, *pair] if getattr(model.config, "tie_word_embeddings", False) and name in pair else [name]
    if model.config.model_type not in FAST:
        names += [each.removeprefix(f"{model.base_model_prefix}.") for each in names]
    return next((each for each in names if each in stored), None)


def has_own_head(config: Any, folder: Path) -> bool:
    """Whether the config ties the output head to the embedding, while the folder holds two different tensors."""
    if not getattr(config, "tie_word_embeddings", False):
        return False
    model, stored = skeleton(config), _stored_tensors(folder)
    embedding, head = _vocabulary_parameters(model)[:2]
    names = [next((x for x in (name, name.partition(".")[2]) if x in stored), None) for name in (embedding, head)]
    return bool(names[0] and names[1]) and not torch.equal(*(_read(str(name), stored).float() for name in names))


def check_weights(config: Any, folder: Path) -> None:
    """Checks that the folder has every tensor of this model, in its shape. The model may have more tokens."""
    model, stored = skeleton(config), _stored_tensors(folder)
    may_grow = _vocabulary_parameters(model)
    for name, param in model.named_parameters():
        found, needed = _stored_name(name, model, stored), list(param.shape)
        if not found and config.model_type not in FAST:
            continue  # transformers renames some tensors as it loads, and only then can tell what is missing
        shape: Any = stored[found][1] if found else "missing"
        if shape != needed and not (name in may_grow and shape[1:] == needed[1:] and shape[:1] < needed[:1]):
            raise BadInput(
                f"{folder} has {name} as {shape}; this model needs {needed}. "
                "--fork-from takes its source's shape unless --model, or a config file, gives another."
            )


def _fill_new_rows(param: Tensor, known: int) -> None:
    """New tokens start at the mean of the known ones, so that they hardly change what the model predicts. numpy adds
    the rows in order, so every node gets the same bits."""
    if known < len(param):
        param[known:] = torch.as_tensor(param[:known].float().cpu().numpy().mean(0, dtype="float64"))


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


def _load_and_grow(config: Any, dtype: torch.dtype, folder: Path) -> Any:
    stored_config = copy.deepcopy(config)
    stored_config.vocab_size = read_mapping(folder / "config.json").get("vocab_size", config.vocab_size)
    model = _load_by_transformers(stored_config, dtype, folder)
    if stored_config.vocab_size < config.vocab_size:
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(config.vocab_size, mean_resizing=False)
        for name in _vocabulary_parameters(model):
            _fill_new_rows(model.get_parameter(name), stored_config.vocab_size)
    return model


@torch.no_grad()
def load_model(config: Any, dtype: torch.dtype, device: torch.device, folder: Path) -> Any:
    if config.model_type not in FAST:
        return made_ready(_load_and_grow(config, dtype, folder), dtype, device)
    model, stored = empty_model(config, dtype, device), _stored_tensors(folder)
    check_weights(config, folder)
    for name, param in model.named_parameters():
        tensor = _read(str(_stored_name(name, model, stored)), stored)
        param[: len(tensor)] = tensor
        _fill_new_rows(param, len(tensor))
    return model


def write_model(folder: Path, weights: dict[str, Tensor], config: Any, side_files: dict[str, bytes]) -> list[str]:
    config = copy.deepcopy(config)
    config.dtype = next(iter(weights.values())).dtype
    config.save_pretrained(folder)
    add_older_keys(folder / "config.json")
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    if config.model_type not in FAST:  # transformers 5 renames some tensors, and all other programs know the old names
        weights = {name: x.contiguous() for name, x in revert_weight_conversion(skeleton(config), weights).items()}
    save_tensors(weights, folder / WEIGHTS)
    return ["config.json", *side_files, WEIGHTS]
