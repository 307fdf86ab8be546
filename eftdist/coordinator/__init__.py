"""The coordinator. `server` takes the callers, and `hub` serves the nodes. With no socket, `project` keeps the members
and stages, `stage` decides each turn, and `roll` says who trains. `history` keeps a stage's history in the `ledger`."""
