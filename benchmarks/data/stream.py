"""Reads data sets of real size from a stand-in hub: the wait for the first step, memory, disk, download and speed."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

from benchmarks.common import arguments, show, texts_of
from benchmarks.data import layouts, readers
from benchmarks.data.hub import StandInHub
from eftdist.data.request import DataRequest
from eftdist.data.tokenizer import GPT2, load_tokenizer
from eftdist.units import show_bytes, show_count

Result = TypeVar("Result")

_LINK_BITS_PER_SECOND = 100e6
_TOKENS_PER_SECOND = 320_000  # what eight RTX 4090s should need for qwen3-350m
_STEP_TOKENS = readers.BATCH_SIZE * readers.SEQ_LEN
_SMALLEST_CACHE = 500 * 10**6  # so that a run of minutes shows the cache's limit
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}


class Trial:
    """Each call begins with empty caches, and with the hub's count of bytes at zero."""

    def __init__(self, hub: StandInHub, folder: Path) -> None:
        self.hub, self.folder = hub, folder

    def _environment(self, bits_per_second: float) -> dict[str, str]:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.hub.bytes_sent, self.hub.bits_per_second = 0, bits_per_second
        return self.hub.environment(self.folder / "hf")

    def call(self, bits_per_second: float, function: Callable[..., Result], *arguments: Any) -> Result:
        spawning = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, self._environment(bits_per_second)), ProcessPoolExecutor(1, spawning) as pool:
            return pool.submit(function, *arguments).result()

    def first_step(self, request: DataRequest) -> str:
        """Starts a run of a month's tokens, on a model so small that its step takes no time."""
        environment = os.environ | self._environment(_LINK_BITS_PER_SECOND)
        shape, metrics = self.folder / "shape.json", self.folder / "run/metrics.jsonl"
        shape.write_text(json.dumps(_TINY))
        command = [sys.executable, "-m", "eftdist", "pretrain", "--config", "modern", "--tokens", "250B"]
        command += ["--data", request.data[0], "--tokenizer", request.tokenizer, "--model", str(shape)]
        command += ["--batch-size", "1", "--no-compile", "--stop-at", "2", "--out", str(metrics.parent)]
        command += ["--cache-dir", str(request.cache_dir)]
        began = time.monotonic()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as run:
            while not (metrics.exists() and metrics.stat().st_size):
                if run.poll():
                    raise SystemExit("the run ended before its first step")
                time.sleep(0.05)
            return f"{time.monotonic() - began:.0f} s, {show_bytes(self.hub.bytes_sent)}"


def measure(
    layout: layouts.Layout, tokenizers: dict[str, Path], steps: int, folder: Path, smoke: bool
) -> dict[str, str]:
    first_tokenizer = str(next(iter(tokenizers.values())))
    request = DataRequest([layout.name], first_tokenizer, readers.SEQ_LEN, True, 128, cache_dir=folder / "cache")
    unlimited, found = float("inf"), {}
    with StandInHub(layout.repositories) as hub:
        trial = Trial(hub, folder)
        found["from the command to the first step"] = trial.first_step(request)

        long = trial.call(unlimited, readers.draw_rows, replace(request, cache_size=_SMALLEST_CACHE), steps)
        for step in (max(1, steps // 10), steps):
            usage = long.usage[step]
            found[f"memory and disk after {show_count(step * _STEP_TOKENS)} tokens"] = (
                f"{show_bytes(usage.memory)}, {show_bytes(usage.disk)}"
            )
        used = steps * _STEP_TOKENS * long.characters_a_token * layout.stored_bytes_a_character
        found["bytes downloaded, against the stored bytes of the text used"] = f"{hub.bytes_sent / used:.2f}"

        late = trial.call(_LINK_BITS_PER_SECOND, readers.draw_rows, request, 1, 0, long.position)
        found["opening the data at the last of those steps"] = (
            f"{late.first_rows_seconds:.0f} s, {show_bytes(hub.bytes_sent)}"
        )
        if smoke:
            return found

        paced = trial.call(_LINK_BITS_PER_SECOND, readers.draw_rows, request, 60, _STEP_TOKENS / _TOKENS_PER_SECOND)
        found[f"time lost to waiting, at {show_count(_TOKENS_PER_SECOND)} tokens a second"] = (
            f"{paced.waited_share:.1%}"
        )
        for name, path in tokenizers.items():
            ours, peers = (
                trial.call(unlimited, speed, replace(request, tokenizer=str(path)), 4 * 10**6)
                for speed in (readers.own_speed, readers.peer_speed)
            )
            found[f"tokens a second from one core with {name}, and against `datasets`"] = (
                f"{show_count(ours)}, {ours / peers:.2f} times"
            )
    return found


def main() -> None:
    parser = arguments(__doc__, steps=1200)
    parser.add_argument("--tokenizers", default=f"{GPT2},t5", help="the first serves for all but the speeds")
    args = parser.parse_args()
    out = args.out.absolute()
    tokenizers = {name: out / "tokenizers" / Path(name).name for name in args.tokenizers.split(",")}
    for name, folder in tokenizers.items():  # the stand-in has no models
        folder.mkdir(parents=True, exist_ok=True)
        load_tokenizer(name).save(folder)
    texts, scale = list(texts_of(args.data)), 0.01 if args.smoke else 1.0
    makers = {"FineWeb-Edu": layouts.fineweb_edu} | ({} if args.smoke else {"C4": layouts.c4})
    columns = {
        name: measure(make(texts, out, scale), tokenizers, args.steps, out / "trial", args.smoke)
        for name, make in makers.items()
    }
    rows = [[label, *(column[label] for column in columns.values())] for label in columns["FineWeb-Edu"]]
    show(out / "stream.json", ["", *columns], rows)


if __name__ == "__main__":
    main()
