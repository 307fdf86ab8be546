"""How long the page takes to load with a month of history, and what twenty viewers cost a run. It needs Chromium."""

import argparse
import http.client
import json
import math
import random
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean, median, stdev

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.common import SMALL, free_port, show
from eftdist import processes
from eftdist.cli.main import run
from eftdist.run.checkpoint.run_folder import RunFolder

VIEWERS = 20
MONTH = 30 * 86_400  # steps, at one a second
SYNC_EVERY, FRAGMENTS = 32, 4


def _run_into(log: Path, arguments: list[str]) -> None:
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    run(arguments)


@contextmanager
def command(log: Path, arguments: list[object], ready: str) -> Iterator[psutil.Process]:
    log.write_text("")
    process = processes.start(_run_into, log, list(map(str, arguments)), cuda=False)
    try:
        while ready not in log.read_text():
            if not process.is_alive():
                raise SystemExit(log.read_text())
            time.sleep(0.05)
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


@contextmanager
def viewers(port: int, count: int) -> Iterator[None]:
    """Each downloads what a browser with an empty cache would, and then asks as often as the page does."""
    stop = threading.Event()

    def watch(delay: float) -> None:
        connection, shown = http.client.HTTPConnection("127.0.0.1", port), None

        def get(name: str, gzipped: bool = True) -> bytes:
            connection.request("GET", f"/{name}", headers={"Accept-Encoding": "gzip"} if gzipped else {})
            return connection.getresponse().read()

        stop.wait(delay)
        for name in ("", "page.js", "vega.js"):
            get(name)
        while not stop.is_set():
            if (history := json.loads(get("now.json", gzipped=False))["history"]) != shown:
                shown = history
                get("history.json")
            stop.wait(2)

    threads = [threading.Thread(target=watch, args=(2 * index / count,)) for index in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def cost_to_a_run(out: Path, spells: int, seconds: float, compiled: bool) -> list[list[str]]:
    """A node trains through a coordinator, while spells without viewers and with them alternate."""
    invite, node, port = out / "hub" / "invite", RunFolder(out / "node"), free_port()
    settings = {"model": SMALL, "data": "builtin", "tokenizer": "bytes", "seq_len": 64, "steps": MONTH, "lr": 0.003}
    settings |= {"sync_every": SYNC_EVERY, "fragments": FRAGMENTS, "eval_at": [1], "eval_rows": 64, "compile": compiled}
    (out / "run.yaml").write_text(json.dumps(settings))
    hub = ["coordinate", "--out", invite.parent, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    train = ["pretrain", "--config", out / "run.yaml", "--invite", invite, "--out", node.path, "--log-every", 1]
    turns: dict[int, list[float]] = {0: [], VIEWERS: []}
    cpu: dict[int, list[float]] = {0: [], VIEWERS: []}
    with ExitStack() as stack:
        stack.enter_context(command(out / "hub.log", hub, "Listening"))
        stack.enter_context(command(out / "node.log", train, "step 10/"))
        server = stack.enter_context(command(out / "page.log", ["status", invite, "--serve", port], "Ctrl-C"))
        for count in (0, VIEWERS) * spells:
            lines, used = len(node.metrics()), cpu_seconds(server)
            with viewers(port, count):
                time.sleep(seconds)
            cpu[count].append((cpu_seconds(server) - used) / seconds)
            turns[count].append(mean(x["step_seconds"] for x in node.metrics()[lines - 1 :]) * SYNC_EVERY / FRAGMENTS)
    return [
        ["a turn", *(f"{1e3 * mean(each):.0f} ± {1e3 * stdev(each):.0f} ms" for each in turns.values())],
        ["the server's share of a core", *(f"{mean(each):.1%}" for each in cpu.values())],
    ]


def write_month(real: RunFolder, folder: RunFolder, steps: int) -> None:
    """Repeats a real run's lines with made-up losses: one every 10 steps, and a validation every 1,000."""
    validation, *_, plain = real.metrics()
    folder.path.mkdir()
    folder.write_summary(real.summary())
    with folder.metrics_file.open("w") as file:
        for step in range(10, steps + 1, 10):
            loss = 2.5 + 30 / math.sqrt(step) + random.gauss(0, 0.05)
            line = plain if step % 1000 else validation | {"val_loss": loss}
            print(json.dumps(line | {"step": step, "loss": loss}), file=file)


def load_times(folder: Path, loads: int) -> list[list[str]]:
    """Each load has an empty cache, and counts from the browser's first request to the frame that shows each part."""
    port, parts = free_port(), {"the figures": "#figures dd", "the chart too": ".mark-line path"}
    watch = """selector => new Promise(done => {
        const look = () => document.querySelector(selector) ? done(performance.now()) : requestAnimationFrame(look);
        look();
    })"""
    rows = {name: [f"loading {name}"] for name in parts}
    with (
        command(folder.with_suffix(".log"), ["status", folder, "--serve", port], "Ctrl-C"),
        sync_playwright() as driver,
    ):
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for count in (0, VIEWERS):
            times = []
            with viewers(port, count):
                for _ in range(loads):
                    page = browser.new_page(viewport={"width": 390, "height": 844})
                    page.add_init_script(f"window.parts = Promise.all({json.dumps([*parts.values()])}.map({watch}))")
                    page.goto(f"http://127.0.0.1:{port}/")
                    times.append(page.evaluate("window.parts"))
                    page.close()
            for row, own in zip(rows.values(), zip(*times, strict=True), strict=True):
                row.append(f"{median(own) / 1e3:.2f} s (at most {max(own) / 1e3:.2f})")
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--smoke", action="store_true", help="one trial of everything, only to see that it runs")
    args = parser.parse_args()
    for name in ("hub", "node", "month"):
        shutil.rmtree(args.out / name, ignore_errors=True)
    args.out.mkdir(parents=True, exist_ok=True)
    costs = cost_to_a_run(args.out, *((2, 0.2) if args.smoke else (6, 10.0)), compiled=not args.smoke)
    write_month(RunFolder(args.out / "node"), RunFolder(args.out / "month"), 2000 if args.smoke else MONTH)
    loads = load_times(args.out / "month", 1 if args.smoke else 9)
    shutil.rmtree(args.out / "month")
    show(args.out / "page.json", ["", "no other viewer", f"{VIEWERS} viewers"], loads + costs)


if __name__ == "__main__":
    main()
