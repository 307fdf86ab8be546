"""Runs that are under way, killed, or spread over nodes; and their scores."""

import json

from eftdist.checkpoint.run_folder import RunFolder


def edit_summary(path, **changes):
    summary = json.loads((path / "summary.json").read_text())
    (path / "summary.json").write_text(json.dumps(summary | changes))


def test_a_run_under_way_shows_its_latest_validation_and_a_killed_one_says_so(run, reported):
    path = run("a", status="running", step=70)
    edit_summary(path, losses={}, step=0)  # as under --eval-every, with no --eval-at step reached
    with RunFolder(path).lock():
        assert reported().rows == [["eftom", "3.322", "–", "1", "a (running, step 70)"]]
    assert reported().rows[0][-1] == "a (killed, step 70)"


def test_the_nodes_of_one_run_are_one_run_and_a_repeat_is_another(run, reported):
    def node(name, number, **values):
        path = run(name, nodes=3, ranks=3, exchange="local", **values)
        edit_summary(path, hardware={"device": f"GPU {number}", "ranks": 3, "nodes": 3, "node": number})

    node("left", 0, status="running", step=60)
    node("home", 1)
    node("work", 2)
    assert [row[-3:] for row in reported().rows] == [["3.000", "1", "home"]]
    node("again", 2, loss=3.2)
    assert [row[-3] for row in reported().rows] == ["3.100 ± 0.141"]


def test_nodes_of_an_earlier_release_are_one_run_too(run, reported):
    for name in "ab":
        run(name, nodes=2, ranks=2)
    assert reported().rows[0][-1] == "a"


def test_scores_are_averaged_over_seeds_and_a_new_one_replaces_the_old(run, reported, tmp_path):
    score = {"step": 100, "task": "piqa", "metric": "acc", "stderr": 0.01, "shots": 0, "limit": None}
    for seed, values in enumerate(([0.1, 0.5], [0.7])):
        folder = RunFolder(run(f"seed-{seed}", seed=seed))
        for value in values:
            folder.add_scores([score | {"value": value}])
    folder.add_scores([score | {"value": 0.9, "shots": 5}])
    assert reported().rows == [["piqa", "acc", "0.6000 ± 0.1414"], ["piqa (5-shot)", "acc", "0.9000 ± 0.0100"]]
