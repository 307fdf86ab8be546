"""One tokenizer for training and for the exported model.

transformers' classes and a bare tokenizer.json disagree on some documents. So a tokenizer is loaded as
`AutoTokenizer` would load it, and from then on only the pipeline that it built is used and saved.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from eftdist.data import hub
from eftdist.data.sources import is_hub_id
from eftdist.errors import BadInput, gist, unknown
from eftdist.storage import digest, write_json, write_text

T5 = "google-t5/t5-base"
T5_SIZE = 32_100
_FILES = ("tokenizer.json", "tokenizer_config.json")
_HUB_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "spiece.model", "vocab.*"]
_END_TOKENS = ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]", "[SEP]")


@dataclass(frozen=True)
class Tokenizer:
    pipeline: tokenizers.Tokenizer
    end_token: str

    @property
    def end(self) -> int:
        end = self.pipeline.token_to_id(self.end_token)
        assert end is not None
        return end

    @property
    def size(self) -> int:
        return max(self.pipeline.get_vocab().values()) + 1

    def identity(self) -> str:
        # tokenizers reads a unigram's scores back with the last bit of a float64 changed, so they count as float32.
        pipeline = json.loads(self.pipeline.to_str(), parse_float=lambda score: float(np.float32(score)))
        return digest([pipeline, self.end_token])

    def encode(self, documents: list[str]) -> list[list[int]]:
        """Each document's ids, closed by the end token. This uses every core."""
        end, rows = self.end, (encoding.ids for encoding in self.pipeline.encode_batch_fast(documents))
        return [ids if ids[-1:] == [end] else [*ids, end] for ids in rows]

    def save(self, folder: Path) -> None:
        write_text(folder / _FILES[0], self.pipeline.to_str())
        special = {"eos_token": self.end_token, "pad_token": self.end_token}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        write_json(folder / _FILES[1], {"tokenizer_class": "PreTrainedTokenizerFast", **special, **inputs})


def copy_tokenizer(source: Path, target: Path) -> None:
    for name in _FILES:
        shutil.copyfile(source / name, target / name)


def saved_tokenizer(folder: Path) -> Tokenizer:
    """One that `Tokenizer.save` wrote."""
    try:
        pipeline, config = ((folder / name).read_text(encoding="utf-8") for name in _FILES)
        return Tokenizer(tokenizers.Tokenizer.from_str(pipeline), json.loads(config)["eos_token"])
    except Exception as error:  # tokenizers raises the bare class
        raise BadInput(f"the tokenizer in {folder} is damaged: {gist(error)}") from error


def _bytes() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    pipeline.decoder = tokenizers.decoders.ByteFallback()
    pipeline.add_special_tokens(["</s>"])
    return Tokenizer(pipeline, "</s>")


def _download(name: str, wanted: list[str]) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

    cached = try_to_load_from_cache(name, _FILES[0])
    if isinstance(cached, str):
        return Path(cached).parent
    listing = hub.ask(f"the tokenizer {name}", lambda: HfApi().model_info(name)).siblings or []
    # tokenizer.json comes last, so that finding it in the cache means that the rest is there too.
    files = sorted(
        filter_repo_objects([file.rfilename for file in listing], allow_patterns=wanted), key=_FILES[0].__eq__
    )
    if not files:
        raise BadInput(f"{name} has no tokenizer files")
    with disable_progress_bars():
        return [Path(hf_hub_download(name, file)) for file in files][-1].parent


def load_tokenizer(name: str) -> Tokenizer:
    """`t5`, `bytes`, a folder, a tokenizer.json, or a model's id on the hub."""
    if name == "bytes":
        return _bytes()
    path = Path(name)
    if name != "t5" and not path.exists() and not is_hub_id(name):
        raise unknown("tokenizer or path", name, ["t5", "bytes"])
    try:
        if name == "t5" or not path.exists():
            path = _download(T5 if name == "t5" else name, [*_HUB_FILES, "merges.txt"])
        if path.is_file() and path.suffix.lower() == ".json" and not path.with_name(_FILES[1]).exists():
            pipeline, end = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")), None
        else:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(path if path.is_dir() else path.parent, trust_remote_code=False)
            pipeline, end = loaded.backend_tokenizer, loaded.eos_token
    except BadInput:
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise BadInput(f"cannot load the tokenizer {name}: {gist(error)}") from error
    if pipeline.get_vocab_size(with_added_tokens=False) < 8:  # transformers makes one up from a config.json alone
        raise BadInput(f"{name} has no tokenizer files")
    end = next((token for token in (end, *_END_TOKENS) if token and pipeline.token_to_id(token) is not None), None)
    if end is None:
        raise BadInput(f"the tokenizer {name} has no end token. Name one as eos_token in its tokenizer_config.json.")
    pipeline.no_truncation()
    pipeline.no_padding()
    return Tokenizer(pipeline, end)
