"""A rank's state as a dictionary of tensors, and back again on any number of ranks.

`spans` is [n, 2]: the first and one-past-last block of each run of blocks that the rank keeps state for. Each
`state.NAME` holds those runs end to end. `residual` is the rank's whole gradient buffer. `counts` is the steps taken,
skipped, and skipped in a row. `layout` is the rank, the number of ranks and the model's number of blocks.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from eftdist.exchange.base import Exchange
from eftdist.exchange.vote import Vote

Shard = Mapping[str, Tensor]


def _spans(exchange: Exchange) -> list[list[int]]:
    return [[span.start, span.stop] for span in map(exchange.span, exchange.flat.buckets)]


def _placed(spans: list[list[int]]) -> Iterator[tuple[int, int, int]]:
    """Each span, and what to add to a block's index to find it in a state tensor."""
    place = 0
    for start, stop in spans:
        yield start, stop, place - start
        place += stop - start


def export_shard(exchange: Exchange, counts: Tensor) -> dict[str, Tensor]:
    shard = {f"state.{name}": tensor for name, tensor in exchange.held.items()}
    layout = torch.tensor([exchange.wire.rank, exchange.wire.size, exchange.flat.blocks])
    shard |= {"spans": torch.tensor(_spans(exchange)), "counts": counts, "layout": layout}
    return shard | ({"residual": exchange.flat.grad} if exchange.keeps_residual else {})


def import_shards(exchange: Exchange, counts: Tensor, shards: Sequence[Shard]) -> None:
    """Takes this rank's own shard, or those of all the ranks that saved."""
    wire, expected = exchange.wire, export_shard(exchange, counts).keys()
    by_rank = {int(shard["layout"][0]): shard for shard in shards}
    _, saved_size, blocks = shards[0]["layout"].tolist()
    if blocks != exchange.flat.blocks or shards[0].keys() != expected:
        raise ValueError("this state was saved with another model, rule, exchange or precision")
    own = by_rank.get(wire.rank) if saved_size == wire.size else None
    if isinstance(exchange, Vote):
        if own is None:
            raise ValueError(f"vote keeps a momentum on each rank, so each of {saved_size} ranks needs its own state")
        shards = [own]
    elif len(by_rank) != saved_size and (own is None or own["spans"].tolist() != _spans(exchange)):
        raise ValueError(f"this rank's part has moved, so it needs the states of all {saved_size} ranks that saved")

    for shard in shards:
        for old_start, old_stop, old_shift in _placed(shard["spans"].tolist()):
            for new_start, new_stop, new_shift in _placed(_spans(exchange)):
                start, stop = max(old_start, new_start), min(old_stop, new_stop)
                for name, tensor in exchange.held.items() if start < stop else ():
                    saved = shard[f"state.{name}"][start + old_shift : stop + old_shift]
                    tensor[start + new_shift : stop + new_shift] = saved
    counts.copy_(shards[0]["counts"])

    if exchange.keeps_residual:
        # Only the residuals' sum matters: it is the gradient that has yet to be delivered.
        for bucket in exchange.flat.buckets:
            if own is not None:
                residual = own["residual"][bucket.blocks]
            else:
                residual = sum(shard["residual"][bucket.blocks].float() for shard in shards) / wire.size  # type: ignore[assignment]
            exchange.flat.grad[bucket.blocks] = residual
