"""Tokenizes plain text as fast as the tokenizer allows. The ids are always those of the tokenizer's own pipeline."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import tokenizers

from eftdist.data.tokenizer import Tokenizer
from eftdist.storage import digest

_MARGIN = 64  # breaks between the ids that are kept and the end of the text that was tokenized
_GPT2_MODEL = "7af2255eedd60b16"  # the digest of GPT-2's vocabulary and merges
_LONGEST_FOR_TIKTOKEN = 500_000  # characters. Its pattern matcher gives up on a million spaces in a row


def _as_tiktoken(tokenizer: Tokenizer) -> Any:
    """Gives tiktoken's form of GPT-2's tokenizer, which is several times as fast. Any other tokenizer gives None."""
    pipeline = tokenizer.pipeline
    if pipeline.get_vocab_size(with_added_tokens=False) != 50_257:
        return None
    description = json.loads(pipeline.to_str())
    splitter = description["pre_tokenizer"] or {}
    splits_as_gpt2 = splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]
    added = description["added_tokens"]
    has_plain_tokens = not any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
    is_gpt2 = digest([description["model"]["vocab"], description["model"]["merges"]]) == _GPT2_MODEL
    if not (is_gpt2 and splits_as_gpt2 and has_plain_tokens) or description["normalizer"]:
        return None

    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    # The vocabulary spells each byte as one character: printable bytes as themselves, the others from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    as_bytes = {256 + index: byte for index, byte in enumerate(others)}
    special = {token["content"]: token["id"] for token in added}
    vocabulary = description["model"]["vocab"].items()
    ranks = {token.translate(as_bytes).encode("latin-1"): rank for token, rank in vocabulary if token not in special}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special)


class TextEncoder:
    """Gives the ids of texts alone, with no start token and no end token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._pipeline = tokenizer, tokenizer.pipeline

    def __reduce__(self) -> tuple[Any, ...]:
        return TextEncoder, (self._tokenizer,)

    @cached_property
    def _tiktoken(self) -> Any:
        return _as_tiktoken(self._tokenizer)

    def encode(self, texts: Sequence[str], keep: int | None = None) -> list[np.ndarray]:
        """With `keep`, only so many first ids of each text are needed. Every core is used."""
        if self._tokenizer.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8)[:keep] for text in texts]
        if self._tiktoken:
            with ThreadPoolExecutor() as threads:
                return [ids[:keep] for ids in threads.map(self._by_tiktoken, texts)]
        found = self._openings(dict(enumerate(texts)), keep) if keep else {}
        rest = [index for index in range(len(texts)) if index not in found]
        encodings = self._pipeline.encode_batch_fast([texts[index] for index in rest], add_special_tokens=False)
        found.update((index, encoding.ids) for index, encoding in zip(rest, encodings, strict=True))
        return [np.array(found[index][:keep], np.uint32) for index in range(len(texts))]

    def _by_tiktoken(self, text: str) -> np.ndarray:
        if len(text) > _LONGEST_FOR_TIKTOKEN:
            return np.array(self._pipeline.encode(text, add_special_tokens=False).ids, np.uint32)
        return self._tiktoken.encode_to_numpy(text, allowed_special="all")

    def _openings(self, texts: dict[int, str], keep: int) -> dict[int, list[int]]:
        """Gives the first `keep` ids of each text that is so long that only its opening needs tokenizing."""
        found: dict[int, list[int]] = {}
        length = 8 * (keep + 2 * _MARGIN)
        while True:
            texts = {index: text for index, text in texts.items() if index not in found and len(text) > 2 * length}
            if not texts:
                return found
            # How a run of white space is split depends on what ends it, so no such run is cut short.
            openings = [text[:length].rstrip() for text in texts.values()]
            encodings = self._pipeline.encode_batch(openings, add_special_tokens=False)
            for index, encoding in zip(texts, encodings, strict=True):
                if self._is_settled(encoding, keep):
                    found[index] = encoding.ids[:keep]
            length *= 4

    def _is_settled(self, encoding: tokenizers.Encoding, keep: int) -> bool:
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
        model = self._pipeline.model
        marks_words = getattr(model, "continuing_subword_prefix", None) or getattr(model, "end_of_word_suffix", None)
        if marks_words or not isinstance(model, tokenizers.models.BPE | tokenizers.models.Unigram):
            return None
        return {token[at : at + 2] for token in self._pipeline.get_vocab() for at in range(len(token) - 1)}
