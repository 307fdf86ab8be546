"""A model means the same going in and coming out, and can be chatted with, scored and published."""

import importlib.util
import json
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from eftdist.data.tokenizer import load_tokenizer
from eftdist.models.shapes import find_model
from eftdist.models.side_files import converts_to_gguf
from eftdist.models.spec import model_spec
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.export import export
from eftdist.run.checkpoint.model_card import write_card
from eftdist.tools.inference.generation import Generator
from eftdist.tools.inference.loading import load
from eftdist.tools.inference.losses import evaluate
from eftdist.tools.inference.tasks import language_model
from tests.data.helpers import Heard, jsonl
from tests.data.test_chat import chat
from tests.data.test_tokenizer import trained
from tests.harness import FIXTURES
from tests.models.zoo import GROUPED, SIZES, shape_for, spec_of

CPU, IDS = torch.device("cpu"), torch.arange(3, 15)[None]
FORK = "--seq-len 48 --steps 2 --batch-size 2 --eval-rows 4"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
ROPES = [
    SIZES | {"rope_theta": 500_000.0, "rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 8}},
    shape_for("qwen3") | {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    shape_for("gpt_neox") | {"rotary_emb_base": 500, "rotary_pct": 0.5},
    shape_for("phi3") | {"rope_scaling": LONG, "original_max_position_embeddings": 8},
    GROUPED
    | {"model_type": "gemma3_text", "rope_theta": 500.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
]


def write_model(folder, spec, tokenizer=None):
    folder.mkdir()
    files = (tokenizer or load_tokenizer("bytes")).files()
    spec.write(folder, dict(spec.build(torch.float32, CPU, 0).named_parameters()), files)
    return folder


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("shape", ROPES, ids=lambda shape: shape.get("model_type", "llama"))
def test_rope_is_the_same_by_the_keys_of_transformers_4_alone_and_by_both(tmp_path, shape):
    spec = model_spec(find_model(shape), 384, 12)
    folder, expected = write_model(tmp_path / "model", spec), spec.build(torch.float32, CPU, 0)(IDS).logits
    assert torch.equal(load(folder).model(IDS).logits, expected)
    edit_json(folder / "config.json", lambda saved: {key: x for key, x in saved.items() if key != "rope_parameters"})
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, expected)
    assert json.loads((folder / "config.json").read_text())["torch_dtype"] == "float32"


def test_the_saved_context_covers_the_rows_unless_rope_computes_with_it():
    short = SIZES | {"max_position_embeddings": 16}
    scaled = short | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    assert [model_spec(shape, 128, 64).config.max_position_embeddings for shape in (short, scaled)] == [64, 16]


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@pytest.mark.parametrize("stored", ["an own head", "a copy", "the head alone"])
def test_a_tied_config_is_read_as_transformers_reads_it(tmp_path, kind, stored):
    folder = write_model(tmp_path / "model", spec_of(kind, 384))
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if "embed_tokens" in name or "wte" in name)
    tensors["lm_head.weight"] = tensors[name].flip(0) if stored == "an own head" else tensors[name].clone()
    save_file(
        {k: x for k, x in tensors.items() if (k, stored) != (name, "the head alone")}, folder / "model.safetensors"
    )
    ours = load(folder)
    assert torch.equal(ours.model(IDS).logits, AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)
    assert ours.spec.config.tie_word_embeddings == (stored != "an own head")


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "gpt_neox", "gemma2"])
def test_new_tokens_start_at_the_mean_and_change_no_known_logit(tmp_path, kind):
    folder = write_model(tmp_path / "model", spec_of(kind, 257))
    before, grown = load(folder).model(IDS).logits, spec_of(kind, 384)
    grown.check_weights(folder)
    model = grown.build(torch.float32, CPU, 0, folder)
    torch.testing.assert_close(model(IDS).logits[..., :257], before)
    assert sum(param.numel() for param in model.parameters()) == grown.parameters
    for weight in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        torch.testing.assert_close(weight[257:], weight[:257].mean(0).expand(127, -1))


