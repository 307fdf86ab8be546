import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eftdist.errors import BadInput
from eftdist.storage import NewerFormat, lock_folder
from eftdist.tools.report.plots import averaged


def start(name, content):
    return {"name": name, "content": content}


def test_seeds_form_a_row_and_rows_are_best_first(sweep, reported):
    assert reported().rows[0] == [
        "adamw lr=0.004",
        "3.418 ± 0.012",
        "3.110 ± 0.014",
        "2",
        "lr=0.004,opt=adamw,seed=0, …",
    ]


def test_forks_are_seeds_only_of_the_same_weights(run, reported):
    run("a0", 1.0, start=start("/x/a/model", "aa"))
    run("a1", 1.0, start=start("/moved/a/model", "aa"), seed=1)
    run("b", 2.0, start=start("/x/b/checkpoints/step-00000050", "bb"), seed=2)
    run("old-c0", 3.0, fork_from="/x/c/model")
    run("old-c1", 3.0, fork_from="/x/c/model", seed=1)
    run("old-d", 4.0, fork_from="/x/d/model", seed=2)
    run("scratch", 5.0, seed=3)
    heard = reported()
    assert heard.labels == ["eftom from=a", "eftom from=b@50", "eftom from=c", "eftom from=d", "eftom"]
    assert [row[-2] for row in heard.rows] == ["2", "1", "2", "1", "1"]
    assert "differ in their starting weights" in heard.warnings[0]


def test_other_weights_at_the_same_path_are_told_apart(run, reported):
    run("before", 1.0, start=start("/x/a/model", "aa"))
    run("after", 2.0, start=start("/x/a/model", "bb"), seed=1)
    assert reported().labels == ["eftom (before)", "eftom (after)"]


def test_a_setting_that_a_run_predates_counts_as_unused(run, reported):
    run("old", 1.0)
    run("new", 1.0, seed=1, rest_opt=None, mix=None, no_decay=[], start=None, some_switch=False)
    run("used", 2.0, min_lr=0.0, no_decay=["norms", "embeddings"])
    assert [(row[0], row[-2]) for row in reported().rows] == [
        ("eftom", "2"),
        ("eftom min_lr=0 no_decay=norms,embeddings", "1"),
    ]


def test_the_layout_counts_unless_the_exchange_is_exact(run, reported):
    run("a", 1.0)
    run("b", 1.0, ranks=4, nodes=2, seed=1)
    run("c", 2.0, exchange="onebit", ranks=2)
    run("d", 3.0, exchange="onebit", ranks=4, seed=1)
    run("e", 4.0, exchange="local", ranks=4, nodes=2, sync_every=40)
    run("f", 5.0, exchange="local", ranks=4, nodes=4, sync_every=40, seed=1)
    metrics = run("g", 6.0, exchange="local", ranks=4, nodes=4, sync_every=40, seed=2) / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("{", '{"nodes": 4, ').replace('"nodes": 4', '"nodes": 3', 1))
    metrics = run("h", 7.0, exchange="local", ranks=2, sync_every=40) / "metrics.jsonl"  # each rank stands for a node
    metrics.write_text(metrics.read_text().replace("{", '{"nodes": 2, '))
    assert [label.removeprefix("eftom exchange=") for label in reported().labels] == [
        "dense",
        "onebit ranks=2",
        "onebit ranks=4",
        "local ranks=4 nodes=2",
        "local ranks=4 nodes=4",
        "local ranks=4 nodes=3–4",
        "local ranks=2 nodes=2",
    ]


def test_a_mixtures_label_names_each_source(run, reported):
    run("a", 1.0, train_rows={"name": "/c4/en", "content": "1"})
    run("b", 2.0, train_rows={"name": "builtin, /c4/en", "content": "2+1"})
    assert reported().labels == ["eftom data=en", "eftom data=builtin+en"]


