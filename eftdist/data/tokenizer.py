"""One tokenizer for training and for the exported model.

transformers' classes and a bare tokenizer.json disagree on some documents. So a tokenizer is loaded as
`AutoTokenizer` would load it, and from then on only the pipeline that it built is used and saved.
"""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from eftdist.data import hub
from eftdist.data.names import is_hub_id
from eftdist.errors import BadInput, Failure, gist, unknown
from eftdist.reporter import Reporter
from eftdist.storage import digest, write_bytes

T5 = "google-t5/t5-base"
T5_SIZE = 32_100
GPT2, GPT2_SIZE = "openai-community/gpt2", 50_257
# A folder with a file of this name holds a run's own tokenizer, which transformers must not get a chance to change.
AS_SAVED = "tokenizer-as-saved"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
SENTENCEPIECE = "tokenizer.model"  # eftdist never reads it, but llama.cpp's converter does
_HUB_FILES = ["config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "spiece.model", "vocab.*"]
_HUB_FILES += ["merges.txt", "chat_template.jinja"]
_KEPT_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
_END_TOKENS = ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]", "[SEP]")
# In tokenizer_config.json: the post-processor that ended each training text, which tokenizer.json leaves out.
_CLOSING = "training_post_processor"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Tokenizer:
    pipeline: tokenizers.Tokenizer
    end_token: str
    # These decide no text's ids, but belong with a saved model: its special tokens, its chat template and so on.
    settings: dict[str, Any] = field(default_factory=dict)  # as keys of tokenizer_config.json
    sentencepiece: bytes | None = field(default=None, repr=False)

    @property
    def end(self) -> int:
        end = self.pipeline.token_to_id(self.end_token)
        assert end is not None
        return end

    @cached_property
    def size(self) -> int:
        return max(self.pipeline.get_vocab().values()) + 1

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that are found in a text as they are, such as the special ones, by their ids."""
        return {token: added.content for token, added in self.pipeline.get_added_tokens_decoder().items()}

    @cached_property
    def start_token(self) -> str | None:
        """The token that the pipeline puts before every text, if it does."""
        encoding = self.pipeline.encode("a")
        return encoding.tokens[0] if encoding.special_tokens_mask[:1] == [1] and len(encoding) > 1 else None

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that stand before a document's own, and those after. The last is always the end token."""
        encoding = self.pipeline.encode("a")
        own = [index for index, is_special in enumerate(encoding.special_tokens_mask) if not is_special] or [0]
        before, after = encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]
        if after[-1:] != [self.end]:
            after.append(self.end)
        return before, after

    def without_start(self, text: str) -> str:
        """Removes a start token that the text spells out, since every document gets one."""
        return text.removeprefix(self.start_token or "")

    def prompt_ids(self, text: str) -> list[int]:
        """Gives the ids that a model continues. An empty prompt is the end of an earlier document."""
        return self.for_prompts.encode(self.without_start(text)).ids or [self.end]

    @cached_property
    def unknown(self) -> int | None:
        """The id that stands for text which the vocabulary lacks."""
        model = self._description()["model"]
        return self.pipeline.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    @property
    def chat_template(self) -> Any:
        return self.settings.get("chat_template")

    def _description(self) -> dict[str, Any]:
        # tokenizers reads a unigram's scores back with the last bit of a float64 changed, so they count as float32.
        return json.loads(self.pipeline.to_str(), parse_float=lambda score: float(np.float32(score)))

    def identity(self) -> str:
        return digest([self._description(), self.end_token])

    def gives_same_ids(self, other: "Tokenizer") -> bool:
        """Unlike `identity`, this overlooks how the post-processor is spelled, which transformers rewrites."""
        one, two = (
            (each._description() | {"post_processor": each.pipeline.encode("").ids}, each.end_token)
            for each in (self, other)
        )
        return one == two

    @cached_property
    def is_bytes(self) -> bool:
        """Whether this is `--tokenizer bytes`, whose first 256 ids are the bytes of UTF-8."""
        has_256_ids = self.pipeline.get_vocab_size(with_added_tokens=False) == 256
        return has_256_ids and self.pipeline.token_to_id("<0xFF>") == 255

    @property
    def end_marker(self) -> str | None:
        """The text that stands for the end token in a file. Under `bytes` none does: `</s>` is HTML too."""
        return None if self.is_bytes else self.end_token

    @property
    def drops_line_breaks(self) -> bool:
        return self.pipeline.encode("a\nb").ids == self.pipeline.encode("a b").ids

    @cached_property
    def for_prompts(self) -> tokenizers.Tokenizer:
        """The pipeline without the end token that some, such as T5's, put after every text. A model that is given a
        prompt with one would start a new document."""
        encoding = self.pipeline.encode("a")
        if encoding.special_tokens_mask[-1:] != [1]:
            return self.pipeline
        start = [(token, encoding.ids[0]) for token in [self.start_token] if token]
        opened = copy.deepcopy(self.pipeline)
        opened.post_processor = tokenizers.processors.TemplateProcessing([*dict(start), "$A"], special_tokens=start)
        return opened

    def for_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        config = self._config()
        kept = {name: x for name, x in config.items() if name.endswith("_token") or name == "chat_template"}
        return PreTrainedTokenizerFast(tokenizer_object=self.for_prompts, **kept)

    def to_bytes(self, ids: Sequence[int]) -> bytes:
        """Decodes ids. `bytes` is decoded here, since its own decoder would lose a whole text to one invalid byte."""
        if self.is_bytes:
            return bytes(each for each in ids if each < 256)
        return self.pipeline.decode(ids).encode()

    @cached_property
    def _special_ids(self) -> set[int]:
        return {token for token, added in self.pipeline.get_added_tokens_decoder().items() if added.special}

    @cached_property
    def _is_byte_level(self) -> bool:
        return '"ByteLevel"' in json.dumps(self._description()["decoder"])

    def byte_count(self, ids: Sequence[int]) -> int:
        """Counts the bytes of text that ids stand for. Decoding alone would not do: where the ids begin or end within
        a character, a decoder writes the three bytes of U+FFFD for each piece."""
        tokens = [self.pipeline.id_to_token(each) or "" for each in ids if each not in self._special_ids]
        if self._is_byte_level:  # each character of a token stands for one byte
            return sum(map(len, tokens))
        tokens = ["x" if _BYTE_TOKEN.fullmatch(token) else token for token in tokens]
        decoder = self.pipeline.decoder
        return len((decoder.decode(tokens) if decoder else " ".join(tokens)).encode())

    def files(self) -> dict[str, bytes]:
        """Gives the files from which transformers loads this tokenizer."""
        texts = (self.for_prompts.to_str(), json.dumps(self._config(), indent=1) + "\n")
        files = {name: text.encode() for name, text in zip(TOKENIZER_FILES, texts, strict=True)}
        return files | ({SENTENCEPIECE: self.sentencepiece} if self.sentencepiece else {})

    def _config(self) -> dict[str, Any]:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_token}
        config |= {"pad_token": self.end_token}
        # llama.cpp adds a start token only if it is named here.
        config |= {"bos_token": self.start_token} if self.start_token else {}
        added: dict[str, Any] = {}
        if self.for_prompts is not self.pipeline:
            added[_CLOSING] = json.loads(self.pipeline.to_str())["post_processor"]
        if self.sentencepiece:  # its converter then reads no tokenizer.json, so it needs the added tokens listed
            tokens = self._description()["added_tokens"]
            added["added_tokens_decoder"] = {str(token.pop("id")): token for token in tokens}
        return config | {"model_input_names": ["input_ids", "attention_mask"]} | self.settings | added

    def save(self, folder: Path) -> None:
        (folder / SENTENCEPIECE).unlink(missing_ok=True)
        for name, content in self.files().items():
            write_bytes(folder / name, content)

    def is_saved_in(self, folder: Path) -> bool:
        return all((folder / x).is_file() and (folder / x).read_bytes() == own for x, own in self.files().items())


