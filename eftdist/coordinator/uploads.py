"""The nodes' messages for turns that are not decided yet. Each is a draft in the ledger's folder."""

import secrets
from collections import defaultdict
from collections.abc import Callable

from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.roll import Member
from eftdist.coordinator.stage import Upload
from eftdist.rounds.net import protocol as p


class Uploads:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_turn: dict[int, dict[int, Upload]] = defaultdict(dict)  # and then by node

    def of_turn(self, turn: int) -> dict[int, Upload]:
        return self._by_turn[turn]

    def complete(self, turn: int) -> dict[int, Upload]:
        return {node: upload for node, upload in self._by_turn[turn].items() if upload.done_at}

    def for_chunk(self, member: Member, chunk: p.MessageChunk) -> Upload:
        uploads = self._by_turn[chunk.turn]
        if member.node not in uploads:
            uploads[member.node] = Upload(
                secrets.token_hex(8), self._ledger.new_draft(), member.name, chunk.size, steps=chunk.steps
            )
        return uploads[member.node]

    def forget(self, matches: Callable[[int, Upload], bool] = lambda node, upload: True) -> None:
        for turn, uploads in list(self._by_turn.items()):
            for node in [node for node, upload in uploads.items() if matches(node, upload)]:
                self._ledger.discard(uploads.pop(node).path)
            if not uploads:
                del self._by_turn[turn]

    def close_turn(self, turn: int, used: set[str]) -> set[str]:
        """Deletes a decided turn's messages that do not go down to the nodes, and returns their names."""
        unused = [upload for upload in self._by_turn.pop(turn).values() if upload.name not in used]
        for upload in unused:
            self._ledger.discard(upload.path)
        return {upload.name for upload in unused}
