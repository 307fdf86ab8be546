"""The formula for a step's time, and the trial steps that correct it."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from eftdist.launcher import hardware
from eftdist.models.spec import model_spec
from eftdist.reporter import Reporter
from eftdist.run import trial
from eftdist.run.config.asked import SPARE_ROWS, Asked
from eftdist.run.config.settings import Settings, parse
from eftdist.run.node_plan import Plan
from eftdist.run.plan import estimates, speed
from eftdist.run.plan.budget import with_budget
from eftdist.tools.planner.dry_run import plan_nodes
from tests.run.test_planner import under


def shape(hidden, intermediate, heads, key_heads, layers):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "num_hidden_layers")
    return dict(zip(names, (hidden, intermediate, heads, key_heads, layers), strict=True))


def tokens_a_gpu(gpu, gpus, model, vocabulary, seq_len, rows, micro_batch, **choices):
    settings = Settings(opt="adamw", exchange="dense", precision="bf16", seq_len=seq_len, batch_size=rows * gpus)
    machine, spec = hardware.machine_with(gpu, gpus), model_spec(model, vocabulary, seq_len)
    on_one_node = Plan(settings, machine, spec, 1, gpus, gpus, micro_batch=micro_batch, **{"compiled": True} | choices)
    return rows * seq_len / speed.step_time([on_one_node]).seconds


def test_the_formula_is_a_little_below_llm_c_and_tinyllama_which_have_kernels_of_their_own():
    """docs/planning.md names the sources."""
    assert 0.75 < tokens_a_gpu("rtx4090", 1, shape(768, 2048, 12, 12, 12), 50_304, 1024, 32, 32) / 144_000 < 1
    assert 0.75 < tokens_a_gpu("a100-40gb", 8, shape(2048, 5632, 32, 4, 22), 32_000, 2048, 64, 8) / 24_000 < 1


@pytest.mark.parametrize(("compiled", "published"), [(True, 6667), (False, 5762)])
def test_torchtitan_which_recomputes_a_part_lies_between_recomputing_all_and_nothing(compiled, published):
    llama_8b = ("h100", 8, shape(4096, 14_336, 32, 8, 32), 128_256, 8192, 2, 2)
    slowest, fastest = (tokens_a_gpu(*llama_8b, compiled=compiled, auto_recompute=each) for each in (True, False))
    assert slowest < published < fastest


@pytest.mark.parametrize("flags", ["--model llama-3b", "--config modern --model llama-1b"])
def test_a_budget_and_a_forecast_have_the_same_speed_where_the_model_is_offloaded(plan, flags):
    found = plan(f"{flags} --gpu rtx4090 --budget 48h")
    assert found["offload"] == "optimizer"
    assert found["steps"] * under("dense", found)["step_seconds"] == pytest.approx(48 * 3600, rel=1e-3)


def test_gpus_with_nvlink_gain_from_a_large_batch_and_keep_the_exact_exchange(plan):
    line = "--config modern --model llama-350m --batch-size 256"
    one, eight = plan(f"{line} --gpu h100"), plan(f"{line} --gpu 8xh100")
    assert 7 < under("dense", one)["step_seconds"] / under("dense", eight)["step_seconds"] <= 8
    assert eight["exchange"] == "dense" and "--exchange dense" in eight["command"]


@pytest.mark.parametrize("gpus", ["8xh100", "4xrtx4090", "3090,4090 --link 20mbit", "3090,3090 --link 100gbit"])
def test_the_command_has_the_exchange_that_the_plan_shows(plan, gpus):
    found = plan(f"--model llama-350m --batch-size 256 --gpu {gpus}")
    named = re.search(r"--exchange (\w+)", found["command"])
    assert found["exchange"] == (named[1] if named else "local")


def test_the_papers_batch_leaves_eight_h100s_idle_and_a_warning_says_so(cli):
    output = cli("pretrain --model llama-350m --data builtin --tokenizer t5 --gpu 8xh100 --dry-run")
    assert "each H100 gets only 512 tokens a step" in output and "--exchange dense" in output


@given(st.floats(0, 100), st.floats(0, 100))
def test_the_link_is_inferred_by_inverting_the_model_of_waiting(transfer, compute):
    assert speed.transfer_behind(speed.waiting(transfer, compute), compute) == pytest.approx(transfer)


def budget_on_a_4090(**options):
    def make_plans(values):
        return plan_nodes(Asked(values), "rtx4090", Reporter())

    values = Asked.read("modern", parse({"budget": "48h"})).values
    return with_budget(values, make_plans, Reporter(), **options)


def test_a_gpu_that_is_measured_slower_than_its_estimate_gets_a_smaller_model():
    estimated, slow = budget_on_a_4090(), budget_on_a_4090(measure=lambda _: 0.1)
    assert (estimated["model"], slow["model"]) == ("llama-350m", "llama-60m")


def time_every_budget():
    estimates.LONG_BUDGET, trial._LEAST_TIMED_SECONDS = 0, 0


def test_a_budget_plans_from_its_trial_steps_which_leave_no_trace(cli):
    config = yaml.safe_load((cli.folder / "micro.yaml").read_text())
    (cli.folder / "open.json").write_text(json.dumps(config | {"steps": None, "epochs": 1000}))
    line = "pretrain --config open.json --schedule constant --warmup 0 --no-compile --nproc 2 --stop-at 3"
    output = cli(f"{line} --budget 60s --out timed", before=time_every_budget)
    number, thousands = re.search(r"trained ([\d.]+)(k?) tokens/s", output).groups()
    steps_a_second = float(number) * (1000 if thousands else 1) / (4 * 16)
    planned = yaml.safe_load((cli.folder / "timed/config.yaml").read_text())["steps"]
    assert planned == pytest.approx(SPARE_ROWS * 60 * steps_a_second, rel=0.1)
    cli(f"{line} --steps {planned} --out plain")
    assert cli.losses("timed") == cli.losses("plain")


def run_out_of_memory():
    def fail(_):
        raise MemoryError

    time_every_budget()
    trial._made_up_batch = fail


def test_a_trial_that_fails_ends_the_command_before_it_writes_anything(cli):
    line = "pretrain --data builtin --tokenizer bytes --model llama-9m --budget 1h --no-compile --out run"
    output = cli(line, before=run_out_of_memory, expect=1)
    assert "trial steps of llama-9m failed: out of memory" in output and not (cli.folder / "run").exists()