def _sentencepiece_in(folder: Path) -> bytes | None:
    return (folder / SENTENCEPIECE).read_bytes() if (folder / SENTENCEPIECE).is_file() else None


def _settings_of(loaded: Any) -> dict[str, Any]:
    """Collects the settings of one of transformers' tokenizers, which may have come from any of several files."""
    settings = {name: getattr(loaded, name) for name in _KEPT_SETTINGS} | loaded.special_tokens_map
    unnamed = [token for token in loaded.all_special_tokens if token not in loaded.special_tokens_map.values()]
    template = loaded.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    optional = {"additional_special_tokens": unnamed, "chat_template": template}
    return settings | {name: value for name, value in optional.items() if value}


def _as_trained(pipeline: str, closing: Any) -> tokenizers.Tokenizer:
    """Undoes `for_prompts`, so that a tokenizer keeps its identity when it is saved."""
    return tokenizers.Tokenizer.from_str(
        json.dumps(json.loads(pipeline) | {"post_processor": closing}) if closing else pipeline
    )


def saved_tokenizer(folder: Path) -> Tokenizer:
    """Loads a tokenizer that `Tokenizer.save` wrote."""
    try:
        pipeline, config = ((folder / name).read_text(encoding="utf-8") for name in TOKENIZER_FILES)
        settings = json.loads(config)
        closing = settings.pop(_CLOSING, None)
        return Tokenizer(_as_trained(pipeline, closing), settings["eos_token"], settings, _sentencepiece_in(folder))
    except Exception as error:  # tokenizers raises the bare class
        raise BadInput(f"the tokenizer in {folder} is damaged: {gist(error)}") from error


