"""The route of packed messages, for `onebit` and `vote`: to each part's owner, and from the owner to everyone."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from eftdist.comm.codec import MESSAGE_BYTES
from eftdist.comm.transport import Transfer, Wire, expect_parts, gather_parts, send_own_part
from eftdist.exchange.flat import Bucket, Flat


class Mail:
    def __init__(self, flat: Flat, wire: Wire) -> None:
        self._buckets, self._wire = flat.buckets, wire
        # [blocks, 18]: this rank's messages on the way up, then the owners' on the way down.
        self.box = torch.empty(flat.blocks, MESSAGE_BYTES, dtype=torch.uint8, device=wire.device)
        self._inboxes = {
            bucket: {rank: torch.empty_like(self.box[bucket.own]) for rank in bucket.parts} for bucket in flat.buckets
        }
        self._rising: dict[Bucket, Transfer] = {}

    def send_up(self, bucket: Bucket) -> None:
        """Sends what `box` holds for this rank's lane."""
        if bucket is self._buckets[0]:
            self._rising = {each: Transfer(self._wire, inbox) for each, inbox in self._inboxes.items()}
        self._rising[bucket].send({rank: self.box[part] for rank, part in bucket.parts.items()})
        self._inboxes[bucket][self._wire.rank].copy_(self.box[bucket.own])

    def received(self, bucket: Bucket) -> list[Tensor]:
        """Each peer's message for this rank's part, in rank order."""
        self._rising[bucket].wait()
        return list(self._inboxes[bucket].values())

    def send_down(self, write: Callable[[Bucket, Tensor], None]) -> Iterator[tuple[Bucket, Tensor]]:
        """`write` fills the message for this rank's part of a bucket. Yields each whole bucket as it arrives."""
        for transfer in self._rising.values():
            transfer.wait()  # they read the box
        falling = {bucket: expect_parts(self._wire, self.box, bucket.parts) for bucket in self._buckets}
        for bucket, transfer in falling.items():
            if bucket.own.stop > bucket.own.start:
                write(bucket, self.box[bucket.own])
            send_own_part(transfer, self._wire, self.box, bucket.parts)
        for bucket, transfer in falling.items():
            transfer.wait()
            gather_parts(self._wire, self.box, bucket.lanes)
            yield bucket, self.box[bucket.blocks]
