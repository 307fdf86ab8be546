"""The `modern` recipe, at a tiny size."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from eftdist.launcher.hardware import machine_with
from eftdist.reporter import Reporter
from eftdist.run.config.asked import Asked
from eftdist.run.config.settings import parse
from eftdist.run.job import configure, planned_model
from eftdist.run.node_plan import Plan
from tests.harness import FIXTURES, assert_same_curve

TINY = "--data builtin --tokenizer bytes --seq-len 32 --batch-size 4 --eval-rows 4 --log-every 1 --steps 12"


def settle(**flags):
    flags = parse({"tokenizer": "t5", "steps": 1000} | flags)
    return configure(Asked.read("modern", flags), machine_with("rtx4090"), 1, Reporter())


@pytest.mark.parametrize("size", ["20m", "60m", "130m", "350m", "1b", "3b", "7b"])
def test_its_presets_have_qk_norm_and_round_widths_and_half_of_adamws_state(size):
    s = settle(model=f"llama-{size}")
    model = planned_model(s)
    assert model.config.model_type == "qwen3" and not model.hidden_size % 256 + model.config.intermediate_size % 256
    assert Plan(s, machine_with("rtx4090"), model, 1, 1, 1).sizes.state_elements < 1.01 * model.parameters


def test_rates_follow_the_width_and_lr_moves_them_all():
    narrow, wide, lower = settle(model="llama-20m"), settle(model="llama-350m"), settle(model="llama-350m", lr=0.001)
    assert narrow.lr == pytest.approx(2 * wide.lr, rel=0.05) and lower.lr_factors == wide.lr_factors
    assert [s.lr * s.lr_factors["embeddings"] for s in (narrow, wide)] == pytest.approx([0.2, 0.2], rel=0.02)
    assert (wide.warmup, wide.decay_steps) == (20, 490)


def test_a_flag_takes_with_it_what_was_tuned_for_the_value_that_it_replaces():
    adamw, constant = settle(opt="adamw"), settle(schedule="constant")
    assert (adamw.init, adamw.rest_opt, adamw.lr_factors, adamw.beta) == (None, None, None, 0.9)
    assert (constant.decay_steps, constant.min_lr) == (None, None)
    shape = {"hidden_size": 32, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 1}
    tied = settle(model=shape | {"tie_word_embeddings": True})
    assert (tied.init, tied.lr_factors) == (None, None), "the embedding's size and rate would ruin a tied head"


def test_it_is_the_same_on_two_ranks_resumes_and_exports_a_stock_qwen3(cli):
    line = f"pretrain --config modern --model llama-9m {TINY}"
    assert "qwen3-9m (1.15M parameters, widths 128 and 512)" in cli(f"{line} --out one")
    cli(f"{line} --out two --nproc 2 --stop-at 5")
    cli(f"{line} --out two --nproc 3 --resume")
    assert_same_curve(cli, "two", "one", 5e-3)
    model, info = AutoModelForCausalLM.from_pretrained(cli.folder / "one/model", output_loading_info=True)
    assert type(model).__name__ == "Qwen3ForCausalLM" and not any(info.values())
    assert torch.equal(model.lm_head.weight, load_file(cli.folder / "one/model/model.safetensors")["lm_head.weight"])


def test_a_run_that_began_under_an_earlier_recipe_keeps_it(cli):
    shutil.copytree(FIXTURES / "format-3/alone", cli.folder, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-1/tokens", cli.folder / "tokens")
    cli("pretrain --config modern --data tokens --out run --resume")
    assert_same_curve(cli, "run", "undisturbed", 5e-3)
    assert yaml.safe_load((cli.folder / "run/config.yaml").read_text())["rest_opt"] == "eftom"
    assert json.loads((cli.folder / "run/model/config.json").read_text())["model_type"] == "llama"
