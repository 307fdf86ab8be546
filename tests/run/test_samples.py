"""The samples that each validation writes."""

import json
from types import SimpleNamespace

import pytest
import torch

from eftdist.data.chat_template import ChatTemplate, with_template
from eftdist.data.tokenizer import load_tokenizer
from eftdist.run import loop, samples
from tests.models.zoo import spec_of

RUN = "pretrain --config tiny.yaml --steps 8 --eval-every 4"


def corpus_with(tokenizer, rows=12):
    validation = [(SimpleNamespace(rows=SimpleNamespace(count=rows)), 1.0)]
    return SimpleNamespace(tokenizer=tokenizer, has_chats=bool(tokenizer.chat_template), validation=validation)


def model_of(kind):
    return spec_of(kind, 384, 64).build(torch.float32, torch.device("cpu"), 0)


@torch.no_grad()
def likeliest(model, ids, count, tokenizer, stops):
    """One prompt at a time, with no padding and no cache."""
    new = []
    for _ in range(count):
        new.append(
            int(model(input_ids=torch.tensor([ids + new]), use_cache=False).logits[0, -1, : tokenizer.size].argmax())
        )
        if new[-1] in stops:
            return new[:-1]
    return new


@pytest.mark.parametrize(("kind", "template"), [("qwen3", None), ("gpt2", None), ("llama", "chatml")])
def test_cold_samples_are_each_prompts_likeliest_continuation(monkeypatch, kind, template):
    monkeypatch.setattr(samples, "_TEMPERATURE", 1e-9)
    tokenizer, model = with_template(load_tokenizer("bytes"), template), model_of(kind)
    for param in model.parameters():
        param.data *= 5  # so that the next token depends on those before it
    found = samples.write_samples(model, corpus_with(tokenizer), 64, 0)
    assert len(found) == 3
    for each in found:
        ids, stops = list(each["prompt"].encode()) or [tokenizer.end], [tokenizer.end]
        if template:
            ids = ChatTemplate(tokenizer).prompt_ids([{"role": "user", "content": each["prompt"]}])
            stops.append(ChatTemplate(tokenizer).turn_end)
        expected = likeliest(model, ids, 12, tokenizer, stops)
        assert each["text"] == tokenizer.to_bytes(expected).decode(errors="replace") != ""


def test_samples_follow_their_seed_and_leave_the_model_and_the_random_state_alone():
    model, mixture = model_of("llama"), corpus_with(load_tokenizer("bytes"))
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    first, again, other = (samples.write_samples(model, mixture, 64, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state()) and modes == [module.training for module in model.modules()]


def break_samples():
    loop.write_samples = lambda *arguments, **options: 1 / 0


def test_a_run_logs_samples_and_ends_the_same_without_them(cli):
    line = f"{RUN} --nproc 2 --exchange local --sync-every 4 --activation-checkpointing"
    assert "cannot generate" not in cli(f"{line} --out with")
    assert "cannot generate samples" in cli(f"{line} --out without", before=break_samples)
    assert cli.weights("with") == cli.weights("without") and cli.losses("with") == cli.losses("without")
    assert {x["step"]: len(x["samples"]) for x in cli.metrics("with") if "samples" in x} == {4: 3, 8: 3}


def test_a_chat_model_answers_questions(cli):
    turns = [[("user", f"Say {number}"), ("assistant", str(number))] for number in range(200)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (cli.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli(f"{RUN} --data chats.jsonl --chat-template chatml --out chat")
    assert [each["prompt"] for each in cli.metrics("chat")[-1]["samples"]] == list(samples._QUESTIONS)
