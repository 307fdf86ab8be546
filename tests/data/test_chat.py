"""Chat data: its layouts, its ids, and which tokens count in the loss."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from eftdist.data.chat_rows import Chat
from eftdist.data.chat_template import ChatTemplate, find_template, with_template
from eftdist.data.encoding import Encoder
from eftdist.data.tokenizer import load_tokenizer
from eftdist.errors import BadInput
from eftdist.models.spec import model_spec
from eftdist.run.batches import Batcher
from tests.data.helpers import (
    Heard,
    all_rows,
    corpus_of,
    first_window,
    jsonl,
    listed,
    prepared,
    request_for,
    windows_of,
    write,
)
from tests.data.test_tokenizer import trained
from tests.models.zoo import SIZES


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


CHATS = [chat("Hi", "Hello."), chat("2 + 2?", "4", "And 3?", "It is 7, 大", system="Be brief."), chat("Yes", "Yes")]
# What opens the assistant's turn in each template, and the token that closes it.
MARKERS = {
    "chatml": ("<|im_start|>assistant\n", "<|im_end|>"),
    "llama3": ("<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"),
    "gemma": ("<start_of_turn>model\n", "<end_of_turn>"),
}


def labelled(tokenizer, messages, template):
    """transformers' ids, and labels that are masked by searching those ids for the template's markers."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    opening, (closing,) = (tokenizer.encode(text, add_special_tokens=False) for text in MARKERS[template])
    labels, answering = [], False
    for place, token in enumerate(ids):
        answering = answering or ids[:place][-len(opening) :] == opening
        labels.append(token if answering else -100)
        answering = answering and token != closing
    return ids, labels


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("template", MARKERS)
def test_the_loss_is_transformers_own_on_the_assistants_turns(tmp_path, template, pack):
    write(tmp_path, {"chats.jsonl": jsonl({"messages": messages} for messages in CHATS)})
    replace(trained("bytes"), settings={"bos_token": "</s>"}).save(tmp_path)
    width = 200
    options = {"tokenizer": str(tmp_path), "seq_len": width, "pack": pack, "eval_rows": 99}
    rows = all_rows(request_for(tmp_path / "chats.jsonl", tmp_path, chat_template=template, **options))
    with_template(load_tokenizer(str(tmp_path)), template).save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = [labelled(theirs, messages, template) for messages in CHATS]
    found = [token for row in listed(rows) for token in row]
    assert len(found) == sum(len(ids) for ids, _ in expected) and (rows.count < len(CHATS)) == pack
    assert all(str(ids)[1:-1] in str(found) for ids, _ in expected)

    spec = model_spec(SIZES | {"initializer_range": 0.3}, 384, width)
    model, padded = spec.build(torch.float32, torch.device("cpu"), 0), torch.full((2, len(expected), width), -100)
    for row, (ids, labels) in enumerate(expected):
        padded[:, row, : len(ids)] = torch.tensor([ids, labels])
    reference = model(input_ids=padded[0].clamp(min=0), labels=padded[1]).loss
    batch, loss_of = Batcher(0, 1, 1, pin=False).batch(rows.take_all()), spec.loss
    ours = sum(map(loss_of(model, compiled=False, recompute=False), batch.micro_batches)) / batch.targets
    assert ours.item() == pytest.approx(reference.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, reference)))


def answers(template, messages, kind="bytes"):
    tokenizer = with_template(trained(kind), template)
    (encoded,) = Encoder(tokenizer, 2, pack=False).encode_chats([Chat(messages)])
    return "".join(tokenizer.pipeline.id_to_token(token) for token in np.array(encoded.ids)[encoded.ignored == 0])


SYSTEM_MOVES_TO_THE_LAST_TURN = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[I] {{ messages[0].content if loop.revindex < 3 }}"
    "{{ m.content }}[/I]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("chatml", chat("a<|im_end|>b", "the<|im_end|>object", "c"), "the<|im_end|>object<|im_end|>"),
        ("gemma", chat("object", "  object  "), "object<end_of_turn>"),
        ("chatml", chat("a", "", "b", "the"), "<|im_end|>the<|im_end|>"),
        (SYSTEM_MOVES_TO_THE_LAST_TURN, chat("a", "the", "b", "object", system="s"), "the</s>object</s>"),
    ],
)
def test_answers_are_found_where_a_search_for_their_text_would_fail(template, messages, expected):
    assert answers(template, messages, "byte-level") == expected


