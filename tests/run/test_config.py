import json
from dataclasses import replace

import pytest

from eftdist.errors import BadInput
from eftdist.launcher.hardware import Machine
from eftdist.launcher.placement import find_placement
from eftdist.models.shapes import find_model
from eftdist.models.spec import model_spec
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.run_folder import RunFolder
from eftdist.run.config.asked import Asked, read_config
from eftdist.run.config.paper import published
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import parse
from eftdist.run.job import configure, default_out
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates, fitting

CARD = Machine(1, "RTX 4090", 24 * 10**9, True, 8, None)


def settle(config=None, machine=CARD, several=False, **flags):
    return configure(Asked.read(config, parse(flags)), machine, 2 if several else 1, Reporter())


@pytest.mark.parametrize(
    ("flags", "lr"),
    [
        ({"model": "llama-350m", "opt": "eftom"}, 1e-3),
        ({"model": "llama-9m", "opt": "EFToM"}, 2e-3),
        ({"model": "llama-7b", "opt": "adamw"}, 5e-4),
        ({"model": "llama-350m", "opt": "peftom"}, 0.1),
        ({"opt": "eftom", "p1": 2, "p2": 0}, 5e-5),
        ({"model": "llama-350m", "opt": "eft", "p1": 2, "p2": 0, "c1": 3}, 1.25e-4),
    ],
)
def test_the_papers_learning_rates(flags, lr):
    assert settle(**flags).lr == lr


@pytest.mark.parametrize(
    ("flags", "several", "chosen"),
    [
        ({}, True, ("dense", 0)),
        ({"opt": "signum"}, True, ("onebit", 2)),
        ({"opt": "signum"}, False, ("dense", 0)),
        ({"opt": "signum", "engine": "deepspeed"}, True, ("dense", 0)),
        ({"exchange": "onebit", "lead": 0}, False, ("onebit", 0)),
        ({"exchange": "onebit", "opt": "lion"}, True, ("onebit", None)),
    ],
)
def test_exchange_and_lead(flags, several, chosen):
    settings = settle(several=several, **flags)
    assert (settings.exchange, settings.lead) == chosen


def test_flags_beat_the_file_which_beats_the_recipe(tmp_path):
    (path := tmp_path / "c.yaml").write_text("lr: 0.5\nseed: 7\nsteps: 10")
    settings = settle(str(path), seed="8", tokens="4096k")
    assert (settings.lr, settings.seed, settings.steps, settings.warmup) == (0.5, 8, 1000, 100)


@pytest.mark.parametrize(
    "content",
    [
        b"lr: 1e-3\nsteps: 30k\nbatch-size: 010\nopt: EFToM\ntime_limit: 4:00:00\npack: yes",
        b"\xef\xbb\xbfLR: '0.001'\r\n\r\nsteps: 30_000\r\nbatch_size: 10\r\nopt: eftom\r\ntime-limit: 4h\r\npack: True",
        "lr: 1.0E-3\nsteps: 3e4\nbatch_size: 10.0\nopt: eftom\ntime_limit: 3h60m\npack: on\nclip:".encode("utf-16"),
    ],
)
def test_configs_as_people_type_them(tmp_path, content):
    (path := tmp_path / "c.yaml").write_bytes(content)
    expected = {"lr": 0.001, "steps": 30000, "batch_size": 10, "opt": "eftom", "time_limit": 14400, "pack": True}
    assert read_config(str(path)) == expected


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: 1\nlr: 2", "lr is given twice"),
        ("batch-size: 1\nbatch_size: 2", "batch_size is given twice"),
        ("lr: 0,001", "lr must be a number"),
        ("steps: 30.000", "steps must be a whole number"),
        ("time_limit: 30", "must be a duration"),
        ("- lr", "must hold lines of"),
        ("lr: [1", "line 1"),
        ("lr: !!python/object/apply:os.getpid []", "lr must be a number"),
        pytest.param("#" * 2**21, "larger than the limit", id="large"),
        pytest.param(
            "".join(f"k{i}: 1\n" for i in (*range(30_000), 7)),
            "k7 is given twice",
            id="many keys",
            marks=pytest.mark.slow,
        ),
        pytest.param(BOMB, "too many values", id="aliases"),
    ],
)
def test_bad_configs_name_the_file_and_the_cause(tmp_path, content, message):
    (path := tmp_path / "c.yaml").write_text(content)
    with pytest.raises(BadInput, match=rf"c\.yaml.*{message}"):
        read_config(str(path))


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}


def test_a_hubs_config_json_gives_its_shape(tmp_path):
    extras = {"architectures": ["LLaMAForCausalLM"], "pad_token_id": -1, "rope_scaling": None, "auto_map": {"a": "b"}}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | extras), encoding="utf-8-sig")
    assert find_model(str(tmp_path)) == SIZES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 5}, "must split into 5 heads"),
        ({"num_key_value_head": 2}, "Did you mean 'num_key_value_heads'"),
    ],
)
def test_bad_shapes(change, message):
    with pytest.raises(BadInput, match=message):
        find_model(SIZES | change)