def test_a_fork_of_an_awkward_folder_starts_at_its_loss_and_hands_all_of_it_on(cli):
    """It has its own head under a tied config, an unused token past its embedding, and a tokenizer.model."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.pipeline.add_special_tokens(["<image_soft_token>"])
    source = write_model(cli.folder / "base", model_spec(SIZES, 257, 48), replace(tokenizer, sentencepiece=b"pieces"))
    edit_json(source / "config.json", lambda saved: saved | {"tie_word_embeddings": True})
    line = f"pretrain --fork-from base --data short.txt {FORK} --pack --resume"
    cli(f"{line} --stop-at 1")
    cli(line)
    run = cli.folder / "runs/base-adamw"
    before, after = evaluate([source, run], {}, Reporter())
    assert [before["loss"], after["loss"]] == pytest.approx(
        [cli.metrics(run)[i]["val_loss"] for i in (0, -1)], rel=1e-5
    )
    assert (before["tokens"], before["seq_len"], before["pack"]) == (after["tokens"], 48, True)

    export(run / "checkpoints/step-00000001", out := cli.folder / "out", Reporter())
    config = AutoConfig.from_pretrained(out)
    assert (config.vocab_size, config.tie_word_embeddings) == (257, False)
    assert (out / "tokenizer.model").read_bytes() == (run / "model/tokenizer.model").read_bytes() == b"pieces"
    assert load_tokenizer(str(out)).identity() == load_tokenizer(str(source)).identity()
    for card, step in ((out / "README.md", 1), (run / "model/README.md", 2)):
        text = card.read_text()
        assert f"| step | {step} of 2 |" in text and f"| tokens | {step * 96} |" in text
        assert f"{before['loss']:.3f}" in text and cli.folder.name not in text and "short" not in text


def test_a_run_on_a_prepared_folder_is_scored(cli):
    cli("prepare --config micro.yaml --steps 2 --out tokens")
    cli("pretrain --config micro.yaml --steps 2 --data tokens --out run")
    assert cli.scores("run")["loss"] == pytest.approx(cli.summary("run")["val_loss"], rel=1e-5)


def test_a_first_releases_checkpoint_exports_with_a_card_the_older_keys_and_a_warning(tmp_path):
    export(FIXTURES / "format-1/run", tmp_path / "out", heard := Heard())
    assert "llama.cpp's converter does not know" in heard.warnings[0]
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 10_000
    assert "trained from scratch" in (tmp_path / "out/README.md").read_text()
    trained("byte-level").save(tmp_path)
    edit_json(tmp_path / "tokenizer.json", lambda saved: saved | {"decoder": {"type": "ByteLevel"}})
    assert converts_to_gguf(tmp_path)


def test_a_card_names_what_is_public_and_nothing_local(tmp_path):
    base = "/home/ann/hub/models--some-one--tiny-1.0/snapshots/0a1b"
    settings = {"model": "llama-9m", "opt": "/home/ann/mine.py:soft", "steps": 9, "fork_from": base, "tokenizer": base}
    settings |= {"data": ["c4", "/home/ann/diary", "an/other:en"], "cache_dir": "/home/ann", "secret_file": "ann"}
    write_card(tmp_path, settings, 9, 1000, [])
    text = (tmp_path / "README.md").read_text()
    about = yaml.safe_load(text.split("---\n")[1])
    assert (about["base_model"], about["datasets"]) == ("some-one/tiny-1.0", ["allenai/c4", "an/other"])
    assert "ann" not in text and "diary" not in text and "| optimizer | soft |" in text


def teach(cli):
    """A base model with no template, and chats that a few steps can learn by heart."""
    write_model(cli.folder / "base", model_spec(SIZES | {"num_hidden_layers": 1}, 257, 48))
    (cli.folder / "chats.jsonl").write_text(jsonl({"messages": chat(f"{n}?", "Yes.")} for n in range(60)))
    return (
        "pretrain --fork-from base --data chats.jsonl --chat-template chatml --seq-len 32 --batch-size 4 --eval-rows 2"
    )


def test_a_base_model_learns_to_answer_and_to_stop(cli):
    line = f"{teach(cli)} --steps 30 --opt adamw --lr 0.02 --out run --resume"
    assert "grow from 257 rows to 384" in cli(f"{line} --stop-at 10")
    shutil.rmtree(cli.folder / "base")
    cli("pretrain --out run --resume")
    assert list(Generator(cli.folder / "run", 20, 0, 0, Reporter()).chat(["7?"])) == ["Yes."]
    assert cli("generate run --chat --prompt 3? --temperature 0") == "Yes.\n"
    (scores,) = evaluate([cli.folder / "run"], {}, Reporter())
    assert scores["tokens"] == 2 * 5 and scores["loss"] == pytest.approx(cli.summary("run")["val_loss"], rel=1e-4)

    folder = cli.folder / "run/model"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        chat("7?"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20)[0].tolist()
    assert ids[prompt["input_ids"].shape[1] :] == [*b"Yes.", tokenizer.convert_tokens_to_ids("<|im_end|>")]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["dense", "onebit", "vote --opt signum", "local --sync-every 4"])
def test_packed_chats_mixed_with_text_resume_bit_for_bit_under_every_exchange(cli, flags):
    line = (
        f"{teach(cli)} --data short.txt --mix 3,1 --pack --seq-len 64 --steps 8 --lr 3e-3 --nproc 2 --exchange {flags}"
    )
    cli(f"{line} --eval-rows 8 --out whole")
    cli(f"{line} --eval-rows 8 --out parts --stop-at 3")
    cli("pretrain --out parts --resume --nproc 2")
    assert cli.weights("parts") == cli.weights("whole")
    assert cli.metrics("whole")[-1]["val_loss"] < cli.metrics("whole")[0]["val_loss"]


def test_eval_warns_where_two_models_cannot_share_rows(tmp_path):
    folders = [
        write_model(tmp_path / name, model_spec(SIZES, 512, 16), trained(name)) for name in ("bytes", "byte-level")
    ]
    (tmp_path / "a.txt").write_text("the object\n")
    evaluate(folders, {"data": str(tmp_path / "a.txt"), "cache_dir": str(tmp_path / "cache")}, heard := Heard())
    assert "Compare their bits a byte" in heard.warnings[0]


needs_lm_eval = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval")


@pytest.mark.slow
@needs_lm_eval
@pytest.mark.parametrize(("added", "expected"), [("$A </s>", [97]), ("</s> $A", [256, 97])])
def test_lm_eval_gets_a_start_token_and_no_end_token(tmp_path, added, expected):
    tokenizer = load_tokenizer("bytes")
    tokenizer.pipeline.post_processor = TemplateProcessing(single=added, special_tokens=[("</s>", 256)])
    folder = write_model(tmp_path / "model", model_spec(SIZES, 384, 16), tokenizer)
    assert language_model(load(folder)).tok_encode("a") == expected


@pytest.mark.slow
@needs_lm_eval
def test_a_folder_of_tasks_is_scored_and_reported(cli):
    cli("pretrain --config micro.yaml --out run --steps 10 --chat-template chatml")
    questions = [{"q": "The", "choices": ["e", "\x01"], "right": right} for right in (0, 0, 0, 1)]
    (cli.folder / "questions.jsonl").write_text(jsonl(questions))
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": "right"}
    (cli.folder / "tasks").mkdir()
    (cli.folder / "tasks/mine.yaml").write_text(yaml.safe_dump(task))
    offline = {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(cli.folder / "datasets")}
    (score,) = json.loads(cli("eval run --tasks ./tasks --json --no-chat", **offline).splitlines()[-1])["tasks"]
    assert (score["task"], score["metric"], score["value"]) == ("mine", "acc", 0.75), "ten steps teach that e is common"
    assert "mine (as a chat)" in cli("eval run --tasks ./tasks", **offline)
    report = cli("report run")
    assert "0.7500 ± 0.2500" in report and report.count("mine") == 2
