"""Turns documents, whether texts, ids or chats, into tokens, and lays the tokens out as rows."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from eftdist.data.answers import AnswerFinder
from eftdist.data.chat_rows import Chat
from eftdist.data.chat_template import ChatTemplate
from eftdist.data.documents import Document, Stretch, TokenIds
from eftdist.data.rows import PADDING, PROMPT, Rows
from eftdist.data.text_encoder import TextEncoder
from eftdist.data.tokenizer import Tokenizer
from eftdist.storage import digest


@dataclass
class Findings:
    """What reading some documents has shown, for the user to be told."""

    chats: int = 0
    chats_unanswered: int = 0  # with no answer to learn
    chats_cut: int = 0  # that lose some or all of their answers at the end of a row
    longest_chat: int = 0  # in tokens
    line_breaks: int = 0  # documents that have one
    unreadable: int = 0  # records, or damaged files
    first_unreadable: str = ""

    def __add__(self, other: "Findings") -> "Findings":
        counts = [each.name for each in fields(self) if each.type is int]
        total = Findings(**{name: getattr(self, name) + getattr(other, name) for name in counts})
        total.longest_chat = max(self.longest_chat, other.longest_chat)
        total.first_unreadable = self.first_unreadable or other.first_unreadable
        return total


class Encoded(NamedTuple):
    ids: np.ndarray
    ignored: np.ndarray | None = None  # [len(ids)]. Only a chat, or ids with a mask, has this
    inner_ends: Sequence[int] = ()  # where documents end within the ids
    is_first: bool = True  # of its document's stretches
    is_last: bool = True


class Encoder:
    def __init__(self, tokenizer: Tokenizer, seq_len: int, pack: bool) -> None:
        self.tokenizer, self.seq_len, self.pack = tokenizer, seq_len, pack
        self.dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
        self._texts = TextEncoder(tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.tokenizer, self.seq_len, self.pack)

    @cached_property
    def id(self) -> str:
        """Stands for all that decides a document's rows."""
        special = [self.tokenizer.settings.get(name) for name in ("bos_token", "unk_token")]
        return digest([self.tokenizer.identity(), self.tokenizer.chat_template, special, self.seq_len, self.pack])

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _answers(self) -> AnswerFinder:
        return AnswerFinder(self._template)

    def encode_chats(self, chats: Sequence[Chat]) -> list[TokenIds]:
        """The ids are those of `apply_chat_template`. A token counts in the loss if any of it lies in an answer."""
        if chats and self._template.wants_arguments_as_text:
            chats = [chat.with_arguments_as_text() for chat in chats]
        texts = [self._template.render(chat.messages, tools=chat.tools) for chat in chats]
        encodings = self.tokenizer.pipeline.encode_batch(texts, add_special_tokens=False)
        encoded = []
        for chat, text, encoding in zip(chats, texts, encodings, strict=True):
            offsets, ignored = encoding.offsets, np.full(len(encoding), PROMPT, np.uint8)
            for start, end in self._answers.spans(chat, text):
                first = bisect_right(offsets, start, key=itemgetter(1))
                ignored[first : bisect_left(offsets, end, key=itemgetter(0))] = 0
            encoded.append(TokenIds(encoding.ids, ignored))
        return encoded

    def _encode_texts(self, documents: Sequence[str | Stretch]) -> Iterator[Encoded]:
        stretches = [Stretch(each, True, True) if isinstance(each, str) else each for each in documents]
        texts = [self.tokenizer.without_start(each.text) if each.is_first else each.text for each in stretches]
        keep = None if self.pack else self.seq_len
        before, after = (np.array(ids, self.dtype) for ids in self.tokenizer.frame)
        for stretch, ids in zip(stretches, self._texts.encode(texts, keep), strict=True):
            parts = [ids.astype(self.dtype)]
            if stretch.is_first:
                parts.insert(0, before)
            spells_its_end = len(ids) > 0 and ids[-1] == after[-1]
            if stretch.is_last and not spells_its_end:
                parts.append(after)
            yield Encoded(np.concatenate(parts)[:keep], is_first=stretch.is_first, is_last=stretch.is_last)

    @cached_property
    def _padding_id(self) -> int | None:
        token = self.tokenizer.settings.get("pad_token")
        return self.tokenizer.pipeline.token_to_id(token) if isinstance(token, str) else None

    def _without_padding(self, document: TokenIds) -> TokenIds:
        """Ids may be padded with no mask to say so: by the pad token, or by more than one end token."""
        ids, end = document.ids, self.tokenizer.end
        first, last = 0, len(ids)
        if self._padding_id != end:
            while first < last and ids[first] == self._padding_id:
                first += 1
            while first < last and ids[last - 1] == self._padding_id:
                last -= 1
        while last - first > 1 and ids[first] == ids[first + 1] == end:
            first += 1
        while last - first > 1 and ids[last - 1] == ids[last - 2] == end:
            last -= 1
        return TokenIds(ids[first:last], document.ignored[first:last])

    def _encode_ids(self, document: TokenIds, findings: Findings) -> Encoded | None:
        document = self._without_padding(document)
        if document.ignored[1:].any():
            return self._encode_masked(document, findings)
        ids = np.array(document.ids, self.dtype)
        if not self.pack:
            return Encoded(ids[: self.seq_len])
        inner_ends = np.flatnonzero(ids[:-1] == self.tokenizer.end) + 1
        return Encoded(ids, inner_ends=inner_ends.tolist())

    def _encode_masked(self, chat: TokenIds, findings: Findings) -> Encoded | None:
        is_learnt = chat.ignored == 0
        if not is_learnt[1:].any():
            findings.chats_unanswered += 1
            return None
        findings.longest_chat = max(findings.longest_chat, len(chat))
        findings.chats_cut += bool(is_learnt[self.seq_len :].any())
        if not is_learnt[1 : self.seq_len].any():
            return None
        return Encoded(np.array(chat.ids[: self.seq_len], self.dtype), chat.ignored[: self.seq_len])

    def fault(self, document: Document) -> str | None:
        """Says why a document cannot be encoded, if it cannot."""
        if not isinstance(document, TokenIds):
            return None
        wrong = next(
            (each for each in (min(document.ids), max(document.ids)) if not 0 <= each < self.tokenizer.size), None
        )
        if wrong is None:
            return None
        return (
            f"it has the token id {wrong}, and the tokenizer's ids end at {self.tokenizer.size - 1}. "
            "Give the --tokenizer that made these ids."
        )

    def encode(self, documents: Sequence[Document], findings: Findings) -> list[Encoded | None]:
        """Gives None for a document with nothing to predict."""
        texts = self._encode_texts([each for each in documents if isinstance(each, str | Stretch)])
        chats = iter(self.encode_chats([each for each in documents if isinstance(each, Chat)]))
        results = []
        for document in documents:
            encoded: Encoded | None
            if isinstance(document, Chat):
                encoded = self._encode_masked(next(chats), findings)
                findings.chats += 1
                findings.line_breaks += any("\n" in message["content"].strip() for message in document.messages)
            elif isinstance(document, TokenIds):
                encoded = self._encode_ids(document, findings)
            else:
                encoded = next(texts)
                findings.line_breaks += "\n" in (document if isinstance(document, str) else document.text).strip()
            least = 1 if self.pack and isinstance(document, Stretch) else 2
            results.append(encoded if encoded and len(encoded.ids) >= least else None)
        return results