def test_a_stopped_runs_step_is_its_summarys_and_a_going_ones_is_its_last_lines(run, reported):
    run("paused", status="paused", step=64)
    summary = run("going", status="running", step=70, opt="sgd") / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"step": 50}))
    with lock_folder(summary.parent):
        assert {row[-1] for row in reported().rows} == {"paused (paused, step 64)", "going (running, step 70)"}


@pytest.mark.parametrize("content", [None, "", "{}", "[]", '{"format_version": 1}', '{"format_version": 1, "sta'])
def test_a_run_with_no_sound_summary_is_left_out(content, run, runs, reported):
    run("sound")
    summary = run("hurt", seed=1) / "summary.json"
    summary.unlink() if content is None else summary.write_text(content)
    heard = reported()
    assert [row[-1] for row in heard.rows] == ["sound"]
    assert heard.warnings == [f"{runs / 'hurt'} is left out, since its summary.json is missing or damaged"]
    shutil.rmtree(runs / "sound")
    with pytest.raises(BadInput, match=r"no run to report on: .*hurt"):
        reported()


def test_a_newer_summary_is_not_taken_for_damage(run, reported):
    (run("newer") / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(NewerFormat):
        reported()


def test_damaged_metrics_cost_only_their_own_lines(run, reported, tmp_path):
    with (run("a", 1.0) / "metrics.jsonl").open("a") as file:
        file.write('{}\n[]\nnot json\n{"step": 101}\n{"step": 102, "lo')
    (run("b", 2.0, opt="sgd") / "metrics.jsonl").write_text("")
    assert [row[2] for row in reported(tmp_path / "out").rows] == ["1.000", "2.000"]


def test_a_run_with_a_damaged_config_may_be_a_fork_and_so_stands_alone(run, reported):
    run("a", 1.0)
    (run("b", 2.0, seed=1) / "config.yaml").write_text("model: {hid")
    heard = reported()
    assert heard.labels == ["eftom", "eftom from=unknown"] and "config.yaml is damaged" in heard.warnings[0]


def test_only_a_best_value_at_an_edge_is_warned_of(sweep, reported):
    assert reported().warnings == ["the best lr for opt=adamw is 0.004, at the grid's edge; try higher"]


def test_a_rate_that_is_still_running_counts_as_tried(sweep, run, reported):
    run("lr=0.008,opt=adamw,seed=0", opt="adamw", lr=8e-3, status="running", step=20)
    assert reported().warnings == []


def test_edges_are_judged_within_each_choice_of_the_other_settings(run, reported):
    for exchange, losses in (("dense", (1.0, 2.0, 3.0)), ("onebit", (2.0, 1.0, 3.0))):
        for p2, loss in zip((0.1, 0.2, 0.3), losses, strict=True):
            run(f"exchange={exchange},p2={p2},seed=0", loss, exchange=exchange, p2=p2)
    assert reported().warnings == ["the best p2 for opt=eftom exchange=dense is 0.1, at the grid's edge; try lower"]


def test_no_edge_for_zero_for_a_setting_that_follows_another_or_outside_a_sweep(run, reported):
    run("lead=0.0,seed=0", 1.0, lead=0.0)
    run("lead=1.0,seed=0", 2.0, lead=1.0)
    run("plain", 1.0, opt="sgd", clip=1.0)
    run("looser", 2.0, opt="sgd", clip=2.0)
    for steps, loss in ((100, 2.0), (200, 1.0)):  # a sweep's names that were cut short
        run(f"data={'x' * 100}-{steps}", loss, opt="muon", steps=steps, warmup=steps // 10)
    assert reported().warnings == ["the best steps for opt=muon is 200, at the grid's edge; try higher"]


@given(st.integers(1, 400), st.integers(1, 70))
def test_a_long_curve_is_averaged_in_few_windows_that_lie_on_it(length, most):
    x, y = averaged(list(range(length)), most), averaged([2 * i for i in range(length)], most)
    assert 0 < len(x) <= most and x == sorted(x) and y == pytest.approx([2 * each for each in x])
    assert len(x) == length or length > most
