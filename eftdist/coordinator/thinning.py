"""When a periodic snapshot is due, and which ones give way as they age. Only their steps matter here."""

from collections.abc import Collection

from eftdist.rounds.costs import PERIODIC_SNAPSHOTS

_SHORTEST_GAP = 10  # steps


def is_due(step: int, last_snapshot_step: int | None) -> bool:
    """Snapshots are a twentieth of the work apart, so that any recent step has one within a tenth before it."""
    if last_snapshot_step is None:
        return True
    return step - last_snapshot_step >= max(_SHORTEST_GAP, step // 20)


def steps_to_drop(periodic: Collection[int], others: Collection[int], protected: Collection[int]) -> list[int]:
    """Drops snapshots until few enough are left: each time the one that leaves the smallest gap, for its age.

    `others` are the steps of the snapshots that are kept for good, which close gaps too. The newest always stays."""
    kept, dropped = sorted(set(periodic)), []
    now = max(kept, default=0)

    def harm(step: int) -> float:
        before = max((each for each in (*kept, *others) if each < step), default=0)
        after = min(each for each in (*kept, *others) if each > step)
        return (after - before) / max(now / 10, (now - after) / 2, 1)

    while len(kept) > PERIODIC_SNAPSHOTS:
        step = min((each for each in kept[:-1] if each not in protected), key=harm)
        kept.remove(step)
        dropped.append(step)
    return dropped
