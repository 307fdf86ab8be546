"""Turns a batch of documents, whether texts, ids or chats, into what a store keeps."""

from functools import cached_property

import numpy as np

from eftdist.data.chat_rows import Chat
from eftdist.data.chat_template import ChatTemplate
from eftdist.data.documents import Document
from eftdist.data.store import Store, StoredSplit
from eftdist.data.tokenizer import Tokenizer
from eftdist.storage import digest


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: int) -> None:
        self.tokenizer = tokenizer
        self._one_start = reading > 2 and tokenizer.start_token is not None
        # For the cache's key. It is empty where all releases give the same ids, so that they share their tokens.
        self.options = ["one start token"] * self._one_start
        special = [tokenizer.settings.get(name) for name in ("bos_token", "unk_token")]
        self.template_hash = digest([tokenizer.chat_template, special])

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def encode(
        self, documents: list[Document], store: Store, split: StoredSplit
    ) -> tuple[list[list[int]], dict[int, np.ndarray]]:
        """Gives the ids of each document that has something to predict, and the masks of the chats among them by
        their places. Chats that are left out are counted in `split`."""
        keep = None if store.pack else store.seq_len
        plain = [each for each in documents if not isinstance(each, Chat)]
        if self._one_start:
            plain = [self.tokenizer.without_start(each) if isinstance(each, str) else each for each in plain]
        if found := [each for each in documents if isinstance(each, Chat)]:
            store.chat_template = self.template_hash
        texts, chats = iter(self.tokenizer.encode(plain, keep)), iter(self._template.encode(found) if found else ())
        kept: list[list[int]] = []
        masks = {}
        for document in documents:
            if not isinstance(document, Chat):
                if len(ids := next(texts)) > 1:
                    kept.append(ids)
                continue
            ids, ignored = next(chats)
            if ignored[1:].all():
                split.chats_unanswered += 1
            elif ignored[1:keep].all():
                split.chats_cut += 1
            else:
                masks[len(kept)] = ignored[:keep]
                kept.append(ids[:keep])
        return kept, masks
