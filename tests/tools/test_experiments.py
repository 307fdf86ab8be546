import json
import os
import re
import statistics
import subprocess

import pytest

from eftdist.errors import BadInput
from eftdist.rounds.schedule import SYNC_EVERY
from eftdist.tools.experiments.grid import flag_axes, points
from eftdist.tools.experiments.sweep_columns import columns
from eftdist.tools.report.report import report
from tests.harness import REPOSITORY, needs_namespaces
from tests.tools.report.conftest import Heard, write_run

SWEEP = "sweep --config tiny.yaml --out sweep"


@pytest.mark.slow
def test_a_sweep_outlives_divergence_reports_and_resumes(cli):
    line = f"{SWEEP} --opt sgd --steps 30 --grid lr=0.01,0.3,1e12 --seeds 0,1"
    output = cli(line)
    losses = [cli.summary(f"sweep/lr=0.3,seed={seed}")["val_loss"] for seed in (0, 1)]
    assert f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}" in output
    assert "| 0.3 | 5.278 (llama-60m) |" in (cli.folder / "sweep/report.md").read_text()
    assert "diverged" in output and "grid's edge" not in output and (cli.folder / "sweep/report.html").exists()
    output = cli(line.replace("0.01,0.3,1e12", "1e-2,0.3,0.003"))
    assert "6 runs, 2 to do" in output and "the best lr is 0.3, at the grid's edge; try higher" in output


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("sweep --seeds 0", "report.md"),
        ("sweep --seeds 0", "layers-2.png"),
        ("sweep --seeds 0 --slurm", "sweep.sbatch"),
        ("sweep --seeds 0 --slurm", "seed=0.yaml"),
        ("scale", "scale.json"),
        ("scale", "scale.png"),
        ("scale --slurm", "scale.sbatch"),
    ],
)
def test_a_users_file_in_the_way_is_refused_before_any_run(cli, command, name):
    (out := cli.folder / "out").mkdir()
    (out / name).write_text("mine")
    assert name in cli(f"{command} --config tiny.yaml --out out", expect=2)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "mine"}


@pytest.mark.parametrize(
    ("flags", "settings", "cells"),
    [
        ({}, {"model": "llama-9m", "lr": 0.002}, ["0.002 (borrowed from llama-60m)", "3.929 (llama-60m)"]),
        ({"lr": "2e-3"}, {"model": "llama-9m", "lr": 0.002, "p2": 0.3}, ["0.002", "4.240 (llama-60m, p2=0.3)"]),
        ({}, {"model": "llama-350m", "lr": 0.001}, ["0.001", "3.698 (llama-350m)"]),
        ({}, {"model": "llama-350m", "opt": "sgd", "lr": 0.2}, ["0.2 (borrowed from llama-60m)", "5.278 (llama-60m)"]),
        ({}, {"model": "llama-20m", "opt": "muon", "lr": 0.006}, ["0.006", "–"]),
    ],
)
def test_a_sweeps_table_has_the_rate_and_the_papers_loss(flags, settings, cells, tmp_path):
    write_run(tmp_path / "seed=0", **settings)
    report([tmp_path], None, heard := Heard(), columns(points(None, flags, flag_axes([], "0"))))
    assert heard.rows[0][-4:-2] == cells


def test_a_bad_point_is_refused_before_any_run(cli):
    assert "p2=1.5" in cli(f"{SWEEP} --grid p2=0.1,1.5", expect=2)
    assert not (cli.folder / "sweep").exists()


@pytest.mark.slowest
def test_a_slurm_array_task_runs_its_point(cli):
    for rates in ("0.1", "0.1,0.2"):  # the second replaces the first's files
        cli(f"{SWEEP} --steps 2 --grid lr={rates} --slurm")
    environment = os.environ | cli.environment | {"SLURM_ARRAY_TASK_ID": "1"}
    subprocess.run(["bash", cli.folder / "sweep/sweep.sbatch"], env=environment, check=True)
    assert "2 runs, 1 to do" in cli(f"{SWEEP} --steps 2 --grid lr=0.1,0.2")


@pytest.mark.parametrize(("name", "count"), [("paper-60m", 11), ("paper-350m", 8), ("paper-p2", 6), ("paper-lr", 98)])
def test_the_papers_sweeps(name, count):
    assert len(points(name, {}, {})) == count


def test_grids():
    assert [point.name for point in points("paper-p2", {"p2": "0.1"}, flag_axes([], "3"))] == ["seed=3"]
    assert "/" not in points(None, {}, flag_axes(["data=../a/b"], None))[0].name
    with pytest.raises(BadInput, match="limit is 10,000"):
        points(None, {}, flag_axes(["steps=" + ",".join(["1"] * 101)], ",".join(["1"] * 100)))


