"""transformers' Llama: made from a seed, and written to or read from a folder that `from_pretrained` opens."""

import copy
import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from eftdist.errors import BadInput, gist
from eftdist.models.shapes import Shape

WEIGHTS = "model.safetensors"


def llama_config(shape: Shape, vocabulary: int, seq_len: int, end_token: int) -> LlamaConfig:
    """Checked by building the model without its weights."""
    given = {"tie_word_embeddings": False, "max_position_embeddings": max(seq_len, 2048)} | copy.deepcopy(shape)
    try:
        config = LlamaConfig(**given, vocab_size=vocabulary, bos_token_id=None, eos_token_id=end_token)
        config.architectures = ["LlamaForCausalLM"]
        skeleton(config)
    except Exception as error:  # transformers raises many kinds
        raise BadInput(f"transformers cannot build this model: {type(error).__name__}: {gist(error)}") from error
    return config


def skeleton(config: LlamaConfig) -> LlamaForCausalLM:
    with torch.device("meta"):
        return LlamaForCausalLM(config)


@torch.no_grad()
def build_model(config: LlamaConfig, dtype: torch.dtype, device: torch.device, seed: int) -> LlamaForCausalLM:
    """Drawn in float32 on the host, a tensor at a time: a seed gives the same start on any device, in any precision."""
    model = skeleton(config).to(dtype).to_empty(device=device)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)  # its frequencies stay in float32
    generator = torch.Generator().manual_seed(seed)
    for name, param in model.named_parameters():
        if param.ndim > 1:
            param.copy_(torch.empty(param.shape).normal_(0, config.initializer_range, generator=generator))
        else:
            param.fill_(0 if name.endswith("bias") else 1)
    return model


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS}.index.json"
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if index.exists():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    raise BadInput(f"{folder} has no {WEIGHTS}. Pickled weights are not opened, because they can run code.")


def check_weights(config: LlamaConfig, folder: Path) -> None:
    """That the folder has every tensor of this model, in its shape. Only the files' headers are read."""
    found: dict[str, list[int]] = {}
    try:
        for path in _weight_files(folder):
            with safe_open(path, "pt") as file:
                found |= {name: file.get_slice(name).get_shape() for name in list(file.keys())}
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise BadInput(f"the weights in {folder} are damaged: {gist(error)}") from error
    for name, param in skeleton(config).named_parameters():
        if found.get(name) != list(param.shape):
            raise BadInput(f"{folder} has {name} as {found.get(name, 'missing')}; this model needs {list(param.shape)}")


@torch.no_grad()
def load_weights(model: LlamaForCausalLM, folder: Path) -> None:
    params = dict(model.named_parameters())
    for path in _weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in params.keys() & set(file.keys()):
                params[name].copy_(file.get_tensor(name))


def write_model(
    folder: Path, weights: dict[str, Tensor], config: LlamaConfig, side_files: dict[str, bytes]
) -> list[str]:
    config = copy.deepcopy(config)
    config.dtype = next(iter(weights.values())).dtype
    config.save_pretrained(folder)
    for name, content in side_files.items():
        (folder / name).write_bytes(content)
    save_tensors(weights, folder / WEIGHTS)
    return ["config.json", *side_files, WEIGHTS]


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    # Views of one flat buffer don't overlap, but safetensors refuses them unless each seems to own its memory.
    separate = {name: torch.from_dlpack(tensor.detach().cpu()) for name, tensor in tensors.items()}
    try:
        save_file(separate, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(gist(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
