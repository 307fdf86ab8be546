"""A few steps of each benchmark, so that none falls behind the product. Their figures mean nothing here."""

import json
import pkgutil
import shutil

import pytest

import benchmarks
from tests.data.helpers import jsonl
from tests.harness import free_port, needs_namespaces

BRIEF = "--data corpus.jsonl --out out --smoke --steps"
SCRIPTS = {
    "data.stream": (f"{BRIEF} 2 --tokenizers bytes", "stream.json"),
    "kills": ("--kills 1 --smoke", None),
    "links.churn": (f"{BRIEF} 150 --events 5", "churn.json"),
    "links.coordinator": (
        f"--out out --model llama-9m --nodes 4 --fragments 2 --port {free_port()}",
        "coordinator.json",
    ),
    "links.full_size": ("--out out --model llama-9m --fragments 16 --turns 1", "full_size.json"),
    "links.members": (f"{BRIEF} 18", "members.json"),
    "links.scripts": ("--out out --smoke --steps 20", "scripts.json"),
    "links.slow_link": (f"{BRIEF} 3", "slow_link.json"),
    "links.two_boxes": (f"{BRIEF} 4 --rows 4", "two_boxes.json"),
    "loss.accumulation": (f"{BRIEF} 4", "accumulation.json"),
    "loss.comparison": (f"{BRIEF} 4", "report/report.md"),
    "loss.finetune": (f"{BRIEF} 2 --model base/model", "finetune.json"),
    "loss.muon": (f"{BRIEF} 4", "search.json"),
    "loss.onebit": (f"{BRIEF} 4", "onebit_loss.json"),
    "loss.onebit_map": (f"{BRIEF} 4", "onebit_map.json"),
    "loss.ranks": (f"{BRIEF} 4", "ranks_loss.json"),
    "loss.recipe": (f"{BRIEF} 4 --width 32 --layers 1", "recipe.json"),
    "loss.vocabulary": (f"{BRIEF} 2", "vocabulary.json"),
    "muon_ranks": ("--out out --model llama-9m --ranks 2", "muon_ranks.json"),
    "nodes.bytes_spent": (f"{BRIEF} 4", "bytes_spent.json"),
    "nodes.examples": ("--out out --smoke --examples images", "speeds.json"),
    "nodes.gain": (f"{BRIEF} 2", "gain.png"),
    "nodes.long_run": (f"{BRIEF} 4 --nodes 6,2", "long_run.json"),
    "nodes.mending": (f"{BRIEF} 8", "mending.json"),
    "nodes.outer_defaults": (f"{BRIEF} 2 --nodes 2", "outer_defaults.json"),
    "nodes.sizes": (f"{BRIEF} 2", "sizes.json"),
    "overheads": (f"{BRIEF} 12", "save.json"),
    "page": ("--out out --smoke", "page.json"),
    "step": ("--data corpus.jsonl --out out --smoke --steps 2 --batch-size 1", "update.json"),
}
HELPERS = {
    "common",
    "data.hub",
    "data.layouts",
    "data.readers",
    "loss.candidates",
    "links.boxes",
    "links.stand_ins",
    "links.link_peers",
    "nodes.methods",
    "nodes.replicas",
    "nodes.simulated",
}


def test_every_script_is_listed():
    modules = {module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.") if not module.ispkg}
    assert modules == {f"benchmarks.{name}" for name in SCRIPTS.keys() | HELPERS}


def marks_of(name):
    marks = [needs_namespaces] if name.startswith("links.") else []
    if name != "links.churn":  # which checks the product too
        marks.append(pytest.mark.slowest)
    return marks


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in SCRIPTS])
def test_a_script_runs(cli, name):
    (cli.folder / "corpus.jsonl").write_text(jsonl((cli.folder / "short.txt").read_text().splitlines() * 20))
    arguments, result = SCRIPTS[name]
    if name == "page" and not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    if name == "loss.finetune":
        cli("pretrain --config micro.yaml --steps 1 --pack --seq-len 256 --out base")
    output = cli(arguments, module=f"benchmarks.{name}")
    assert (cli.folder / "out" / result).stat().st_size if result else "bit-identical" in output
    if name == "links.churn":
        facts = {row[""]: row["with faults"] for row in json.loads((cli.folder / "out" / result).read_text())}
        assert (
            sum(facts["events"].values()) >= 5
            and facts["times that the shared step fell"] == facts["different models"] == 0
        )