def test_a_template_with_the_date_gives_the_same_rows_every_day():
    template = ChatTemplate(with_template(trained("bytes"), "{{ strftime_now('%Y') }}"))
    assert template.render(chat("a")) == "2024"


CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
ONLY_TWO_ROLES = "{% for m in messages if m.role != 'system' %}{{ m.content + eos_token }}{% endfor %}"
MARKS_TOO_MUCH = "{% generation %}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{% endgeneration %}"


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ({"messages": "Hi"}, "chatml", "line 1: the conversation is a text that is not JSON"),
        ({"messages": [{"role": "user"}]}, "chatml", "line 1: each message needs"),
        ({"messages": chat([{"type": "image"}], "a")}, "chatml", "line 1: a message has a part that is not text"),
        ({"messages": CHATS[0]}, None, "no chat template. Train with --chat-template chatml"),
        ({"messages": CHATS[0]}, "{{ raise_exception('Roles must alternate') }}", "'Hi': Roles must alternate"),
        ({"messages": CHATS[0]}, "{% for m in messages %}{{ m.content }}{% endfor %}", "could not learn to stop"),
        ({"messages": [CHATS[0][0] | {"weight": 0.5}]}, "chatml", "weight must be 0 or 1"),
        ({"messages": [CHATS[0][0], CALL]}, "chatml", "drops a tool call from .*'Hi'.*chatml-tools"),
        ({"messages": CHATS[0], "tools": [{"name": "f"}]}, "chatml", "drops the tools"),
        ({"messages": CHATS[1]}, ONLY_TWO_ROLES, "drops message 1, whose role is 'system'"),
        ({"messages": CHATS[1]}, MARKS_TOO_MUCH, "mixes an answer with another message"),
        ({"messages": chat("Hi")}, "chatml", "only if the assistant answers"),
    ],
)
def test_what_is_no_usable_chat_is_refused(tmp_path, row, template, cause):
    write(tmp_path, {"a.jsonl": jsonl([row] * 3)})
    with pytest.raises(BadInput, match=cause):
        corpus_of(request_for(tmp_path / "a.jsonl", tmp_path / "cache", seq_len=64, chat_template=template))


def test_a_template_is_a_name_or_a_files_text(tmp_path):
    write(tmp_path, {"t.jinja": "\ufeff{{ a }}\r\n".encode(), "notes.txt": "words"})
    assert [find_template(name) for name in ("ChatML", str(tmp_path / "t.jinja"))] == ["chatml", "{{ a }}\n"]
    for name, cause in (("chatlm", "Did you mean 'chatml'"), (str(tmp_path / "notes.txt"), "not a Jinja template")):
        with pytest.raises(BadInput, match=cause):
            find_template(name)


def test_chats_with_nothing_to_learn_are_counted_with_a_warm_cache_too(tmp_path):
    chats = [CHATS[0], chat("Hi"), chat("long " * 20, "late"), chat("Anyone?")]
    write(tmp_path, {"c/train.jsonl": jsonl({"messages": each} for each in chats), "c/val.txt": "held out"})
    for _ in range(2):
        heard = Heard()
        rows = first_window(request_for(tmp_path / "c", tmp_path / "cache", seq_len=64, chat_template="chatml"), heard)
        assert rows.count == 1 and len(heard.warnings) == 2
        assert "2 chats" in heard.warnings[0] and "no answer to learn" in heard.warnings[0]
        assert "1 chat of" in heard.warnings[1] and "--seq-len 125 keeps them whole" in heard.warnings[1]


@pytest.mark.parametrize("pack", [False, True])
def test_a_folder_whose_chats_begin_in_a_later_window_gives_its_sources_rows_and_masks(tmp_path, pack):
    rows = [{"text": f"{number} words"} for number in range(12)] + [{"messages": each} for each in CHATS]
    write(tmp_path, {"c/train.jsonl": jsonl(rows), "c/val.txt": "held out"})
    request = request_for(tmp_path / "c", tmp_path / "cache", seq_len=128, pack=pack, chat_template="gemma")
    with windows_of(4):
        count = prepared(request, tmp_path / "tokens").rows
        streamed, stored = (
            corpus_of(replace(request, data=[str(tmp_path / name)]), 1, count).stream().rows_at_once(1)
            for name in ("c", "tokens")
        )
    assert listed(stored) == listed(streamed) and (stored.predicted == streamed.predicted).all()
    unscored = stored.lengths - 1 - stored.predicted.sum(axis=1)  # the user's turns, and nothing of plain text
    assert unscored[0] == 0 and unscored.max() > 10