@pytest.mark.slow
def test_the_rule_in_the_docs_gets_the_exchange_checkpoints_and_sweeps(cli):
    example = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/experiments.md").read_text(), re.S)[1]
    (cli.folder / "mine.py").write_text(example)
    line = "pretrain --config tiny.yaml --opt mine.py:softsign --nproc 2 --exchange onebit --resume"
    assert "lead 2" in cli(f"{line} --out calm")
    cli(f"{line} --out run --stop-at 7")
    (cli.folder / "mine.py").write_text(example + "# edited\n")
    assert "the rule was" in cli(f"{line} --out run", expect=2)
    (cli.folder / "mine.py").write_text(example)
    assert "cannot run code" in cli("pretrain --out run --resume", expect=2)
    cli(f"{line} --out run")
    assert cli.weights("run") == cli.weights("calm") and cli.summary("run")["val_loss"] < 4.5
    assert "softsign" in cli(f"{SWEEP} --steps 2 --grid opt=adamw,mine.py:softsign")


def test_a_rule_that_looks_across_elements_is_refused(cli):
    code = "from eftdist.optim import rule\n@rule()\ndef unit(g, h, t):\n    return (g / g.norm(),)"
    (cli.folder / "mine.py").write_text(code)
    assert "element by element" in cli("pretrain --config tiny.yaml --opt mine.py:unit", expect=2)


def test_eval_and_generate(cli):
    cli("pretrain --config tiny.yaml --out run --steps 40")
    scores = cli.scores("run")
    assert scores["loss"] == pytest.approx(cli.summary("run")["val_loss"], abs=1e-5)
    cli("export run --out exported")
    (cli.folder / "other.txt").write_text("abcd\nefg\n")
    scores = cli.scores("exported --data other.txt --no-pack --txt-documents line")
    assert (scores["rows"], scores["tokens"]) == (2, 7)  # five bytes and two ends are predicted
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * 7 / 5 / 0.693147, rel=1e-4)
    assert "--data" in cli("eval exported", expect=2)

    from transformers import pipeline

    theirs = pipeline("text-generation", str(cli.folder / "exported"))("The ", max_new_tokens=9, do_sample=False)
    assert cli("generate run --prompt 'The ' --max-new-tokens 9 --temperature 0") == theirs[0]["generated_text"] + "\n"


def test_a_shaped_link_that_cannot_be_made_says_what_it_needs(cli):
    assert "needs Linux network namespaces" in cli("scale --config tiny.yaml --out s --link 20mbit", expect=2, PATH="")


@pytest.mark.slow
def test_scale_measures_and_projects_local_steps(cli):
    line = "scale --config micro.yaml --steps 46 --out scale --nproc 2 --exchange onebit,local --scaling strong"
    for link in ("1gbit", "1mbit"):  # the second replaces the first's files
        cli(f"{line} --project {link}")
    results = json.loads((cli.folder / "scale/scale.json").read_text())
    onebit, local = results["measured"]
    assert onebit["wire_bytes"] / local["wire_bytes"] == pytest.approx(SYNC_EVERY, rel=0.1)
    waits = {row["exchange"]: row["wait_seconds"] for row in results["projected"] if row["ranks"] == 2}
    assert waits["local"] < waits["onebit"] / 10


@pytest.mark.slow
@pytest.mark.parametrize("spread", ["--nproc 1,2", pytest.param("--link 20mbit", marks=needs_namespaces)])
def test_scale(cli, spread):
    assert "Projections, not measurements" in cli(
        f"scale --config micro.yaml --batch-size 8 --steps 4 --out scale {spread}"
    )
    results = json.loads((cli.folder / "scale/scale.json").read_text())
    rows = {(row["scaling"], row["exchange"], row["ranks"]): row for row in results["measured"]}
    assert len(rows) == 8 and rows["strong", "dense", 1]["efficiency"] == 1
    assert (rows["strong", "dense", 2]["batch_size"], rows["weak", "dense", 2]["batch_size"]) == (8, 16)
    assert rows["strong", "dense", 2]["wire_bytes"] == pytest.approx(
        28.4 * rows["weak", "onebit", 2]["wire_bytes"], 0.01
    )
    assert (results["projected"][-1]["model"], results["projected"][-1]["ranks"]) == ("llama-7b", 1024)
    assert (cli.folder / "scale/scale.png").stat().st_size > 10_000
