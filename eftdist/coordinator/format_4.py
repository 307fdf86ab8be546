"""Upgrades the ledger of a coordinator's folder of format 4."""

from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import StageRecord
from eftdist.rounds.budget import BudgetState


def migrate(ledger: Ledger) -> None:
    for record in ledger.read("stages", StageRecord):
        if state := BudgetState.of_format_4(record.run.settings):
            record.budget, record.run.budget = state, state.budget
            del record.run.settings["deadline"], record.run.settings["ending"]
            ledger.write("stages", (record.name.number,), record, record.blobs)
