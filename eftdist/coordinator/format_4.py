"""Upgrades the ledger of a coordinator's folder of format 4, whose stages held the command line's own settings."""

from typing import Any

import msgspec

from eftdist.coordinator.ledger import Ledger
from eftdist.coordinator.records import StageRecord
from eftdist.rounds.budget import BudgetState
from eftdist.rounds.net import protocol as p


def _must_match(identity: dict[str, Any]) -> dict[str, Any]:
    entries = {name: x for name, x in identity.items() if name not in ("sync_every", "outer_lr", "precision")}
    return {name: x.get("content", x) if isinstance(x, dict) else x for name, x in entries.items()}


def upgraded_record(old: dict[str, Any]) -> StageRecord:
    run, budget = old["run"], BudgetState.of_format_4(old["run"]["settings"])
    settings = {name: value for name, value in run["settings"].items() if name not in ("deadline", "ending")}
    settings["hidden_turns"] = 1
    if "rowadam" in (settings.get("opt"), settings.get("rest_opt")):
        settings["counts_padding"] = True
    first_step = int(run["origin"]["start"]["content"].partition(":")[0]) if run["origin"] else 0
    recipe = {"settings": settings, "identity": run["identity"], "origin": run["origin"], "corpus": run["corpus"]}
    recipe["position"] = run.get("data_position")
    new = {name: run[name] for name in p.Run.__struct_fields__ if name in run}
    typed = ("precision", "steps", "batch_size", "seq_len", "fragments", "sync_every", "outer_lr", "outer_beta")
    new |= {name: settings[name] for name in typed if name in settings}
    new |= {
        "first_step": first_step,
        "warmup_end": int(settings.get("schedule_start", [0])[0]) + settings["warmup"],
        "follows_link": bool(settings.get("follow_link")),
        "recipe": msgspec.msgpack.encode(recipe),
        "must_match": _must_match(run["identity"]),
        "data_id": old["name"]["id"],
        "about": {name: settings.get(name) for name in ("data", "tokenizer_name", "base_name")},
        "is_draft": not run.get("data_position"),
    }
    record = msgspec.convert(old | {"run": new}, StageRecord)
    if budget:
        record.budget, record.run.budget = budget, budget.budget
    return record


def migrate(ledger: Ledger) -> None:
    with ledger.transaction():
        for old in ledger.read("stages", dict):
            if "settings" in old["run"]:
                record = upgraded_record(old)
                ledger.write("stages", (record.name.number,), record, record.blobs)
        for old in ledger.read("snapshots", dict, "kind = 'half-way'"):
            ledger.write("snapshots", (old["stage"], old["turn"], "periodic"), old | {"kind": "periodic"}, old["blobs"])
        ledger.delete("snapshots", "kind = 'half-way'")
