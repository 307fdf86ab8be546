"""`eftdist generate`: continues a text, or holds a conversation."""

import math
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from eftdist.data.chat_template import ChatTemplate
from eftdist.errors import BadInput
from eftdist.models.architectures import position_limit
from eftdist.models.side_files import generation_settings, stop_tokens
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.format import find_weights
from eftdist.tools.inference.loading import load

_LEAST_ROPE_LIMIT = 2048  # RoPE can run past the context that it was trained on, which may be very short
_GREEDY_UP_TO = 1e-6  # a temperature; dividing by a far lower one overflows


def _clean(text: str) -> str:
    """A terminal's bytes that are not UTF-8 arrive as half surrogates, which no tokenizer takes."""
    return text.encode("utf-8", "replace").decode()


class Generator:
    def __init__(self, path: Path, most_tokens: int, temperature: float, seed: int | None, reporter: Reporter) -> None:
        """A temperature of 0 takes the likeliest token. Without a seed, each generator draws anew."""
        folder = find_weights(path, reporter)
        loaded = load(folder)
        self._model, self._tokenizer, self._most_tokens = loaded.model, loaded.tokenizer, most_tokens
        declared = self._model.config.eos_token_id, generation_settings(folder).get("eos_token_id")
        self._ends = stop_tokens(*declared, self._tokenizer.end)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0}
        self._sampling = sampling if temperature > _GREEDY_UP_TO else {}
        torch.manual_seed(secrets.randbits(63) if seed is None else seed)

    def _next_ids(self, ids: list[int], ends: list[int]) -> list[int]:
        """Generates up to an end token, which is left out."""
        model, tokens = self._model, self._most_tokens
        limit = position_limit(model.config) or math.inf
        limit = max(limit, _LEAST_ROPE_LIMIT) if getattr(model.config, "rope_parameters", None) else limit
        if len(ids) + tokens > limit:
            raise BadInput(
                f"the prompt's {len(ids):,} tokens and {tokens:,} new ones pass this model's limit of {limit:,}"
            )
        if max(ids) >= model.config.vocab_size:
            raise BadInput(f"this model has no embedding for {self._tokenizer.pipeline.id_to_token(max(ids))}")
        padding = list(range(self._tokenizer.size, model.config.vocab_size)) or None  # rows that are no token
        start = torch.tensor([ids], device=model.device)
        options = {"attention_mask": torch.ones_like(start), "suppress_tokens": padding, **self._sampling}
        options |= {"eos_token_id": ends, "pad_token_id": self._tokenizer.end, "max_new_tokens": tokens}
        return [token for token in model.generate(start, **options)[0, len(ids) :].tolist() if token not in ends]

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.to_bytes(ids).decode(errors="replace")

    def continued(self, prompt: str) -> str:
        """Gives the prompt and its continuation."""
        ids = self._tokenizer.prompt_ids(_clean(prompt))
        return self._text(ids + self._next_ids(ids, self._ends))

    def chat(self, questions: Iterable[str]) -> Iterator[str]:
        """Answers each of the user's messages in turn, with the conversation so far in mind."""
        template, messages = ChatTemplate(self._tokenizer), []
        ends = stop_tokens(self._ends, template.stop_tokens)
        for question in questions:
            messages.append({"role": "user", "content": _clean(question)})
            answer = self._text(self._next_ids(template.prompt_ids(messages), ends))
            messages.append({"role": "assistant", "content": answer})
            yield answer
