"""A few steps of each benchmark, so that none falls behind the product. Their figures mean nothing here."""

import json
import pkgutil

import pytest

import benchmarks
from tests.harness import needs_namespaces

BRIEF = "--data corpus.txt --out out --smoke --steps"
SCRIPTS = {
    "accumulation": (f"{BRIEF} 4", "accumulation.json"),
    "comparison": (f"{BRIEF} 4", "report/report.md"),
    "kills": ("--kills 1 --smoke", None),
    "muon": (f"{BRIEF} 4", "search.json"),
    "muon_ranks": ("--out out --model llama-9m --ranks 2", "muon_ranks.json"),
    "nodes_loss": (f"{BRIEF} 4", "nodes_loss.json"),
    "onebit_loss": (f"{BRIEF} 4", "onebit_loss.json"),
    "overheads": (f"{BRIEF} 12", "save.json"),
    "ranks_loss": (f"{BRIEF} 4", "ranks_loss.json"),
    "step": ("--data corpus.txt --out out --smoke --steps 2 --batch-size 1", "update.json"),
    "second_box": (f"{BRIEF} 3", "second_box_targets.json"),
    "slow_link": (f"{BRIEF} 3", "slow_link.json"),
    "members": (f"{BRIEF} 18", "members.json"),
    "churn": (f"{BRIEF} 150 --events 5", "churn.json"),
}
ON_SHAPED_LINKS = ("second_box", "slow_link", "members", "churn")
HELPERS = {"boxes", "candidates", "common", "link_peers", "round_peers"}


def test_every_script_is_listed():
    assert {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} == SCRIPTS.keys() | HELPERS


@pytest.mark.parametrize("name", [pytest.param(x, marks=[needs_namespaces] * (x in ON_SHAPED_LINKS)) for x in SCRIPTS])
def test_a_script_runs(cli, name):
    (cli.folder / "corpus.txt").write_text((cli.folder / "short.txt").read_text() * 20)
    arguments, result = SCRIPTS[name]
    output = cli(arguments, module=f"benchmarks.{name}")
    assert (cli.folder / "out" / result).stat().st_size if result else "bit-identical" in output
    if name == "churn":
        facts = {row[""]: row["with faults"] for row in json.loads((cli.folder / "out" / result).read_text())}
        assert sum(facts["events"].values()) >= 5 and facts["steps lost"] == facts["different models"] == 0
