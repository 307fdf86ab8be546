"""Makes this machine's folder for a stage, from what a coordinator describes.

What a project sends is data. Nothing in it may name code to run, or a path to read or write.
"""

import re
from itertools import count
from pathlib import Path
from typing import Any

from eftdist.config_files import shipped
from eftdist.data.names import is_hub_id
from eftdist.data.opening import FileChoices
from eftdist.data.tokenizer import AS_SAVED
from eftdist.errors import BadInput
from eftdist.launcher.hardware import probe
from eftdist.member import shared_data
from eftdist.member.description import (
    LOCAL_FILES,
    SHARED_SETTINGS,
    corpus_files,
    described_sources,
    differing_file,
    stated_position,
)
from eftdist.member.node_folder import SHARED_DATA, STAND_IN, NodeFolder, Place
from eftdist.member.recipe import StageRecipe
from eftdist.models.shapes import find_model
from eftdist.models.side_files import SIDE_FILES
from eftdist.reporter import Reporter
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.visitor import Description
from eftdist.run.checkpoint.format import newest_manifest
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Values, data_request, sources
from eftdist.run.config.identity import differences
from eftdist.run.config.resolve import choose_precision
from eftdist.run.config.settings import AUTO, FIELDS, KEPT, RECIPE, RULE, RULE_FILE, Settings, flag, names_where, parse
from eftdist.run.data_identity import stated_data
from eftdist.run.job import default_out
from eftdist.run.stand_in import read_record, write_record
from eftdist.storage import lock_folder, write_bytes


def checked_settings(described: dict[str, Any]) -> Values:
    values = parse({name: value for name, value in described.items() if name in SHARED_SETTINGS}, "the run's settings")
    model = values.get("model")
    if not isinstance(model, dict) and model not in shipped("models.yaml"):
        raise BadInput("the run's model is neither a preset nor a shape, so this node refuses the run")
    for name, value in values.items():
        if isinstance(value, str) and name != "text_column" and not re.fullmatch(r"[\w .:-]+", value):
            raise BadInput(f"the run's {flag(name)} looks like a path, so this node refuses the run")
    return values | {"model": find_model(model)}


def checked_files(files: dict[str, bytes]) -> dict[str, bytes]:
    for name in (name for name in files if name not in ("config.json", *SIDE_FILES)):
        raise BadInput(f"the run sent a file named {name[:80]!r}, which is no part of a model's folder")
    return files


def own_rule_files(values: Values, given: Values) -> Values:
    """Returns this machine's copy of each optimizer that the run takes from a file."""
    from_files = [name for name in names_where(RULE) if RULE_FILE.fullmatch(values.get(name, ""))]
    for name in (name for name in from_files if name not in given):
        raise BadInput(
            f"the run uses an optimizer of its own, {values[name]}, and code is never taken from a run. "
            f"Get that file from somebody whom you trust, and pass {flag(name)} FILE.py:NAME."
        )
    return {name: given[name] for name in from_files}


def _sources(
    described: dict[str, Any], setting: str, given: Values, shared: dict[int, str], takes_any_copy: bool
) -> list[str]:
    """A source on the hub comes by its name. Each local one that is not shared needs a flag, in the run's order.
    With `takes_any_copy`, one flag for each source may stand for those on the hub too."""
    names, own = described_sources(described, setting), sources(given.get(setting))
    if takes_any_copy and not shared and len(own) == len(names):
        return own
    found = {}
    for index, name in enumerate(names):
        number = shared_data.source_number(setting, index)
        if number in shared:
            found[index] = shared[number]
        elif name in ("c4", "builtin") or (is_hub_id(name) and not Path(name).exists()):
            found[index] = name
    lacking = [index for index in range(len(names)) if index not in found]
    if lacking and len(own) != len(lacking):
        use = "trains" if setting == "data" else "validates"
        times = f" {len(lacking)} times, in the run's order" if len(lacking) > 1 else ""
        raise BadInput(
            f"the run {use} on {LOCAL_FILES}, which the coordinator does not send. Get a copy, and give "
            f"{flag(setting)} PATH{times}. Or ask the run's owner for --share-data."
        )
    found |= dict(zip(lacking, own, strict=False))
    return [found[index] for index in range(len(names))]


def as_setting(names: list[str]) -> str | list[str] | None:
    if len(names) > 1:
        return names
    return names[0] if names else None


