"""Turns conversations into ids through a tokenizer's chat template, and finds the tokens that the assistant says."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eftdist.config_files import MAX_CONFIG_BYTES, shipped
from eftdist.data.chat_rows import Chat, Message
from eftdist.data.tokenizer import Tokenizer
from eftdist.errors import BadInput, gist, unknown

# The words in a template that are meant to be single tokens, such as <|im_end|> and <end_of_turn>.
_SPECIAL_WORD = re.compile(r"<\|[^|<>\s]+\|>|<\w+_of_\w+>")
_MARK = "\u2603mark\u2603"  # stands in for a message, to see where the template puts it
# Llama 3.2's template writes today's date, but a row must be the same on every node and on every day.
_FIXED_DATE = (
    "{% macro strftime_now(pattern) %}{{ pattern | replace('%Y', '2024') | replace('%m', '07') | replace('%d', '26')"
    " | replace('%b', 'Jul') | replace('%B', 'July') }}{% endmacro %}"
)
_SAMPLE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]


class EncodedChat(NamedTuple):
    ids: list[int]
    ignored: np.ndarray  # for each id, whether it is left out of the loss


def _is_jinja(text: str) -> bool:
    return "{{" in text


def find_template(name: str) -> str:
    """Gives a built-in template's name, or the text of a file. config.yaml holds this, and so needs no other file."""
    known, path = shipped("chat_templates.yaml"), Path(name)
    if _is_jinja(name):
        return name
    if name.strip().lower() in known:
        return name.strip().lower()
    if not path.expanduser().is_file():
        raise unknown("chat template or file", name, known)
    with path.expanduser().open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_CONFIG_BYTES // 8 + 1)
    if len(text) > MAX_CONFIG_BYTES // 8 or not _is_jinja(text) or path.suffix.lower() == ".json":
        raise BadInput(f"{name} is not a Jinja template of at most {MAX_CONFIG_BYTES // 8:,} characters")
    return text


def with_template(tokenizer: Tokenizer, template: str | None) -> Tokenizer:
    """Gives the tokenizer this template, and a new token for each special word in it that has none yet."""
    if not template:
        return tokenizer
    text = shipped("chat_templates.yaml").get(template, template)
    pipeline, added = copy.deepcopy(tokenizer.pipeline), tokenizer.added_tokens.values()
    pipeline.add_special_tokens([word for word in dict.fromkeys(_SPECIAL_WORD.findall(text)) if word not in added])
    return replace(tokenizer, pipeline=pipeline, settings=tokenizer.settings | {"chat_template": text})


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            names = ", ".join(shipped("chat_templates.yaml"))
            raise BadInput(f"the tokenizer has no chat template. Train with --chat-template {names} or a file.")
        self._tokenizer, self._renderer = tokenizer, tokenizer.for_transformers()

    def render(self, messages: list[Message], *, prompt: bool = False, tools: Any = None) -> str:
        """With `prompt`, the text ends by opening the assistant's next turn. transformers runs Jinja in a sandbox."""
        try:
            template = _FIXED_DATE + self._renderer.get_chat_template(tools=tools)
            return self._renderer.apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            opening = next((message["content"] for message in messages if message["role"] == "user"), "")
            raise BadInput(
                f"the chat template fails on the chat that begins {opening[:40]!r}: {gist(error)}"
            ) from error

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        return self._tokenizer.pipeline.encode(self.render(messages, prompt=True), add_special_tokens=False).ids

    @cached_property
    def turn_end(self) -> int:
        """The token with which the assistant ends its turn: the first special one after its words."""
        after = self.render(_SAMPLE).partition(_MARK)[2]
        for token in self._tokenizer.pipeline.encode(after, add_special_tokens=False).ids:
            if self._tokenizer.added_tokens.get(token, "").strip():
                return token
        raise BadInput(
            "the chat template puts no special token after the assistant's words, so the model could not learn to "
            "stop. End each of its turns with {{ eos_token }}, or choose another --chat-template."
        )

    def _answer_start(self, chat: Chat, index: int, text: str) -> int:
        """Finds where, in the `text` of the whole chat, a model would start to generate message `index`."""
        if index and text.startswith(prompt := self.render(chat.messages[:index], prompt=True, tools=chat.tools)):
            return len(prompt)
        # Some templates write earlier turns differently once later ones follow, as Mistral's moves the system message.
        marked = [*chat.messages[:index], {"role": "assistant", "content": _MARK}, *chat.messages[index + 1 :]]
        return len(commonprefix([text, self.render(marked, tools=chat.tools)]))  # noqa: RUF071

    def _answers(self, chat: Chat, text: str) -> list[tuple[int, int]]:
        """Gives the characters of each assistant turn, through its end token."""
        end_word, spans = self._tokenizer.added_tokens[self.turn_end], []
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                start = end = self._answer_start(chat, index, text)
                for _ in range(1 + message["content"].count(end_word)):  # an answer may quote the end token
                    found = text.find(end_word, end)
                    end = len(text) if found < 0 else found + len(end_word)
                spans.append((start, end))
        return spans

    def encode(self, chats: Sequence[Chat]) -> list[EncodedChat]:
        """The ids are those of `apply_chat_template`. Only the assistant's turns count in the loss."""
        texts = [self.render(chat.messages, tools=chat.tools) for chat in chats]
        encodings, encoded = self._tokenizer.pipeline.encode_batch(texts, add_special_tokens=False), []
        for chat, text, encoding in zip(chats, texts, encodings, strict=True):
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            ignored = np.ones(len(starts), bool)
            for start, end in self._answers(chat, text):
                ignored[(ends > start) & (starts < end)] = False
            encoded.append(EncodedChat(encoding.ids, ignored))
        return encoded