def _bytes() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    pipeline.decoder = tokenizers.decoders.ByteFallback()
    pipeline.add_special_tokens(["</s>"])
    return Tokenizer(pipeline, "</s>")


def _download(name: str, reporter: Reporter) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, filter_repo_objects

    repository, revision = hub.without_revision(name), hub.revision_in(name)
    cached = try_to_load_from_cache(repository, TOKENIZER_FILES[0], revision=revision)
    if isinstance(cached, str):
        return Path(cached).parent
    what = f"the tokenizer {name}"
    model = hub.ask(what, partial(HfApi().model_info, repository, revision=revision, expand=["siblings"]), reporter)
    listing = model.siblings or []
    # tokenizer.json comes last, so that finding it in the cache means that the rest is there too.
    matching = filter_repo_objects([file.rfilename for file in listing], allow_patterns=_HUB_FILES)
    files = sorted(matching, key=TOKENIZER_FILES[0].__eq__)
    if not files:
        raise BadInput(f"{name} has no tokenizer files")
    with disable_progress_bars():
        paths = [hf_hub_download(repository, file, revision=revision) for file in files]  # it retries by itself
    return Path(str(paths[-1])).parent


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
            path = _download(T5 if name == "t5" else name, reporter or Reporter())
        folder = path if path.is_dir() else path.parent
        if path.is_file() and path.suffix.lower() == ".json" and not path.with_name(TOKENIZER_FILES[1]).exists():
            pipeline, settings = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")), {}
        else:
            from transformers import AutoTokenizer, PreTrainedTokenizerFast
            from transformers.models.auto.tokenization_auto import get_tokenizer_config

            # Ours are saved with this class, which AutoTokenizer would overrule beside a qwen2 model.
            config = get_tokenizer_config(folder)
            plain = config.get("tokenizer_class") == "PreTrainedTokenizerFast"
            kind = PreTrainedTokenizerFast if plain else AutoTokenizer
            loaded = kind.from_pretrained(folder, trust_remote_code=False)
            pipeline, settings = loaded.backend_tokenizer, _settings_of(loaded)
            pipeline = _as_trained(pipeline.to_str(), config[_CLOSING]) if _CLOSING in config else pipeline
    except Failure:
        raise
    except Exception as error:  # tokenizers raises the bare class
        cause = gist(error) if Path(name).exists() else hub.explain(error)
        raise BadInput(f"cannot load the tokenizer {name}: {cause}") from error
    if pipeline.get_vocab_size(with_added_tokens=False) < 8:  # transformers makes one up from a config.json alone
        raise BadInput(f"{name} has no tokenizer files")
    candidates = (settings.pop("eos_token", None), *_END_TOKENS)
    end = next((token for token in candidates if token and pipeline.token_to_id(token) is not None), None)
    if end is None:
        raise BadInput(f"the tokenizer {name} has no end token. Name one as eos_token in its tokenizer_config.json.")
    pipeline.no_truncation()
    pipeline.no_padding()
    return Tokenizer(pipeline, end, settings, _sentencepiece_in(folder))
