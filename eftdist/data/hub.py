"""Data sets on the Hugging Face hub, streamed through `datasets` one shard at a time."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from eftdist.data.readers import document, find_column
from eftdist.errors import BadInput, Failure, gist
from eftdist.reporter import Reporter

Answer = TypeVar("Answer")
Shard = Callable[[], Iterator[str]]

C4 = "allenai/c4"
# Naming the files spares `datasets` from listing the 100 other configurations, which the hub rate-limits.
_C4_FILES = {"train": "en/c4-train.*.json.gz", "validation": "en/c4-validation.*.json.gz"}
OFFLINE_WAYS = (
    "Offline, pass --data builtin, local files or a folder from `eftdist prepare --out`, "
    "and --tokenizer bytes or a local folder."
)
_ANSWER_SECONDS = 6
_RETRY_PAUSES = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # five minutes: the window of the hub's rate limit


def ask(what: str, question: Callable[[], Answer]) -> Answer:
    """A first, small request. The hub's clients retry for minutes where there is no network, so it runs on a clock."""
    from huggingface_hub.errors import HfHubHTTPError

    answers: queue.Queue[Any] = queue.Queue()

    def put() -> None:
        try:
            answers.put(question())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=put, daemon=True).start()
    try:
        answer = answers.get(timeout=_ANSWER_SECONDS)
    except queue.Empty:
        answer = TimeoutError(f"no answer in {_ANSWER_SECONDS} s")
    if isinstance(answer, HfHubHTTPError) and (status := answer.response.status_code) in (401, 403, 404):
        raise BadInput(
            f"{what} is not a local path, and the hub does not offer it (HTTP {status}). "
            f"Check the name, or `hf auth login` if it is private. {OFFLINE_WAYS}"
        )
    if isinstance(answer, Exception):
        raise BadInput(f"cannot reach the hub for {what} ({gist(answer)[:100]}). {OFFLINE_WAYS}")
    return answer


def latest_revision(name: str) -> str:
    from huggingface_hub import HfApi

    return str(ask(f"the data set {name}", lambda: HfApi().dataset_info(name.partition(":")[0])).sha)


def _texts(shard: Any, name: str, column: str) -> Iterator[str]:
    for row in shard:
        try:
            text = document(row[column if column in row else find_column(list(row), column)])
        except ValueError as error:
            raise BadInput(f"{name}: {error}") from error
        if text:
            yield text


def _read(split: Any, index: int, name: str, column: str, reporter: Reporter) -> Iterator[str]:
    """A shard's documents. After a dropped connection it opens the shard again and passes over those already given."""
    given, pauses = 0, iter(_RETRY_PAUSES)
    while True:
        try:
            for text in islice(_texts(split.shard(split.num_shards, index), name, column), given, None):
                given, pauses = given + 1, iter(_RETRY_PAUSES)
                yield text
            return
        except BadInput:
            raise
        except Exception as error:  # the stack under `datasets` has no common class for a failed read
            pause = next(pauses, None)
            if pause is None:
                raise Failure(f"cannot read shard {index} of {name}: {gist(error)}. Rerun to go on.") from error
            reporter.warn(f"shard {index} of {name} broke off ({gist(error)[:100]}); trying again in {pause} s")
            time.sleep(pause)


def open_shards(name: str, revision: str, column: str, reporter: Reporter) -> tuple[list[Shard], list[Shard]]:
    """The training and validation shards of `owner/name` or `owner/name:configuration`."""
    import datasets

    datasets.disable_progress_bars()
    repository, _, configuration = name.partition(":")
    choice = {"data_files": _C4_FILES} if name == C4 else {"name": configuration or None}
    try:
        splits = datasets.load_dataset(repository, revision=revision, streaming=True, **choice)
    except Exception as error:
        raise BadInput(f"cannot open {name} (write a configuration as {repository}:NAME): {gist(error)}") from error
    if "train" not in splits:
        raise BadInput(f"{name} has no train split; it has {', '.join(splits)}")

    def shards(split: Any) -> list[Shard]:
        return [partial(_read, split, index, name, column, reporter) for index in range(split.num_shards)]

    validation = next((splits[key] for key in ("validation", "valid", "val", "dev") if key in splits), None)
    return shards(splits["train"]), [] if validation is None else shards(validation)
