"""One tokenizer for training and for the exported model.

transformers' classes and a bare tokenizer.json disagree on some documents. So a tokenizer is loaded as
`AutoTokenizer` would load it, and from then on only the pipeline that it built is used and saved.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import tokenizers

from eftdist.data import hub
from eftdist.data.documents import Document
from eftdist.data.sources import is_hub_id
from eftdist.errors import BadInput, Failure, gist, unknown
from eftdist.reporter import Reporter
from eftdist.storage import digest, write_text

T5 = "google-t5/t5-base"
T5_SIZE = 32_100
# A folder with a file of this name holds a run's own tokenizer, which transformers must not get a chance to change.
AS_SAVED = "tokenizer-as-saved"
_FILES = ("tokenizer.json", "tokenizer_config.json")
_HUB_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "spiece.model", "vocab.*"]
_END_TOKENS = ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]", "[SEP]")
_MARGIN = 64  # breaks between the ids that are kept and the end of the text that was tokenized


@dataclass(frozen=True)
class Tokenizer:
    pipeline: tokenizers.Tokenizer
    end_token: str

    @property
    def end(self) -> int:
        end = self.pipeline.token_to_id(self.end_token)
        assert end is not None
        return end

    @cached_property
    def size(self) -> int:
        return max(self.pipeline.get_vocab().values()) + 1

    def identity(self) -> str:
        # tokenizers reads a unigram's scores back with the last bit of a float64 changed, so they count as float32.
        pipeline = json.loads(self.pipeline.to_str(), parse_float=lambda score: float(np.float32(score)))
        return digest([pipeline, self.end_token])

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        """Decodes ids. `bytes` is decoded here, since its own decoder would lose a whole text to one invalid byte."""
        if self.size == 257 and self.pipeline.token_to_id("<0xFF>") == 255:
            return bytes(each for each in ids if each < 256)
        return self.pipeline.decode(ids).encode()

    def encode(self, documents: Sequence[Document], keep: int | None = None) -> list[list[int]]:
        """Gives each document's ids with the end token appended, or the first `keep` of those. It uses every core."""
        texts = {index: text for index, text in enumerate(documents) if isinstance(text, str)}
        rows = {index: ids for index, ids in enumerate(documents) if not isinstance(ids, str)}
        if keep:
            rows |= self._openings(texts, keep)
        rest = {index: text for index, text in texts.items() if index not in rows}
        rows |= zip(rest, (each.ids for each in self.pipeline.encode_batch_fast(list(rest.values()))), strict=True)
        end = self.end
        return [(ids if ids[-1:] == [end] else [*ids, end])[:keep] for _, ids in sorted(rows.items())]

    def _openings(self, texts: dict[int, str], keep: int) -> dict[int, list[int]]:
        """Gives the first `keep` ids of each text that is so long that only its opening needs tokenizing."""
        found: dict[int, list[int]] = {}
        length = 8 * (keep + 2 * _MARGIN)
        while texts := {index: text for index, text in texts.items() if index not in found and len(text) > 2 * length}:
            # How a run of white space is split depends on what ends it, so none is cut short.
            encodings = self.pipeline.encode_batch([text[:length].rstrip() for text in texts.values()])
            found |= {i: each.ids[:keep] for i, each in zip(texts, encodings, strict=True) if self._settled(each, keep)}
            length *= 4
        return found

    def _settled(self, encoding: tokenizers.Encoding, keep: int) -> bool:
        """Whether no text that follows can change the first `keep` ids. A model never looks across a break, and the
        margin of breaks is for the normalizer and the pre-tokenizer, which look a few characters ahead."""
        after = pairwise(zip(encoding.word_ids[keep:], encoding.tokens[keep:], strict=True))
        breaks = (
            word != next_word or (self._joins is not None and token[-1:] + next_token[:1] not in self._joins)
            for (word, token), (next_word, next_token) in after
        )
        return len(list(islice(filter(None, breaks), _MARGIN))) == _MARGIN

    @cached_property
    def _joins(self) -> set[str] | None:
        """The pairs of characters that stand side by side in some token. Any other pair is a break even within a word,
        which matters to tokenizers that take a whole text as one. None for a model that judges a word as a whole."""
        model = self.pipeline.model
        marks_words = getattr(model, "continuing_subword_prefix", None) or getattr(model, "end_of_word_suffix", None)
        if marks_words or not isinstance(model, tokenizers.models.BPE | tokenizers.models.Unigram):
            return None
        return {token[at : at + 2] for token in self.pipeline.get_vocab() for at in range(len(token) - 1)}

    def files(self) -> dict[str, bytes]:
        """Gives the files from which transformers loads this tokenizer."""
        special = {"eos_token": self.end_token, "pad_token": self.end_token}
        inputs = {"model_input_names": ["input_ids", "attention_mask"]}
        config = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special, **inputs}, indent=1) + "\n"
        return {_FILES[0]: self.pipeline.to_str().encode(), _FILES[1]: config.encode()}

    def save(self, folder: Path) -> None:
        for name, content in self.files().items():
            write_text(folder / name, content.decode())


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    """Reads the files that `Tokenizer.save` wrote."""
    return {name: (folder / name).read_bytes() for name in _FILES}


