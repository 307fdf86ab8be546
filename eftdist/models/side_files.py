"""What a model's folder holds beside its weights and config: the tokenizer, its chat template, and how to generate."""

import json
import tempfile
from pathlib import Path
from typing import Any

from eftdist.data.tokenizer import saved_tokenizer
from eftdist.errors import BadInput, gist

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
GENERATION = "generation_config.json"
_TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Reads the side files of a token folder or a checkpoint."""
    return {name: (folder / name).read_bytes() for name in (*TOKENIZER_FILES, GENERATION) if (folder / name).is_file()}


def _tokenizer_settings(source: Path) -> dict[str, Any]:
    """Collects the source's tokenizer settings, from whichever files hold them, as keys of tokenizer_config.json."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    settings = {name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS} | tokenizer.special_tokens_map
    unnamed = [token for token in tokenizer.all_special_tokens if token not in tokenizer.special_tokens_map.values()]
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    optional = {"additional_special_tokens": unnamed, "chat_template": template}
    return settings | {name: value for name, value in optional.items() if value}


def inherit(own: dict[str, bytes], source: Path) -> dict[str, bytes]:
    """Adds to the run's own tokenizer files what a source model with the same tokenizer has beside them."""
    try:
        config = json.loads(own[TOKENIZER_FILES[1]]) | _tokenizer_settings(source)
    except Exception as error:  # transformers raises many kinds
        raise BadInput(f"cannot load the tokenizer in {source}: {gist(error)}") from error
    generation = {GENERATION: (source / GENERATION).read_bytes()} if (source / GENERATION).is_file() else {}
    return own | {TOKENIZER_FILES[1]: (json.dumps(config, indent=1) + "\n").encode()} | generation


def is_misread(side_files: dict[str, bytes], config: Any) -> bool:
    """For some model types, such as qwen2, AutoTokenizer overrules the class that a folder names."""
    from transformers import AutoTokenizer

    text = "Two  words, 1234 and é.\n"
    with tempfile.TemporaryDirectory() as folder:
        for name, content in side_files.items():
            Path(folder, name).write_bytes(content)
        expected = saved_tokenizer(Path(folder)).pipeline.encode(text).ids
        try:
            return AutoTokenizer.from_pretrained(folder, config=config)(text).input_ids != expected
        except Exception:  # tokenizers raises the bare class, where one kind's vocabulary makes no other's
            return True