def local_paths(stored: Values) -> list[Path]:
    names = sources(stored.get("data")) + sources(stored.get("val_data"))
    return [Path(name) for name in names if Path(name).is_absolute()]


def data_has_moved(stored: Values) -> bool:
    """Whether a file, a folder or a glob that a run's settings name is no longer there."""
    return any(
        not path.exists() and not any(Path("/").glob(str(path.relative_to("/")))) for path in local_paths(stored)
    )


def _has_the_data(folder: RunFolder, recipe: StageRecipe) -> bool:
    """Whether the stage in this folder trained on the data that the run states. An earlier release's stage states
    none until a node has come, so its list of files has to decide."""
    stated = stated_data(recipe.identity)
    if not stated:
        return not differing_file(recipe.corpus, corpus_files(folder.files()))
    own = newest_manifest(folder.checkpoints).get("identity")
    own = own or (read_record(str(folder.path / STAND_IN)) or {}).get("data") or {}
    return stated.keys() <= own.keys() and not differences(stated, own)


def write_stand_in(folder: Path, description: Description, record: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in checked_files(description.files).items():
        write_bytes(folder / name, content)
    (folder / AS_SAVED).touch()
    write_record(folder, record)


def stand_in_values(described: dict[str, Any], folder: Path) -> Values:
    names = ["tokenizer"]
    if described.get("is_fork"):
        names.append("fork_from")
    if described.get("is_branch"):
        names.append("branch_from")
    return dict.fromkeys(names, str(folder))


def set_up(folder: NodeFolder, invite: Invite, description: Description, given: Values, reporter: Reporter) -> None:
    """Writes the folder of a stage that has yet to take a step here, so that joining is then a resume. The stage
    before it is put away only once this one has all that it needs."""
    run, recipe, before = description.run, StageRecipe.of(description.run), folder.place()
    values = checked_settings(recipe.settings)
    checked_files(description.files)
    stored = (before and (folder.of_stage(before.stage).stored_settings() or folder.stored_settings())) or {}
    values |= own_rule_files(values, given)
    if stored:
        kept = [name for name in names_where(KEPT) if name != "precision"]
        folder.check_holds_a_node({name: recipe.identity.get(name) for name in kept})
    else:
        folder.check_usable(resume=False)
    earlier: RunFolder = folder
    if before and folder.of_stage(before.stage).config.exists():  # it was put away by a try that was cut short
        earlier = folder.of_stage(before.stage)
    if stored and _has_the_data(earlier, recipe) and not data_has_moved(stored):
        values |= {name: stored[name] for name in ("data", "val_data") if name in stored}
    else:
        shared = shared_data.download(invite, run.shared_files, folder.path / SHARED_DATA, reporter)
        for setting in ("data", "val_data"):
            values[setting] = as_setting(
                _sources(recipe.settings, setting, given, shared, takes_any_copy=not stored or data_has_moved(stored))
            )
    values |= {name: value for name, value in stored.items() if name in FIELDS and name not in RECIPE}
    values["precision"] = choose_precision(given.get("precision", stored.get("precision", AUTO)), probe())
    settings = Settings(**values | stand_in_values(recipe.settings, folder.path / STAND_IN))
    files = FileChoices.of(data_request(settings)).roles()
    if file := differing_file(recipe.corpus, corpus_files(files)):
        raise BadInput(f"this node's data differs from the run's: {file}")
    folder.path.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder.path):
        if before and stored:
            folder.write_place(before)  # a folder from before there were stages is known only by its checkpoints
            folder.put_away(before.stage)
        position = stated_position(description)
        record = {"start": recipe.identity.get("start"), "origin": recipe.origin, "data": stated_data(recipe.identity)}
        record["went_back"] = run.went_back_from is not None or run.mending is not None
        write_stand_in(folder.path / STAND_IN, description, record | {"position": position and position.as_json()})
        folder.write_settings(settings)
        node = before.node if before else None
        folder.write_place(Place(description.stage, node, run.first_step, run.went_back_from, run.mending))


def default_folder(description: Description) -> NodeFolder:
    """Returns the first of runs/NAME, runs/NAME-2 and so on that is this project's, or is free."""
    name = Path(default_out(checked_settings(StageRecipe.of(description.run).settings))).absolute()
    for number in count(1):
        folder = NodeFolder(name if number == 1 else name.with_name(f"{name.name}-{number}"))
        place = folder.place()
        if place.stage.project == description.stage.project if place else not folder.config.exists():
            return folder
    raise AssertionError
