"""A rank's state as a dictionary of tensors, and back again on any number of ranks.

`spans` is [n, 2]: the first and one-past-last block of each run of blocks that the rank keeps state for. Each
`state.NAME` holds those runs end to end, or the runs of `spans.NAME` if only some parameter groups have that state.
`residual` is the rank's whole gradient buffer. `counts` is the steps taken, skipped, and skipped in a row. `layout` is
the rank, the number of ranks and the model's number of blocks.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from eftdist.parallel.base import Exchange
from eftdist.parallel.ownership import Bucket

Shard = Mapping[str, Tensor]


def span_tensor(spans: Iterable[slice]) -> Tensor:
    return torch.tensor([[span.start, span.stop] for span in spans], dtype=torch.int64).view(-1, 2)


def _placed(spans: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yields each span, and what to add to a block's index to find it in a state tensor."""
    place = 0
    for start, stop in spans.tolist():
        yield start, stop, place - start
        place += stop - start


def _overlaps(
    target: Tensor, target_spans: Tensor, source: Tensor, source_spans: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields both tensors' views of each run of blocks that both hold. Each is its spans of the model, end to end."""
    wanted = list(_placed(target_spans))
    for old_start, old_stop, old_shift in _placed(source_spans):
        for new_start, new_stop, new_shift in wanted:
            start, stop = max(old_start, new_start), min(old_stop, new_stop)
            if start < stop:
                yield target[start + new_shift : stop + new_shift], source[start + old_shift : stop + old_shift]


def copy_overlap(target: Tensor, target_spans: Tensor, source: Tensor, source_spans: Tensor) -> None:
    """Copies the blocks that both tensors hold."""
    for ours, theirs in _overlaps(target, target_spans, source, source_spans):
        ours.copy_(theirs)


def spans_of(shard: Shard, name: str) -> Tensor:
    return shard.get(f"spans.{name}", shard["spans"])


def export_shard(exchange: Exchange, counts: Tensor) -> dict[str, Tensor]:
    def spans(buckets: Iterable[Bucket]) -> Tensor:
        return span_tensor(map(exchange.span, buckets))

    world = exchange.grid.world
    shard = {f"state.{name}": tensor for name, tensor in exchange.tensors.items()}
    shard |= {f"spans.{name}": spans(own) for name, own in exchange.places.items() if len(own) < len(exchange.buckets)}
    layout = torch.tensor([world.index, world.size, exchange.flat.blocks])
    shard |= {"spans": spans(exchange.buckets), "counts": counts, "layout": layout}
    return shard | ({"residual": exchange.flat.grad} if exchange.keeps_residual else {})


def import_shards(exchange: Exchange, counts: Tensor, shards: Sequence[Shard], has_gaps: bool = False) -> None:
    """Takes this rank's own shard, or those of all the ranks that saved. With `has_gaps`, the rest stays fresh."""
    world, ours = exchange.grid.world, export_shard(exchange, counts)
    by_rank = {int(shard["layout"][0]): shard for shard in shards}
    _, saved_size, blocks = shards[0]["layout"].tolist()
    if blocks != exchange.flat.blocks or shards[0].keys() != ours.keys():
        raise ValueError("this state was saved with another model, optimizer, exchange or precision")
    own = by_rank.get(world.index) if saved_size == world.size else None
    whole = len(by_rank) == saved_size or (own is not None and torch.equal(own["spans"].cpu(), ours["spans"]))
    if not exchange.reshards and own is None and not has_gaps:
        raise ValueError(f"{exchange.name} keeps a momentum on each rank, so each of {saved_size} needs its own state")
    if not whole and not has_gaps:
        raise ValueError(f"this rank's shard has moved, so it needs the states of all {saved_size} ranks that saved")

    for shard in (shard for shard in shards if exchange.reshards or shard is own):
        for name, tensor in exchange.tensors.items():
            copy_overlap(tensor, spans_of(ours, name), shard[f"state.{name}"], spans_of(shard, name))
    counts.copy_(shards[0]["counts"])

    if exchange.keeps_residual:
        # Only the residuals' sum matters: it is the gradient that has yet to be delivered.
        for bucket in exchange.buckets:
            if own is not None:
                residual = own["residual"][bucket.blocks]
            else:
                residual = sum(shard["residual"][bucket.blocks].float() for shard in shards) / world.size  # type: ignore[assignment]
            exchange.flat.grad[bucket.blocks] = residual


def convert_shards(exchange: Exchange, counts: Tensor, shards: Sequence[Shard]) -> None:
    """Takes the optimizer's state from all the ranks of another exchange: its mean, where each kept the whole. The
    weights stay the replica's, and unsent residuals are dropped."""
    ours, (_, saved_size, blocks) = export_shard(exchange, counts), shards[0]["layout"].tolist()
    if len(shards) != saved_size:
        raise ValueError(f"another exchange needs the files of all {saved_size} ranks that saved, on every node")
    copies = sum(int(shard["spans"].diff().sum()) for shard in shards) // blocks
    for name in exchange.tensors.keys() - {"master"}:
        for shard in shards:
            saved = (shard[f"state.{name}"], spans_of(shard, name))
            for total, part in _overlaps(exchange.tensors[name], spans_of(ours, name), *saved):
                total.add_(part.to(total), alpha=1 / copies)
    counts.copy_(shards[0]["counts"])