def copy_tokenizer(source: Path, target: Path) -> None:
    for name, content in tokenizer_files(source).items():
        (target / name).write_bytes(content)


def saved_tokenizer(folder: Path) -> Tokenizer:
    """Loads a tokenizer that `Tokenizer.save` wrote."""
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


def _download(name: str, wanted: list[str], reporter: Reporter) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import filter_repo_objects

    cached = try_to_load_from_cache(name, _FILES[0])
    if isinstance(cached, str):
        return Path(cached).parent
    what = f"the tokenizer {name}"
    model = hub.ask(what, partial(HfApi().model_info, name, expand=["siblings"]), reporter)
    listing = model.siblings or []
    # tokenizer.json comes last, so that finding it in the cache means that the rest is there too.
    files = sorted(
        filter_repo_objects([file.rfilename for file in listing], allow_patterns=wanted), key=_FILES[0].__eq__
    )
    if not files:
        raise BadInput(f"{name} has no tokenizer files")
    with hub.no_progress_bars():
        return [Path(hub.with_retries(what, partial(hf_hub_download, name, file), reporter)) for file in files][
            -1
        ].parent


def load_tokenizer(name: str, reporter: Reporter | None = None) -> Tokenizer:
    """`name` is `t5`, `bytes`, a folder, a tokenizer.json, or a model's id on the hub."""
    if name == "bytes":
        return _bytes()
    path = Path(name)
    if (path / AS_SAVED).is_file():
        return saved_tokenizer(path)
    if name != "t5" and not path.exists() and not is_hub_id(name):
        raise unknown("tokenizer or path", name, ["t5", "bytes"])
    try:
        if name == "t5" or not path.exists():
            path = _download(T5 if name == "t5" else name, [*_HUB_FILES, "merges.txt"], reporter or Reporter())
        if path.is_file() and path.suffix.lower() == ".json" and not path.with_name(_FILES[1]).exists():
            pipeline, end = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")), None
        else:
            from transformers import AutoTokenizer, PreTrainedTokenizerFast
            from transformers.models.auto.tokenization_auto import get_tokenizer_config

            folder = path if path.is_dir() else path.parent
            # Ours are saved with this class, which AutoTokenizer would overrule beside a qwen2 model.
            plain = get_tokenizer_config(folder).get("tokenizer_class") == "PreTrainedTokenizerFast"
            kind = PreTrainedTokenizerFast if plain else AutoTokenizer
            loaded = kind.from_pretrained(folder, trust_remote_code=False)
            pipeline, end = loaded.backend_tokenizer, loaded.eos_token
    except Failure:
        raise
    except Exception as error:  # tokenizers raises the bare class
        cause = gist(error) if Path(name).exists() else hub.explain(error)
        raise BadInput(f"cannot load the tokenizer {name}: {cause}") from error
    if pipeline.get_vocab_size(with_added_tokens=False) < 8:  # transformers makes one up from a config.json alone
        raise BadInput(f"{name} has no tokenizer files")
    end = next((token for token in (end, *_END_TOKENS) if token and pipeline.token_to_id(token) is not None), None)
    if end is None:
        raise BadInput(f"the tokenizer {name} has no end token. Name one as eos_token in its tokenizer_config.json.")
    pipeline.no_truncation()
    pipeline.no_padding()
    return Tokenizer(pipeline, end)