def _packed(chats: Sequence[Encoded], seq_len: int, used: int) -> list[Encoded]:
    """Orders chats and pads between them, so that none crosses the end of a row. Each goes into the fullest row that
    has room for it. The first row already has `used` tokens, and the last is left open for what comes next."""
    rows: list[list[Encoded]] = [[]]
    rooms = [(seq_len - used, 0)]  # each row's free tokens and its number, in order
    for chat in chats:
        fullest = bisect_left(rooms, (len(chat.ids), 0))
        if fullest == len(rooms):
            rooms.append((seq_len, len(rows)))
            rows.append([])
        room, number = rooms.pop(fullest)
        rows[number].append(chat)
        insort(rooms, (room - len(chat.ids), number))
    for room, number in rooms:
        if room and number < len(rows) - 1:
            rows[number].append(Encoded(np.zeros(room, np.uint8), np.full(room, PADDING, np.uint8)))
    return [each for row in rows for each in row]


class RowBuilder:
    def __init__(self, encoder: Encoder) -> None:
        self._seq_len, self._pack, self._dtype = encoder.seq_len, encoder.pack, encoder.dtype
        self._documents: list[Encoded] = []
        self._ends: list[int] = []

    @property
    def _length(self) -> int:
        return self._ends[-1] if self._ends else 0

    @property
    def full_rows(self) -> int:
        return self._length // self._seq_len if self._pack else len(self._ends)

    def add(self, documents: Iterable[Encoded]) -> None:
        """The chats of one call are packed together, after its texts."""
        chats = []
        for document in documents:
            if self._pack and document.ignored is not None:
                chats.append(document)
            else:
                self._append(document)
        for document in _packed(chats, self._seq_len, self._length % self._seq_len):
            self._append(document)

    def _append(self, document: Encoded) -> None:
        start = self._length
        goes_on = self._documents and not self._documents[-1].is_last and not document.is_first
        if self._pack and goes_on:
            self._ends.pop()
        self._ends += [start + end for end in (*document.inner_ends, len(document.ids))]
        self._documents.append(document)

    def rows(self) -> Rows:
        tokens = np.concatenate([np.zeros(0, self._dtype), *(each.ids for each in self._documents)])
        ignored = None
        if any(each.ignored is not None for each in self._documents):
            masks = (
                np.zeros(len(each.ids), np.uint8) if each.ignored is None else each.ignored for each in self._documents
            )
            ignored = np.concatenate(list(masks))
        return Rows.of_all(np.array(self._ends, "<i8"), tokens, ignored, self._seq_len, self._pack)
