"""A few short texts from the weights under validation, for people to see what the model has learnt."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from eftdist.data.chat_template import ChatTemplate
from eftdist.data.corpus import Corpus
from eftdist.data.tokenizer import Tokenizer

# None comes from the run's data, which those who watch may not be meant to read. The empty one suits any language.
_OPENINGS = ("Once upon a time", "The best way to learn is", "")
_QUESTIONS = ("Hello!", "What is the sun?", "Tell me a story.")
_MOST_TOKENS = 64
_TEMPERATURE = 0.8


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """In training mode, activation checkpointing would turn off the cache of keys and values."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _continuations(
    model: Any, prompts: list[list[int]], tokens: int, stops: list[int], tokenizer: Tokenizer, seed: int
) -> list[list[int]]:
    """Gives each prompt's new ids, up to a stop token, which is left out."""
    random, width = torch.Generator(model.device).manual_seed(seed), max(map(len, prompts))

    def with_noise(ids: Tensor, logits: Tensor) -> Tensor:
        """The largest logit after Gumbel noise is a sample. `do_sample` would draw from torch's global generator."""
        noisy = logits / _TEMPERATURE - torch.empty_like(logits).exponential_(generator=random).log()
        noisy[:, tokenizer.size :] = -torch.inf  # rows that are no token
        return noisy

    ids = torch.tensor([[tokenizer.end] * (width - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    options = {"max_new_tokens": tokens, "eos_token_id": stops, "pad_token_id": stops[0], "use_cache": True}
    options |= {"do_sample": False, "num_beams": 1, "logits_processor": [with_noise]}
    with _evaluating(model):
        rows = model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()
    return [list(takewhile(lambda token: token not in stops, row)) for row in rows]


def write_samples(model: Any, corpus: Corpus, seq_len: int, seed: int) -> list[dict[str, str]]:
    """Continues a few openings or, where the run trains on chats, answers a few questions through the template."""
    tokenizer, stops = corpus.tokenizer, [corpus.tokenizer.end]
    if corpus.has_chats:
        template = ChatTemplate(tokenizer)
        prompts = {text: template.prompt_ids([{"role": "user", "content": text}]) for text in _QUESTIONS}
        stops += template.stop_tokens
    else:
        prompts = {text: tokenizer.prompt_ids(text) for text in _OPENINGS}
    prompts = {text: ids for text, ids in prompts.items() if len(ids) < seq_len and max(ids) < model.config.vocab_size}
    if not prompts:
        return []
    # With at most one forward pass for each row of the validation, a quick validation stays quick.
    rows = sum(each.rows.count for each, _ in corpus.validation)
    tokens = min(_MOST_TOKENS, rows, seq_len - max(map(len, prompts.values())))
    continuations, samples = _continuations(model, list(prompts.values()), tokens, stops, tokenizer, seed), []
    for (prompt, ids), new in zip(prompts.items(), continuations, strict=True):
        before = [] if corpus.has_chats else ids  # a tokenizer may drop the space at the start of a text
        text = tokenizer.to_bytes(before + new)[len(tokenizer.to_bytes(before)) :].decode(errors="replace")
        samples.append({"prompt": prompt, "text": text})
    return samples