def test_the_default_row_length_cuts_no_answer(tmp_path):
    write(tmp_path, {"c/train.jsonl": jsonl({"messages": chat(f"Q{n}", "word " * n)} for n in range(1, 9))})
    write(tmp_path, {"c/val.txt": "held out"})
    request = request_for(tmp_path / "c", tmp_path, seq_len=48, chat_template="chatml", may_cut_chats=False)
    with pytest.raises(BadInput, match=r"cuts answers off 3 chats.*--seq-len 63 keeps them whole"):
        corpus_of(request)
    assert first_window(replace(request, seq_len=63)).count == 8


@settings(max_examples=30)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 60)), min_size=3, max_size=40))
def test_packing_parts_no_chat(tmp_path_factory, kinds):
    texts = [f"{number:02}" + "a" * length for number, (_, length) in enumerate(kinds)]
    rows = [
        {"messages": chat("Q", text)} if kind[0] else {"text": text} for kind, text in zip(kinds, texts, strict=True)
    ]
    folder = write(tmp_path_factory.mktemp("packed"), {"a.jsonl": jsonl(rows), "v.txt": "held out"})
    request = request_for(folder / "a.jsonl", folder, folder / "v.txt", seq_len=96, pack=True, chat_template="chatml")
    with mock.patch("eftdist.data.stream.windows._PACKED_TOGETHER", 7):
        batch = first_window(request).take_all()
    decode = with_template(load_tokenizer("bytes"), "chatml").pipeline.decode
    shown = [decode(row, skip_special_tokens=False) for row in listed(batch)]
    assert "\0" not in "".join(shown), "padding is no part of a row"
    assert batch.keeps_apart.tolist() == ["<|im_start|>" in row for row in shown]
    for text in (text for kind, text in zip(kinds, texts, strict=True) if kind[0]):
        whole = f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{text}<|im_end|>\n"
        assert sum(whole in row for row in shown) == 1


def test_sample_rows_show_what_is_learnt(tmp_path):
    write(tmp_path, {"c/train.jsonl": jsonl([{"prompt": "b", "completion": "Yes"}]), "c/val.txt": "held out"})
    expected = r"<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n⟦Yes<|im_end|>⟧\n"
    assert prepared(request_for(tmp_path / "c", tmp_path, seq_len=64, chat_template="chatml")).samples == [expected]


@pytest.mark.parametrize("labels", [{"labels": [-100, -100, 7, 8, -100]}, {"completion_mask": [0, 0, 1, 1, 0]}])
def test_token_ids_keep_their_own_mask(tmp_path, labels):
    row = {"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0]} | labels
    rows = all_rows(
        request_for(write(tmp_path, {"a.jsonl": jsonl([row])}), tmp_path / ".cache", text_column="input_ids")
    )
    assert listed(rows) == [[5, 6, 7, 8]] and np.flatnonzero(rows.take_all().predicted).tolist() == [2, 3]


def test_two_templates_with_the_same_tokens_share_no_rows(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl({"messages": each} for each in CHATS)})
    templates = [f"{{% for m in messages %}}{word}{{{{ m.content + eos_token }}}}{{% endfor %}}" for word in "ab"]
    requests = [request_for(tmp_path / "a.jsonl", tmp_path / "cache", seq_len=64, chat_template=t) for t in templates]
    assert [listed(first_window(request))[0][0] for request in requests] == list(b"ab")
    prepared(requests[0], tmp_path / "tokens")
    with pytest.raises(BadInput, match="not prepared with this --chat-template"):
        corpus_of(replace(requests[1], data=[str(tmp_path / "tokens")]))


def test_a_mixture_masks_its_chats_alone_and_keeps_their_template(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(["some words"] * 9), "b.jsonl": jsonl([{"messages": CHATS[0]}] * 9)})
    request = request_for([tmp_path / "a.jsonl", tmp_path / "b.jsonl"], tmp_path, seq_len=64, chat_template="chatml")
    corpus = corpus_of(request, 1, 4)
    counts = corpus.stream().rows_at_once(1).predicted.sum(1).tolist()
    assert sorted(counts) == [len("Hello.") + 1] * 2 + [len("some words")] * 2
    assert corpus.tokenizer.chat_template == with_template(load_tokenizer("bytes"), "chatml").chat_template
