"""Keeps one rank supplied with each step's rows, which a process beside the ranks makes while they train."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from eftdist.data.corpus import Corpus
from eftdist.data.coverage import cut_chats
from eftdist.data.rows import RowBatch
from eftdist.data.stream.position import DataPosition
from eftdist.data.stream.producer import Producer
from eftdist.errors import BadInput
from eftdist.launcher.world import World
from eftdist.reporter import Reporter
from eftdist.rounds.events import Wait
from eftdist.units import counted

_LOOK_SECONDS = 0.05  # between looks for a window that is missing


class Feed:
    def __init__(self, corpus: Corpus, seq_len: int, vocabulary: int, world: World, reporter: Reporter) -> None:
        self.corpus, self._seq_len, self._vocabulary = corpus, seq_len, vocabulary
        self._world, self._reporter = world, reporter
        self._stream = corpus.stream()
        self._producer = Producer() if world.local_rank == 0 else None
        self._warned: set[tuple[str, str]] = set()
        self.waited_seconds = 0.0

    def seek(self, step: int, position: DataPosition | None = None) -> None:
        """Goes to the rows that follow `step`. `position` is any that the run has had, and may shorten the way."""
        self._stream.seek(step, position)

    def position(self, step: int) -> DataPosition:
        return self._stream.position(step)

    def load(self, step: int, last_step: int) -> Iterator[Wait]:
        """Ends once every rank has the rows of `step`. All ranks call it at the same steps."""
        while True:
            began = time.monotonic()
            is_loaded = self._stream.load(step)
            reason = self._ask_for_more(last_step)
            answers = self._world.gather((None if is_loaded else reason, is_loaded, self._stream.checksums()))
            if all(has_rows for _, has_rows, _ in answers):
                break
            time.sleep(_LOOK_SECONDS)
            yield Wait(next((why for why, _, _ in answers if why), "the next rows"), may_leave=True)
            self.waited_seconds += time.monotonic() - began
        self._compare([checksums for _, _, checksums in answers])
        self._report_findings()

    def _ask_for_more(self, last_step: int) -> str | None:
        """Returns what a wait for rows would be for."""
        if not self._producer:
            return None
        self._producer.want(self._stream.demands(last_step))
        trouble = self._producer.trouble
        if trouble:
            return f"rows: {trouble.rstrip('.')}"
        return "rows, since the data comes more slowly than the model trains on it"

    def _compare(self, by_rank: list[dict[str, int | None]]) -> None:
        for rank, checksums in enumerate(by_rank):
            if any(by_rank[0].get(window, checksum) != checksum for window, checksum in checksums.items()):
                raise BadInput(
                    f"{self._world.name(rank)} has made other rows of the data than node 0. Give every node the same "
                    "files, and the same versions of eftdist and tokenizers."
                )

    def _warn_once(self, name: str, kind: str, text: str) -> None:
        if (name, kind) not in self._warned:
            self._warned.add((name, kind))
            self._reporter.warn(text)

    def _report_findings(self) -> None:
        """The first window was judged before the run began. A fault in a later one must not end the run."""
        for name, info in self._stream.take_news():
            findings = info.findings
            if findings.unreadable:
                records = counted(findings.unreadable, "record")
                text = f"leaving out {records} that cannot be read. The first is in {findings.first_unreadable}"
                self._warn_once(name, findings.first_unreadable.partition(":")[0], text)
            loss = cut_chats(name, findings, self._seq_len)
            if loss and info.start.number:
                self._warn_once(name, "cut chats", loss)

    def loaded_steps(self, step: int, last_step: int) -> range:
        """Gives the steps from `step`, which is loaded, that need no further window."""
        return range(step, self._stream.last_loaded_step(step, last_step) + 1)

    def rows(self, step: int) -> RowBatch:
        batch = self._stream.rows(step)
        tokenizer = self.corpus.tokenizer
        if tokenizer.size <= self._vocabulary:
            return batch
        # Some published tokenizers have special tokens that their model has no embedding for, and a text may spell one.
        is_known = batch.ids < self._vocabulary
        return replace(batch, ids=np.where(is_known, batch.ids, tokenizer.end), predicted=batch.predicted & is_known)

    def close(self) -> None:
        if self._producer:
            self._producer.close()
