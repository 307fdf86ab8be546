"""Makes the weights of step 0 on the coordinator, from the seed or the hub, so that no home has to upload a model."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from eftdist.coordinator.geometry import BLOCK_BYTES, Geometry
from eftdist.models.seeded import draw_weights
from eftdist.parallel.codec import BLOCK
from eftdist.rounds.net.protocol import FirstWeights, Parameter, Run

_PIECE = 2**20  # elements that are rounded and written at once


def _from_hub(name: str, parameters: list[Parameter]) -> Iterator[Tensor]:
    from eftdist.models import hub

    with ExitStack() as stack:
        paths = sorted(hub.download(name, hub.WHOLE).glob("model*.safetensors"))
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        file_of = {key: file for file in files for key in list(file.keys())}
        for parameter in parameters:
            yield file_of[parameter.name].get_tensor(parameter.name)


def write_first_weights(run: Run, source: FirstWeights, geometry: Geometry, drafts: list[Path]) -> None:
    """Writes each fragment's file. The caller compares their checksums with the nodes', since another kind of CPU may
    draw other numbers from the same seed."""
    if source.hub_id:
        tensors = _from_hub(source.hub_id, run.parameters)
    else:
        shapes = [(each.name, each.shape) for each in run.parameters]
        tensors = draw_weights(shapes, source.std, source.seed or 0, source.init)
    dtype = torch.float32 if run.precision == "fp32" else torch.bfloat16
    with ExitStack() as stack:
        files = [stack.enter_context(draft.open("wb")) for draft in drafts]
        for index, file in enumerate(files):
            file.truncate(geometry.fragment_bytes(index))  # so padding and the outer momentum are zero
        for parameter in run.parameters:
            values, first = next(tensors).flatten(), parameter.first_block * BLOCK
            for file, fragment in zip(files, geometry.fragments, strict=True):
                start = max(first, fragment.start * BLOCK)
                stop = min(first + math.prod(parameter.shape), fragment.stop * BLOCK)
                if start < stop:
                    file.seek(start * 4 - fragment.start * BLOCK_BYTES)
                    for piece in values[start - first : stop - first].split(_PIECE):
                        file.write(piece.to(dtype).float().numpy().data)
            del values  # before the next tensor is made, since an embedding can take hundreds of megabytes
