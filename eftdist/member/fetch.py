"""`eftdist fetch`: the coordinator's weights, as a transformers folder, or a script's as plain safetensors."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from eftdist.member.join import checked_files, checked_settings
from eftdist.member.recipe import StageRecipe
from eftdist.models.architectures import declare_context, token_ids_in
from eftdist.models.spec import model_spec
from eftdist.parallel.codec import BLOCK
from eftdist.reporter import Reporter
from eftdist.rounds import buffers
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.net.visitor import Description
from eftdist.rounds.script_model import facts_in
from eftdist.run.checkpoint.format import PARTIAL
from eftdist.run.checkpoint.model_card import write_card
from eftdist.run.config.schedule import as_it_ends
from eftdist.storage import require_unused

_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def _write_model(description: Description, shared: Path, folder: Path) -> None:
    """`shared` holds the weights as float32 blocks."""
    values, files = checked_settings(StageRecipe.of(description.run).settings), checked_files(description.files)
    config = json.loads(files["config.json"])
    spec = model_spec(values["model"], int(config["vocab_size"]), values["seq_len"], token_ids=token_ids_in(config))
    declare_context(spec.config, max(config.get("max_position_embeddings", 0), values["seq_len"]))
    dtype = torch.float32 if description.run.precision == "fp32" else torch.bfloat16
    weights = {name: x.detach() for name, x in spec.build(dtype, torch.device("cpu"), 0).named_parameters()}
    flat = torch.from_file(str(shared), shared=False, size=description.run.blocks * BLOCK, dtype=torch.float32)
    for each in description.run.parameters:
        weights[each.name].copy_(flat[each.first_block * BLOCK :][: math.prod(each.shape)].view(each.shape))
    spec.write(folder, weights, {name: content for name, content in files.items() if name != "config.json"})
    write_card(
        folder, as_it_ends(values, description.ending), description.step, description.tokens, [], description.story
    )


def _write_tensors(description: Description, shared: Path, folder: Path) -> None:
    """A script's project has no config, so this writes its trained parameters and its buffers alone."""
    flat = torch.from_file(str(shared), shared=False, size=description.run.blocks * BLOCK, dtype=torch.float32)
    facts, tensors = facts_in(description.run), buffers.in_project(description.files)
    for each in description.run.parameters:
        dtype = _DTYPES.get(facts[each.name].dtype, torch.float32)
        tensors[each.name] = (
            flat[each.first_block * BLOCK :][: math.prod(each.shape)].view(each.shape).to(dtype, copy=True)
        )
    save_file(tensors, folder / "model.safetensors")


def fetch_model(invite: Invite, out: Path, step: int | None, reporter: Reporter) -> Description:
    """Writes the newest shared weights to `out`, or those of the last snapshot that is not past `step`."""
    require_unused(out := out.absolute())
    draft = out.with_name(f".{out.name}{PARTIAL}")
    draft.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.NamedTemporaryFile(dir=draft) as shared:

            def write(data: bytes, total: int) -> None:
                shared.write(data)
                reporter.progress("Downloading the model, in kB", shared.tell() // 1000, total // 1000)

            description = visitor.download_model(invite, write, step)
            shared.flush()
            write_folder = _write_tensors if description.run.own_pace else _write_model
            write_folder(description, Path(shared.name), draft)
        draft.replace(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return description