def test_published_losses_come_only_with_the_papers_recipe():
    paper = settle(model="llama-350m", exchange="onebit")
    assert published(paper, "c4", "t5")[30000] == {"train": 3.734, "validation": 3.698}
    assert published(settle(p2=0.3), "c4", "t5")[10000] == {"validation": 4.61}
    assert not published(paper, "builtin", "t5")
    for change in ({"lr": 0.002}, {"batch_size": 32}, {"p2": 0.3}, {"pack": True}):
        assert not published(replace(paper, **change), "c4", "t5")


@pytest.mark.parametrize(
    ("schedule", "rates"), [("cosine", [0.1, 1, 0.55, 0.1]), ("wsd", [0.1, 1, 1, 0.1]), ("constant", [0.1, 1, 1, 1])]
)
def test_schedules(schedule, rates):
    settings = settle(steps=100, lr=1, schedule=schedule)
    assert [LrSchedule(settings).rate(step) for step in (1, 10, 55, 100)] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({"schedule": "linear", "min_lr": 0}, [1, 0.5, 1 / 9, 0]),
        ({"schedule": "wsd", "decay_steps": 20, "min_lr": 0.2}, [1, 1, 0.6, 0.2]),
        ({"schedule": "cosine", "decay_steps": 20}, [1, 1, 0.55, 0.1]),
    ],
)
def test_the_end_and_the_length_of_the_decay(flags, rates):
    settings = settle(steps=100, lr=1, **flags)
    assert [LrSchedule(settings).rate(step) for step in (10, 55, 90, 100)] == pytest.approx(rates)


def test_a_timeout_is_in_seconds_unless_it_says_otherwise():
    assert parse({"rank_timeout": "60", "join_timeout": "2m"}) == {"rank_timeout": 60, "join_timeout": 120}


def test_defaults_follow_the_card():
    old = replace(CARD, name="V100", bf16=False)
    assert (settle().precision, settle(machine=old).precision) == ("bf16", "fp32")
    with pytest.raises(BadInput, match="V100 has no bf16"):
        settle(machine=old, precision="bf16")
    plan = Plan(settle(model="llama-350m", batch_size=512), CARD, model_spec("llama-350m", 32128, 256), 4, 4, 1)
    fitted = fitting.fitted(plan)
    memory, doubled = estimates.memory(fitted), estimates.memory(replace(plan, micro_batch=2 * fitted.micro_batch))
    assert sum(memory.values()) < estimates.memory_budget(plan) < sum(doubled.values())
    assert sum(memory[part] for part in ("weights", "gradients", "optimizer")) / plan.model.parameters == 4 + 8 / 4
    assert [replace(plan, micro_batch=rows).grad_bytes for rows in (8, 2)] == [2, 4]
    assert estimates.wants_compiling(plan) and not estimates.wants_compiling(replace(plan, settings=settle(steps=100)))


def test_nodes_are_read_from_slurm(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": 3, "STEP_NUM_NODES": 3, "PROCID": 2, "JOB_ID": 123456}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    placement = find_placement({"master_addr": "first"}, gpus=4)
    assert (placement.nodes, placement.node, placement.local_ranks, placement.port) == (3, 2, 4, 23456)


@pytest.mark.parametrize(("gpus", "nodes", "rows"), [(1, 1, 32), (8, 1, 128), (1, 3, 96), (2, 3, 96), (0, 1, 4)])
def test_the_modern_recipe_sizes_its_batch_alike_on_every_node(gpus, nodes, rows):
    asked = Asked.read("modern", parse({"nodes": nodes, "tokens": rows * 2048 * 1000}))
    settings = configure(asked, replace(CARD, gpus=gpus), max(gpus, 1) * nodes, Reporter())
    assert (settings.batch_size, settings.steps, settings.opt, settings.pack) == (rows, 1000, "muon", True)
    assert LrSchedule(settings).rate(settings.eval_at[0]) == pytest.approx(settings.lr)
    assert LrSchedule(settings).rate(settings.eval_at[0] + 1) < 0.999 * settings.lr


def test_a_recipes_tokenizer_yields_to_a_trained_models():
    assert "tokenizer" not in Asked.read("modern", {"fork_from": "base"}).values


def test_a_fork_is_named_after_its_source_unless_an_earlier_release_began_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ("runs/base", "runs/base/model", "runs/base/checkpoints/step-00000005"):
        assert default_out({"fork_from": str(tmp_path / source), "resume": True}) == "runs/base-adamw"
    earlier = RunFolder(tmp_path / "runs/llama-60m-eftom")
    earlier.path.mkdir(parents=True)
    earlier.write_settings(replace(settle(), fork_from=str(tmp_path / "runs/base/model")))
    assert default_out({"fork_from": str(tmp_path / "runs/base"), "resume": True}) == "runs/llama-60m-eftom"
