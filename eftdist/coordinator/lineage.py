"""Which stages and steps led to the present model, and which snapshots are kept along them."""

import math
from collections.abc import Mapping

from eftdist.coordinator import thinning
from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import Snapshot, StageRecord
from eftdist.errors import BadInput


class Lineage:
    def __init__(self, ledger: Ledger, records: Mapping[int, StageRecord]) -> None:
        """`records` is the project's own mapping, which grows with each stage."""
        self._ledger, self._records = ledger, records

    def kept_until(self) -> dict[int, float]:
        """Returns the last step that is in the present model, for each stage that has any."""
        found: dict[int, float] = {}
        record, last_step = self._records.get(max(self._records, default=0)), math.inf
        while record:
            found[record.name.number] = last_step
            last_step = min(last_step, record.run.first_step)
            record = self._records.get(record.parent or 0)
        return found

    def all_snapshots(self) -> list[Snapshot]:
        """A stage's `start` is left out, since it is one of its parent's snapshots."""
        return self._ledger.read("snapshots", Snapshot, "kind != 'start'")

    def own_snapshots(self) -> list[Snapshot]:
        """Returns those on the way to the present model, by rising step."""
        kept_until = self.kept_until()
        own = [x for x in self.all_snapshots() if x.step <= kept_until.get(x.stage, -1) and x.kind != "replaced"]
        return sorted(own, key=lambda each: (each.step, each.stage, each.turn))

    def last_before(self, step: int, not_before: int = 0) -> Snapshot | None:
        return next((each for each in reversed(self.own_snapshots()) if not_before <= each.step <= step), None)

    def snapshot_at(self, step: int) -> Snapshot:
        """Returns the last snapshot that is not past this step. One that the project has gone back from must be asked
        for by its very step."""
        own, kept = self.last_before(step), self.all_snapshots()
        exact = [each for each in kept if each.step == step]
        if own and (own.step == step or not exact):
            return own
        if exact:
            return exact[-1]
        steps = ", ".join(f"{each:,}" for each in sorted({each.step for each in kept}))
        raise BadInput(
            f"the coordinator keeps no weights from step {step:,} or before. The kept steps are: {steps or 'none'}."
        )

    def _began_a_stage(self, snapshot: Snapshot) -> bool:
        starts = {(record.parent, record.run.first_step) for record in self._records.values()}
        return (snapshot.stage, snapshot.step) in starts

    def thin_out(self, good_steps: list[int]) -> None:
        """The last snapshot up to each of `good_steps` stays, and so does each that a stage began with."""
        own, newest_stage = self.own_snapshots(), max(self._records)
        passing = [x for x in self.all_snapshots() if x.kind in ("periodic", "recent") and not self._began_a_stage(x)]
        periodic = [each for each in passing if each.kind == "periodic" and each in own]
        lasting = [each for each in own if each not in passing]
        steps = [each.step for each in (*periodic, *lasting)]
        protected = [max((step for step in steps if step <= good), default=-1) for good in good_steps]
        dropped = thinning.steps_to_drop([x.step for x in periodic], [x.step for x in lasting], protected)
        with self._ledger.transaction():
            for each in passing:
                is_thinned = each in periodic and each.step in dropped
                is_left_behind = each not in periodic and each.stage < newest_stage
                if is_thinned or is_left_behind:
                    self._ledger.delete(
                        "snapshots", "stage = ? AND turn = ? AND kind = ?", each.stage, each.turn, each.kind
                    )
