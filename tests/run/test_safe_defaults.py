"""By default, data is kept whole, going on keeps what was learnt, and a saved model says what was trained."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from eftdist.data.tokenizer import GPT2, load_tokenizer, saved_tokenizer
from eftdist.launcher.hardware import probe
from eftdist.member.description import shared_settings
from eftdist.models.spec import model_spec
from eftdist.reporter import Reporter
from eftdist.run.checkpoint.export import export
from eftdist.run.config.asked import Asked, data_settings, read_config
from eftdist.run.config.settings import FIELDS, parse
from eftdist.run.job import configure, make_job, planned_model
from eftdist.tools.inference.losses import evaluate
from tests.data.helpers import Heard, jsonl, write
from tests.data.test_chat import chat
from tests.data.test_hub import COMMIT, OLD, hub  # noqa: F401
from tests.harness import FIXTURES
from tests.models.test_handing_over import write_model
from tests.models.zoo import SIZES

MICRO = "pretrain --config micro.yaml"


def settings_of(**flags):
    return configure(Asked.read(None, parse(flags)), probe(), 1, Reporter())


def job_of(**flags):
    settings = settings_of(**flags)
    return make_job(settings, probe(), planned_model(settings), Reporter())


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (None, {}, ("t5", False)),
        (None, {"data": "allenai/c4"}, ("t5", False)),
        (None, {"data": "notes.txt"}, (GPT2, True)),
        (None, {"data": ["c4", "ann/notes"]}, (GPT2, True)),
        (None, {"data": "notes.txt", "pack": False}, (GPT2, False)),
        ("paper", {"data": "notes.txt"}, ("t5", False)),
        ("paper-60m", {"data": "notes.txt"}, ("t5", False)),
    ],
)
def test_only_c4_and_the_papers_recipes_are_cut_and_in_t5s_tokens(config, flags, expected):
    settings = data_settings(config, flags)
    assert (settings.tokenizer, settings.pack) == expected


def test_prepare_shows_rows_refuses_to_cut_chats_unasked_and_extends_a_folder_with_its_own_tokenizer(cli):
    write(cli.folder, {"chats.jsonl": jsonl({"messages": chat(f"{n}?", "word " * 10 * n)} for n in range(1, 9))})
    line = "prepare --data chats.jsonl --tokenizer bytes --chat-template chatml"
    assert "--seq-len 423 keeps them whole" in cli(line, expect=2)
    assert r"?<|im_end|>\n<|im_start|>assistant\n⟦word word" in cli(f"{line} --seq-len 423")
    cli("prepare --data short.txt --txt-documents line --tokenizer bytes --no-pack --steps 1 --out tokens")
    assert "holds 95 training rows" in cli("prepare --data short.txt --txt-documents line --steps 2 --out tokens")


def test_a_fork_keeps_its_sources_optimizer_and_rows_unless_told_otherwise(cli, monkeypatch):
    tuned = {name: x for name, x in read_config("modern").items() if FIELDS[name].metadata["group"] == "Optimizer"}
    micro = yaml.safe_load((cli.folder / "micro.yaml").read_text()) | tuned | {"opt": "muon", "pack": True}
    (cli.folder / "own.yaml").write_text(yaml.safe_dump(micro | {"init": "scaled", "steps": 4}))
    cli("pretrain --config own.yaml --out parent")
    monkeypatch.chdir(cli.folder)
    parent = settings_of(out="parent", resume=True)
    for source in ("parent", "parent/model", "parent/checkpoints/step-00000004"):
        fork = settings_of(fork_from=source, steps=50)
        kept = [name for name in tuned if name not in ("warmup", "decay_steps")] + [
            "opt",
            "lr_factors",
            "seq_len",
            "pack",
        ]
        assert {name: getattr(fork, name) for name in kept} == {name: getattr(parent, name) for name in kept}
        assert (fork.lr, fork.warmup) == (parent.lr / 10, 5) and fork.out.endswith("parent-muon")
    other = settings_of(fork_from="parent", opt="adamw", seq_len=32)
    assert (other.rest_opt, other.lr_factors, other.seq_len) == (None, None, 32)


def test_a_finished_run_branches_into_chats_and_its_model_says_what_was_trained(cli):
    write(cli.folder, {"chats.jsonl": jsonl({"messages": chat(f"{n}?", "Yes.")} for n in range(60))})
    cli(f"{MICRO} --out parent --steps 4 --seq-len 64 --pack")
    cli("pretrain --branch-from parent --out chat --steps 8 --data chats.jsonl --chat-template chatml --stop-at 6")
    assert "tokenizer must stay" in cli(
        "pretrain --branch-from parent --steps 8 --tokenizer other", expect=2, before=other_tokenizer
    )
    shutil.rmtree(cli.folder / "parent")
    cli("pretrain --out chat --resume")
    assert cli.metrics("chat")[0]["lr"] > 0.0005
    model = cli.folder / "chat/model"
    tokenizer = AutoTokenizer.from_pretrained(model)
    stops = json.loads((model / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|im_end|>"] and tokenizer.chat_template
    assert json.loads((model / "config.json").read_text())["max_position_embeddings"] == 64


def other_tokenizer():
    tokenizer = load_tokenizer("bytes")
    tokenizer.pipeline.add_tokens(["more"])
    tokenizer.save(write(Path("other"), {"README": ""}))


def test_a_fork_stops_at_the_end_token_that_it_is_trained_with(tmp_path):
    source = write_model(tmp_path / "base", model_spec(SIZES, 384, 16, end_token=7))
    job = job_of(
        fork_from=str(source), data="builtin", steps=1, eval_rows=1, cache_dir=str(tmp_path), out=str(tmp_path / "run")
    )
    assert json.loads(job.side_files["generation_config.json"])["eos_token_id"] == [7, 256]


def test_export_mends_the_model_of_an_earlier_release(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/onebit/run", tmp_path / "run")
    export(run, tmp_path / "out", Reporter())
    trained = yaml.safe_load((run / "config.yaml").read_text())["seq_len"]
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == trained

    closing = load_tokenizer("bytes")
    closing.pipeline.post_processor = TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 256)])
    folder = write_model(tmp_path / "closed", model_spec(SIZES, 384, 16, end_token=7))
    closing.pipeline.save(str(folder / "tokenizer.json"))
    export(folder, tmp_path / "open", Reporter())
    assert AutoTokenizer.from_pretrained(tmp_path / "open")("a").input_ids == [97]
    assert saved_tokenizer(tmp_path / "open").identity() == saved_tokenizer(folder).identity()
    assert json.loads((tmp_path / "open/generation_config.json").read_text())["eos_token_id"] == [7, 256]


def test_eval_reads_as_the_run_did_scores_every_source_and_knows_training_data(cli, short_text):
    lines = short_text.splitlines()
    files = {"a.jsonl": jsonl({"body": line} for line in lines), "plain.jsonl": jsonl([{"text": "other words"}])}
    write(
        cli.folder,
        files | {"b.txt": "\n".join(f"{line[::-1]}\nand more" for line in lines), "c.txt": "one\n\ntwo\n\nsix\nten"},
    )
    flags = "--data a.jsonl --data b.txt --mix 3,1 --text-column body --txt-documents line --cache-dir own"
    cli(f"{MICRO} --out run --steps 4 {flags}")
    run, last = [cli.folder / "run"], cli.metrics("run")[-1]
    (whole,) = evaluate(run, {}, heard := Heard())
    assert whole["loss"] == pytest.approx(last["val_loss"], rel=1e-4)
    assert {each["data"]: each["loss"] for each in whole["sources"]} == pytest.approx(
        last["val_loss_by_source"], rel=1e-4
    )
    assert not any("too well" in text for text in heard.warnings) and "b.txt" in cli("eval run")
    rows = [evaluate(run, {"data": str(cli.folder / name)}, Reporter())[0]["rows"] for name in ("c.txt", "plain.jsonl")]
    assert rows == [4, 1]
    shutil.rmtree(cli.folder / "own")
    evaluate(run, {"data": str(cli.folder / "a.jsonl")}, heard := Heard())
    assert any("the run trained on" in text for text in heard.warnings)


def test_a_run_keeps_its_data_sets_commit_and_hands_it_on(hub, tmp_path):  # noqa: F811
    flags = {"data": "ann/notes", "model": SIZES, "tokenizer": "bytes", "steps": 1, "eval_rows": 1, "seq_len": 8}
    hub.revisions["main"] = OLD
    first = job_of(**flags, cache_dir=str(tmp_path / "first"))
    hub.revisions["main"] = COMMIT
    commits = shared_settings(first.settings)["commits"]
    friend, stranger = (job_of(**flags, cache_dir=str(tmp_path / str(bool(x))), commits=x) for x in (commits, None))
    assert commits == {"ann/notes": OLD} and friend.identity == first.identity != stranger.identity
