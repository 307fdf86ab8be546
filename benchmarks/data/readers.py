"""What reads a stand-in hub for `benchmarks.data.stream`. Each function is called in a new process, because the hub's
clients read their address when they are imported."""

import os
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from eftdist.data.corpus import open_corpus
from eftdist.data.request import DataRequest
from eftdist.data.start import Draw
from eftdist.data.stream.position import DataPosition
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import WindowStart
from eftdist.reporter import Reporter
from eftdist.run.feed import Feed

BATCH_SIZE, SEQ_LEN = 128, 2048
_ONE_RANK: Any = SimpleNamespace(local_rank=0, gather=lambda value: [value])


@dataclass
class Usage:
    memory: int = (
        0  # the most so far, of both processes, beyond what the training process had before it opened the data
    )
    disk: int = 0


@dataclass
class Drawn:
    first_rows_seconds: float
    waited_share: float  # of the time after the first step
    usage: dict[int, Usage]  # by step
    position: DataPosition
    characters_a_token: float


def _memory() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _disk(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def draw_rows(request: DataRequest, steps: int, step_seconds: float = 0, start: DataPosition | None = None) -> Drawn:
    """Takes a run's rows as its loop does, and sleeps in place of each step."""
    began, memory_before = time.monotonic(), _memory()
    first_step = start.step if start else 0
    last_step = first_step + steps
    corpus = open_corpus(request, Draw(last_step, BATCH_SIZE, 0, (1,)), Reporter(), own=start)
    most, usage = Usage(), {}
    with closing(Feed(corpus, SEQ_LEN, corpus.tokenizer.size, _ONE_RANK, Reporter())) as feed:
        feed.seek(first_step)
        for step in range(first_step + 1, last_step + 1):
            for _ in feed.load(step, last_step):
                most.memory = max(most.memory, _memory() - memory_before)
            rows = feed.rows(step)
            if step == first_step + 1:
                first_rows_at, feed.waited_seconds = time.monotonic(), 0.0
            most = usage[step] = Usage(
                max(most.memory, _memory() - memory_before), max(most.disk, _disk(request.cache_dir))
            )
            time.sleep(step_seconds)
        waited_share = feed.waited_seconds / (time.monotonic() - first_rows_at)
        characters = sum(len(corpus.tokenizer.pipeline.decode(row.tolist())) for row in rows.ids)
        return Drawn(first_rows_at - began, waited_share, usage, feed.position(last_step), characters / rows.ids.size)


def _on_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def own_speed(request: DataRequest, tokens: int) -> float:
    """Returns tokens a second of CPU time, for downloading, parsing, tokenizing and packing."""
    _on_one_core()
    source = open_corpus(request, Draw(1, 1, 0, (1,)), Reporter()).sources[0].tokens
    assert isinstance(source, StreamedSource)
    start, made, began = source.make(WindowStart()).info.next, 0, time.process_time()
    while start and made < tokens:
        window = source.make(start)
        start, made = window.info.next, made + len(window.rows.tokens)
    return made / (time.process_time() - began)


def peer_speed(request: DataRequest, tokens: int) -> float:
    """The same for `datasets` streaming with transformers' tokenizer in batches, without packing. Its first batch is
    not timed."""
    import datasets
    import transformers

    _on_one_core()
    transformers.logging.set_verbosity_error()
    repository, _, configuration = request.data[0].partition(":")
    if repository == "c4":
        stream = datasets.load_dataset("allenai/c4", data_files="en/c4-train.*", split="train", streaming=True)
    else:
        stream = datasets.load_dataset(repository, configuration, split="train", streaming=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.tokenizer)
    batches = stream.select_columns("text").iter(1000)
    next(batches)
    made, began = 0, time.process_time()
    while made < tokens:
        made += sum(map(len, tokenizer(next(batches)["text"], return_attention_mask=False)["input_ids"]))
    return made / (time.process_time() - began)
