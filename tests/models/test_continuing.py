"""Other architectures and published models, through the command line."""

import importlib.util
import json
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from eftdist.data.tokenizer import load_tokenizer
from eftdist.errors import BadInput
from eftdist.models import hub
from eftdist.models.shapes import find_model
from eftdist.models.spec import model_spec
from tests.harness import assert_same_curve
from tests.models.zoo import shape_for, spec_of

TEMPLATE = "{% for m in messages %}{{ bos_token + m.role + ': ' + m.content + '<|turn|>' }}{% endfor %}"
FORK = "--data builtin --seq-len 32 --steps 4 --batch-size 4 --eval-rows 4 --log-every 1"


def write_config(cli, kind):
    (cli.folder / "config.json").write_text(json.dumps(shape_for(kind)))
    return "pretrain --config tiny.yaml --model config.json"


@pytest.mark.parametrize(
    "flags",
    [
        "--exchange onebit --opt muon --diagnostics",
        "--exchange vote --opt signum",
        "--exchange local --sync-every 8",
        pytest.param("--engine deepspeed --zero-stage 3 --opt adamw", marks=pytest.mark.slowest),
    ],
)
@pytest.mark.slow
def test_gpt2_learns_and_resumes_bit_for_bit(cli, flags):
    if "deepspeed" in flags and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    line = f"{write_config(cli, 'gpt2')} --nproc 2 --seq-len 16 --batch-size 4 --steps 16 {flags}"
    output = cli(f"{line} --out whole")
    assert "transformers' own forward pass" in " ".join(output.split()) and "dropout is off" in output
    cli(f"{line} --out parts --stop-at 7")
    cli("pretrain --out parts --resume --nproc 2")
    assert cli.losses("parts") == cli.losses("whole") and cli.weights("parts") == cli.weights("whole")
    assert cli.metrics("whole")[-1]["val_loss"] < cli.metrics("whole")[0]["loss"] - 1


@pytest.mark.slow
def test_gpt2_gives_one_curve_on_any_layout_and_its_model_is_usable(cli):
    line = f"{write_config(cli, 'gpt2')} --opt adamw --lr 3e-3"
    cli(f"{line} --out one")
    cli(f"{line} --out two --nproc 2 --exchange dense --micro-batch-size 3 --activation-checkpointing")
    assert_same_curve(cli, "two", "one", 1e-3)
    assert cli.scores("one")["loss"] == pytest.approx(cli.metrics("one")[-1]["val_loss"], abs=1e-4)
    theirs, start = AutoModelForCausalLM.from_pretrained(cli.folder / "one/model"), torch.tensor([list(b"The")])
    text = bytes(theirs.generate(start, max_new_tokens=5)[0].tolist()).decode()
    assert cli("generate one --prompt The --max-new-tokens 5 --temperature 0") == text + "\n"
    assert theirs.config.resid_pdrop == 0.1


def publish(folder, kind):
    """A chat model's folder, as transformers writes one."""
    folder.mkdir(parents=True)
    load_tokenizer("bytes").save(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE, model_max_length=64)
    special = {"bos_token": "<s>", "pad_token": "<pad>", "additional_special_tokens": ["<|turn|>"]}
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(spec_of(kind, vocabulary=261).config)
    model.config.update({f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")})
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[256, 259])
    model.save_pretrained(folder)


def manners(folder):
    tokenizer, config = AutoTokenizer.from_pretrained(folder), json.loads((folder / "config.json").read_text())
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hello, you"}], return_dict=False)
    ids = [config[f"{name}_token_id"] for name in ("bos", "eos", "pad")]
    special = tokenizer.special_tokens_map, set(tokenizer.all_special_tokens), tokenizer.model_max_length
    return chat, special, ids, GenerationConfig.from_pretrained(folder).to_dict()


@pytest.mark.parametrize("kind", ["qwen3", "gpt_neox"])
def test_a_fork_keeps_its_rate_and_its_sources_manners_after_the_source_is_gone(cli, kind):
    publish(cli.folder / "source", kind)
    expected, line = (
        manners(cli.folder / "source"),
        f"pretrain --fork-from source {FORK} --opt adamw --out run --resume",
    )
    assert "0.0001 is for a trained model" in cli(f"{line} --stop-at 2")
    shutil.rmtree(cli.folder / "source")
    assert "trained model" not in cli(line)
    assert yaml.safe_load((cli.folder / "run/config.yaml").read_text())["lr"] == 1e-4
    cli("export run/checkpoints/step-00000002 --out early")
    assert manners(cli.folder / "run/model") == manners(cli.folder / "early") == expected


def test_a_fork_with_another_tokenizer_is_warned_and_keeps_a_given_rate(cli):
    publish(cli.folder / "source", "llama")
    assert "another tokenizer" in cli(f"pretrain --fork-from source {FORK} --tokenizer bytes --lr 0.003 --out run")
    assert "another tokenizer" not in cli(f"pretrain --fork-from run {FORK} --tokenizer bytes --out next")
    (cli.folder / "source/tokenizer.json").unlink()
    assert "another tokenizer" not in cli(f"pretrain --fork-from source {FORK} --tokenizer bytes --out bare")
    assert yaml.safe_load((cli.folder / "run/config.yaml").read_text())["lr"] == 0.003
    assert not AutoTokenizer.from_pretrained(cli.folder / "run/model").chat_template


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
def test_a_run_warns_where_transformers_would_misread_its_tokenizer(cli, kind):
    warned = "AutoTokenizer" in cli(f"{write_config(cli, kind)} --steps 1 --out run")
    assert warned == (AutoTokenizer.from_pretrained(cli.folder / "run/model")("A é").input_ids != list("A é".encode()))
    assert cli.scores("run")["loss"] == pytest.approx(cli.metrics("run")[-1]["val_loss"], abs=1e-4)


def offline():
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, "hub"


def test_a_hub_id_is_taken_from_the_hubs_cache_offline(cli):
    repository, revision = cli.folder / "hub/models--someone--tiny", "0" * 40
    publish(repository / "snapshots" / revision, "qwen3")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    cli(f"pretrain --fork-from someone/tiny {FORK}", before=offline)
    assert manners(cli.folder / "runs/tiny-adamw/model") == manners(repository / "snapshots" / revision)
    assert "qwen3-32x2" in cli("pretrain --config tiny.yaml --model someone/tiny --dry-run", before=offline)
    assert "cannot reach the hub" in cli(f"pretrain --fork-from someone/else {FORK}", before=offline, expect=2)


def test_a_published_config_gives_the_published_size():
    try:
        hub.download("HuggingFaceTB/SmolLM2-135M", hub.CONFIG)
    except BadInput as error:
        pytest.skip(f"needs the hub: {error}")
    assert model_spec(find_model("HuggingFaceTB/SmolLM2-135M"), 49152, 256).parameters == 134_515_008
