"""The entries of a run's identity that stand for its data."""

from collections.abc import Sequence

from eftdist.data.corpus import Corpus
from eftdist.data.stream.position import DataPosition
from eftdist.run.config.identity import Identity, by_content

STATED = ("train_rows", "validation_data")  # these follow from the sources alone, and so hold from stage to stage


def sources_entry(names: Sequence[str], position: DataPosition) -> dict[str, str]:
    return by_content(", ".join(names), "+".join(each.stored_id or each.source_id for each in position.own_sources))


def data_entries(corpus: Corpus) -> Identity:
    validation = [each for each, _ in corpus.validation]
    validated = ", ".join(each.name for each in validation)
    entries = {
        "train_rows": sources_entry([source.name for source in corpus.sources], corpus.position),
        "validation_data": by_content(validated, "+".join(corpus.opened.val_data_ids) or "the sources' own"),
    }
    if not any(each.stored_id for each in corpus.position.own_sources):  # otherwise the run began on other rows
        entries["validation_rows"] = by_content(validated, "+".join(each.rows.fingerprint() for each in validation))
    return entries


def stated_data(identity: Identity) -> Identity:
    return {name: identity[name] for name in STATED if name in identity}
