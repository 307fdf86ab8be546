"""Makes this machine's folder for a stage, from what a coordinator describes.

What a project sends is data. Nothing in it may name code to run, or a path to read or write.
"""

import re
from itertools import count
from pathlib import Path
from typing import Any

from eftdist.config_files import shipped
from eftdist.data.cache import file_roles
from eftdist.data.sources import is_hub_id
from eftdist.data.tokenizer import AS_SAVED
from eftdist.errors import BadInput
from eftdist.launcher.hardware import probe
from eftdist.member import shared_data
from eftdist.member.description import LOCAL_FILES, SHARED_SETTINGS, corpus_files, differing_file
from eftdist.member.node_folder import SHARED_DATA, STAND_IN, NodeFolder, Place
from eftdist.member.recipe import StageRecipe
from eftdist.models.shapes import find_model
from eftdist.models.side_files import SIDE_FILES
from eftdist.reporter import Reporter
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.visitor import Description
from eftdist.run.config.overrides import Values, data_requests, sources
from eftdist.run.config.resolve import choose_precision
from eftdist.run.config.settings import AUTO, FIELDS, RECIPE, RULE_FILE, RULE_SETTINGS, Settings, flag, parse
from eftdist.run.job import default_out
from eftdist.run.stand_in import write_record
from eftdist.storage import lock_folder, write_bytes


def checked_settings(described: dict[str, Any]) -> Values:
    values = parse({name: value for name, value in described.items() if name in SHARED_SETTINGS}, "the run's settings")
    model = values.get("model")
    if not isinstance(model, dict) and model not in shipped("models.yaml"):
        raise BadInput("the run's model is neither a preset nor a shape, so it is not taken")
    for name, value in values.items():
        if isinstance(value, str) and name != "text_column" and not re.fullmatch(r"[\w .:-]+", value):
            raise BadInput(f"the run's {flag(name)} looks like a path, so it is not taken")
    return values | {"model": find_model(model)}


def checked_files(files: dict[str, bytes]) -> dict[str, bytes]:
    for name in (name for name in files if name not in ("config.json", *SIDE_FILES)):
        raise BadInput(f"the run sent a file named {name[:80]!r}, which is no part of a model's folder")
    return files


def own_rule_files(values: Values, given: Values) -> Values:
    """Returns this machine's copy of each optimizer that the run takes from a file."""
    from_files = [name for name in RULE_SETTINGS if RULE_FILE.fullmatch(values.get(name, ""))]
    for name in (name for name in from_files if name not in given):
        raise BadInput(
            f"the run uses an optimizer of its own, {values[name]}, and code is never taken from a run. "
            f"Get that file from somebody whom you trust, and pass {flag(name)} FILE.py:NAME."
        )
    return {name: given[name] for name in from_files}


def _corpus(described: dict[str, Any], given: Values, shared: dict[int, str], takes_any_copy: bool) -> Values:
    """A corpus on the hub comes by its name. Each local one that is not shared needs a --data, in the run's order.
    With `takes_any_copy`, one --data for each source may stand for those on the hub too."""
    names, own = [str(name) for name in described.get("data", [])], sources(given.get("data", []))
    if shared or len(own) != len(names) or not takes_any_copy:
        is_public = [name in ("c4", "builtin") or (is_hub_id(name) and not Path(name).exists()) for name in names]
        lacking = [index for index in range(len(names)) if not is_public[index] and index not in shared]
        if lacking and len(own) != len(lacking):
            raise BadInput(
                f"the run trains on {LOCAL_FILES}, which it does not send. Get a copy, and give --data PATH"
                + (f" {len(lacking)} times, in the run's order." if len(lacking) > 1 else ".")
                + " Or ask its owner for --share-data."
            )
        found = dict(enumerate(names)) | shared | dict(zip(lacking, own, strict=False))
        own = [found[index] for index in range(len(names))]
    values: Values = {"data": own if len(own) > 1 else own[0]}
    if described.get("has_val_data"):
        if not (val_data := shared.get(shared_data.VALIDATION) or given.get("val_data")):
            raise BadInput("the run validates on files of its own. Get a copy, and give --val-data PATH.")
        values["val_data"] = val_data
    return values


def write_stand_in(folder: Path, description: Description, start: Any, origin: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in checked_files(description.files).items():
        write_bytes(folder / name, content)
    (folder / AS_SAVED).touch()
    write_record(folder, start, origin)


def stand_in_values(described: dict[str, Any], folder: Path) -> Values:
    names = [
        "tokenizer",
        *["fork_from"] * bool(described.get("is_fork")),
        *["branch_from"] * bool(described.get("is_branch")),
    ]
    return dict.fromkeys(names, str(folder))


def set_up(folder: NodeFolder, invite: Invite, description: Description, given: Values, reporter: Reporter) -> None:
    """Writes the folder of a stage that has yet to take a step here, so that joining is then a resume. The stage
    before it is put away only once this one has all that it needs."""
    run, recipe, before = description.run, StageRecipe.of(description.run), folder.place()
    values = checked_settings(recipe.settings)
    checked_files(description.files)
    stored = (before and (folder.of_stage(before.stage).stored_settings() or folder.stored_settings())) or {}
    values |= own_rule_files(values, given)
    if not stored:
        folder.check_usable(resume=False)
    if before and stored and before.data_key == recipe.data_key:
        values |= {name: stored[name] for name in ("data", "val_data") if name in stored}
    else:
        shared = shared_data.download(invite, run.shared_files, folder.path / SHARED_DATA, reporter)
        values |= _corpus(recipe.settings, given, shared, takes_any_copy=not stored)
    values |= {name: value for name, value in stored.items() if name in FIELDS and name not in RECIPE}
    values["precision"] = choose_precision(given.get("precision", stored.get("precision", AUTO)), probe())
    settings = Settings(**values | stand_in_values(recipe.settings, folder.path / STAND_IN))
    files = [entry for request in data_requests(settings) for entry in file_roles(request)]
    if file := differing_file(recipe.corpus, corpus_files(files)):
        raise BadInput(f"this node's data differs from the run's: {file}")
    folder.path.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder.path):
        if before and stored:
            folder.write_place(before)  # a folder from before there were stages is known only by its checkpoints
            folder.put_away(before.stage)
        write_stand_in(folder.path / STAND_IN, description, recipe.identity.get("start"), recipe.origin)
        folder.write_settings(settings)
        folder.write_place(Place(description.stage, before.node if before else None, recipe.data_key))


def default_folder(description: Description) -> NodeFolder:
    """Returns the first of runs/NAME, runs/NAME-2 and so on that is this project's, or is free."""
    name = Path(default_out(checked_settings(StageRecipe.of(description.run).settings))).absolute()
    for number in count(1):
        folder = NodeFolder(name if number == 1 else name.with_name(f"{name.name}-{number}"))
        place = folder.place()
        if place.stage.project == description.stage.project if place else not folder.config.exists():
            return folder
    raise AssertionError
