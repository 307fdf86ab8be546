"""Sees to it that the coordinator has a stage's weights: it gets those that are missing, and takes snapshots."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from eftdist.coordinator.first_weights import write_first_weights
from eftdist.coordinator.history import OpenModel
from eftdist.coordinator.project import Project
from eftdist.coordinator.records import Snapshot
from eftdist.coordinator.roll import State
from eftdist.coordinator.session import Session
from eftdist.coordinator.worker import Worker
from eftdist.errors import gist
from eftdist.rounds.net import protocol as p


class Keeper:
    def __init__(
        self,
        project: Project,
        worker: Worker,
        oldest_needed: Callable[[], int],
        on_weights: Callable[[], None],
        log: Callable[[str], None],
    ) -> None:
        """`oldest_needed` gives the first turn that a node may still ask for. `on_weights` is called once none of the
        weights is missing."""
        assert project.stage
        self._project, self._stage, self._history, self._worker = project, project.stage, project.stage.history, worker
        self._oldest_needed, self._on_weights, self._log = oldest_needed, on_weights, log
        self._first_weights: asyncio.Future[Any] | None = None
        self._writing: asyncio.Future[Any] | None = None

    async def take_snapshots(self) -> None:
        """The next turn waits for a snapshot that must be of this very step. Any other is written meanwhile."""
        snapshot = self._stage.due_snapshot()
        if snapshot:
            await self._write(snapshot, await self._worker.call(self._history.open_model))
        if self._writing and not self._writing.done():
            return
        snapshot = self._stage.due_background_snapshot()
        if snapshot:
            model = await self._worker.call(self._history.open_model)
            self._writing = self._worker.in_background(self._write(snapshot, model))

    async def _write(self, snapshot: Snapshot, model: OpenModel) -> None:
        if not model:
            return
        await self._worker.call(self._history.write_snapshot, snapshot, model, thread="snapshots")
        self._project.thin_out()
        self._history.forget_old_turns(self._oldest_needed())

    def refill(self, sessions: Iterable[Session]) -> None:
        """Gets the missing fragments from the seed or the Hugging Face hub if it can, and otherwise from the nodes."""
        missing, source = self._history.shared.missing(), self._stage.run.first_weights
        if not missing or not self._stage.roll.progress:
            return
        if source and not self._history.oldest and not self._first_weights:
            self._first_weights = self._worker.in_background(self._make_first_weights(source))
        if self._first_weights and not self._first_weights.done():
            return
        unasked = [index for index in missing if index not in {session.wanted_fragment for session in sessions}]
        for session in sessions:
            has_weights = session.member.needs is not None and session.member.state != State.LEAVING
            if unasked and has_weights and session.wanted_fragment is None:
                session.wanted_fragment = unasked.pop(0)
                session.post(p.WantFragment(session.wanted_fragment))

    def take_fragment(self, session: Session, last_chunk: p.FragmentChunk, draft: Path) -> None:
        is_wanted = last_chunk.index == session.wanted_fragment
        if is_wanted and last_chunk.size == self._history.geometry.fragment_bytes(last_chunk.index):
            self._worker.in_background(self._add_fragment(session, last_chunk, draft))
        else:
            draft.unlink()

    async def _add_fragment(self, session: Session, last_chunk: p.FragmentChunk, draft: Path) -> None:
        try:
            await self._worker.call(self._history.add_fragment, last_chunk.index, last_chunk.turn, draft)
        finally:
            session.wanted_fragment = None
        self._announce_weights()

    async def _make_first_weights(self, source: p.FirstWeights) -> None:
        history = self._history
        drafts = [history.ledger.new_draft() for _ in history.geometry.fragments]
        try:
            await asyncio.to_thread(write_first_weights, self._stage.run, source, history.geometry, drafts)
            for index, (draft, checksum) in enumerate(zip(drafts, source.checksums, strict=True)):
                await self._worker.call(history.add_fragment, index, 0, draft, checksum)
        except Exception as error:  # the hub's client raises many kinds, and a node can always upload them instead
            self._log(f"Cannot make the first weights here ({gist(error)}), so a node will upload them.")
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
        self._announce_weights()

    def _announce_weights(self) -> None:
        if not self._history.shared.missing():
            self._log("The coordinator holds the run's weights.")
            self._on_weights()
