"""What a node needs of a link to the others. `gloo_link` and `coordinator_link` are the two kinds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from eftdist.rounds.schedule import Schedule


class Idle(NamedTuple):
    """Nothing has arrived yet."""

    waiting_for: str | None  # None while the run goes on, and this node only waits for a turn
    downloaded: int  # bytes of the shared weights, since the last `Download`


class SharedRows(NamedTuple):
    """The next blocks of a fragment of s and v. They come in pieces, so that a node never holds a second copy."""

    fragment: int
    turn: int
    first_row: int
    content: bytearray
    checksum: int | None  # of the whole fragment's s, with its last piece


class Link:
    """Only a node's first rank talks to other nodes. Its other ranks have this class, which does nothing."""

    bytes_sent = 0  # beyond those that torch.distributed carries
    seconds_waited = 0.0
    wants_weights = False  # the other end is in reach, and lacks some of the shared weights
    waiting_for: str | None = None  # why no turn can be decided now, in words that follow "waiting for"
    revocations: Sequence[str] = ()  # that a coordinator has asked its nodes to remember

    def send(self, turn: int, payload: bytes, steps: int = 0) -> None:
        """Starts this node's message on its way, and returns at once. A node at its own pace says how many `steps` it
        has taken since its last message."""

    def close_rounds(self, schedule: Schedule, last_step: int) -> None:
        """Says that the run has ended. A coordinator knows that by itself."""

    def has_news(self) -> bool:
        """Whether `receive` would return at once."""
        return False

    def receive(self, turn: int) -> object:
        """Waits, and says what happened: the turn's `Delivery`, `Idle`, `SharedRows`, or a coordinator's order."""

    def post(self, message: Any) -> None:
        """Tells the coordinator, if there is one, a small message of `net.protocol`."""

    def upload_fragment(self, index: int, turn: int, content: memoryview) -> None:
        """Sends a fragment of s and v to a coordinator that has asked for it."""

    def close(self) -> None:
        """Sends what can still be sent, and hangs up."""
