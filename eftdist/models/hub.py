"""Models on the Hugging Face hub, as folders in its own cache."""

import os
from functools import cache, partial
from pathlib import Path

from eftdist.data import hub
from eftdist.data.names import is_hub_id
from eftdist.errors import BadInput, Failure

CONFIG = ("config.json",)
# Nothing that can run: no pickled weights, and no Python.
ALL_BUT_WEIGHTS = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")
WHOLE = (*ALL_BUT_WEIGHTS, "model.safetensors", "model-*.safetensors")


def hub_id(path: str | Path) -> str | None:
    """Gives the `owner/name` that a path stands for, if no folder `owner` is in the working directory."""
    name = os.path.relpath(path)
    return name if is_hub_id(name) and ":" not in name else None


@cache
def download(name: str, files: tuple[str, ...]) -> Path:
    """Gives the folder of the newest revision or, if the hub does not answer, of the one downloaded before."""
    from huggingface_hub import HfApi, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    what, repository, revision = f"the model {name}", hub.without_revision(name), hub.revision_in(name)
    try:
        hub.ask(what, partial(HfApi().model_info, repository, revision=revision, expand=["sha"]))
    except BadInput as error:
        if isinstance(cached := try_to_load_from_cache(repository, CONFIG[0], revision=revision), str):
            return Path(cached).absolute().parent
        raise BadInput(str(error).replace(hub.OFFLINE_WAYS, "Offline, name a local folder.")) from error
    fetch = partial(
        snapshot_download, repository, revision=revision, allow_patterns=list(files), ignore_patterns=["*/*"]
    )
    try:
        with disable_progress_bars():
            folder = Path(str(fetch()))
    except Failure:
        raise
    except Exception as error:  # the hub's client has no common class for a failed download
        raise BadInput(f"cannot download {name}: {hub.explain(error)}") from error
    if not (folder / CONFIG[0]).is_file():
        raise BadInput(f"{name} has no {CONFIG[0]}, so it is no transformers model")
    return folder
