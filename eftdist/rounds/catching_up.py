"""How a node that is behind gets the run's newest shared weights: by download, by replaying turns, or by both."""

import torch

from eftdist.parallel.codec import BLOCK
from eftdist.reporter import Reporter
from eftdist.rounds.link import Link, SharedRows
from eftdist.rounds.messages import Delivery, as_tensor
from eftdist.rounds.net import protocol as p
from eftdist.rounds.turns import Turns


class CatchingUp:
    """It exists while the node has no rows. The fragments may then be of different turns."""

    def __init__(self, turns: Turns, link: Link, reporter: Reporter, has_weights: bool) -> None:
        self._turns, self._link, self._reporter = turns, link, reporter
        # By fragment, the turn up to which this node's copy is current. It is None where the node has no copy.
        self._current_to: list[int | None] = [turns.turn if has_weights else None] * len(turns.fragments)
        self._download_bytes = 0
        self._awaits_answer = False  # until then, what arrives answers an earlier question
        turns.move_to(turns.steps, turns.turn)

    def tell_holdings(self) -> None:
        self._awaits_answer = True
        held = zip(self._current_to, self._turns.checksums(), strict=True)
        self._link.post(p.Holdings([None if turn is None else (turn, checksum) for turn, checksum in held]))

    def show_progress(self, downloaded: int) -> None:
        if self._download_bytes:
            kilobytes = (-(-count // 1000) for count in (downloaded, self._download_bytes))
            self._reporter.progress("Downloading the run's weights, in kB", *kilobytes)

    def take(self, event: p.Download | SharedRows | Delivery) -> None:
        turns, current_to = self._turns, self._current_to
        if self._awaits_answer and not isinstance(event, p.Download):
            return
        match event:
            case p.Download(turn, fragments, size, hash):
                self._current_to = [None if index in fragments else x for index, x in enumerate(current_to)]
                self._download_bytes, self._awaits_answer = size, False
                turns.skip_to(turn, hash)
            case SharedRows(index, turn, first_row, content, checksum):
                rows = as_tensor(content).view(torch.float32).view(-1, BLOCK)
                turns.state.copy_in(turns.fragments[index], first_row, rows)
                current_to[index] = None
                if checksum is not None and turns.node.broadcast_object(turns.checksum(index) == checksum):
                    current_to[index] = turn
                elif checksum is not None:
                    self._reporter.warn("a part of the run's weights came damaged, so this node asks for it again")
                    self.tell_holdings()
            case Delivery(decision):
                index = turns.rotation.fragment(decision.turn)
                is_applied = decision.turn < (current_to[index] or 0)  # a new connection may send it again
                turns.apply(Delivery(decision, [], None) if is_applied else event)
                current_to[index] = max(current_to[index] or 0, decision.turn + 1)
        if None not in self._current_to:
            self.show_progress(self._download_bytes)
            self._download_bytes = 0
            self._link.post(p.Needs(turns.turn))

    def turn_of(self, index: int) -> int | None:
        return self._current_to[index]
