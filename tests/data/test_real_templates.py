"""Model families' own chat templates, which TRL ships: the ids are transformers', and only the answers are learnt."""

import importlib.util
import json
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pytest

from eftdist.data.chat_rows import read_chat
from eftdist.data.chat_template import ChatTemplate
from eftdist.data.encoding import Encoder
from eftdist.data.tokenizer import load_tokenizer
from tests.data.test_chat import chat

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(not TRL, reason="needs trl, for its templates")
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|<\w+_of_\w+>|</?think>|</?tool_call>|\[/?[A-Z_]{4,}\]")
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A town"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The height", "parameters": PORT}}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
RESULT = {"role": "tool", "content": "4.1 m", "name": "tide", "tool_call_id": "123456789"}
JSON_CALL = '{"name": "tide", "arguments": {"port": "Hull"}}'
GEMMA_CALL = '<|tool_call>call:tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>'
FINAL = "<|channel|>final<|message|>"


def tokenizer_of(family):
    source = (Path(TRL.origin).parent / "chat_templates" / f"{family}.jinja").read_text()
    tokenizer = load_tokenizer("bytes")
    tokenizer.pipeline.add_special_tokens(["<s>", *dict.fromkeys(SPECIAL.findall(source))])
    return replace(tokenizer, settings={"chat_template": source, "bos_token": "<s>"})


def learnt(family, messages, tools=None, *, compare=True):
    tokenizer = tokenizer_of(family)
    (encoded,) = Encoder(tokenizer, 2, pack=False).encode_chats([read_chat({"messages": messages, "tools": tools})])
    if compare:
        theirs, fixed_date = (
            tokenizer.for_transformers(),
            ChatTemplate(tokenizer).render(chat("a"), source="{{ strftime_now('%Y-%m-%d') }}"),
        )
        text = theirs.apply_chat_template(messages, tools, tokenize=False)
        assert encoded.ids == theirs.encode(re.sub(r"\d{4}-\d\d-\d\d", fixed_date, text), add_special_tokens=False)
    runs = groupby(zip(encoded.ids, encoded.ignored, strict=True), lambda each: each[1])
    return [tokenizer.pipeline.decode([x for x, _ in run], skip_special_tokens=False) for out, run in runs if not out]


@pytest.mark.parametrize(
    ("family", "first", "last"),
    [
        ("llama3_1", "One<|eot_id|>", "Two<|eot_id|>"),
        ("qwen2_5", "One<|im_end|>", "Two<|im_end|>"),
        ("qwen3", "One<|im_end|>", "<think>\n\n</think>\n\nTwo<|im_end|>"),
        ("gemma3", "One<end_of_turn>", "Two<end_of_turn>"),
        ("gemma4", "One<turn|>", "Two<turn|>"),
        ("mistral", " One</s>", " Two</s>"),
        ("phi3", "One<|end|>", "Two<|end|>"),
        ("deepseekv3", "One<｜end▁of▁sentence｜>", "Two<｜end▁of▁sentence｜>"),
        ("gptoss", f"{FINAL}One<|end|>", f"{FINAL}Two<|return|>"),
        ("lfm2_2_5", "One<|im_end|>\n", "Two<|im_end|>\n"),  # by its own {% generation %} marks
    ],
)
def test_the_answers_of_a_chat(family, first, last):
    messages = chat("One", "One", "Two?", "Two", system="Be brief.")
    assert learnt(family, messages) == [first, last]
    messages[2]["weight"] = 0
    assert learnt(family, messages) == [last]


@pytest.mark.parametrize(
    ("family", "call", "stops"),
    [
        ("llama3_1", JSON_CALL.replace("arguments", "parameters") + "<|eot_id|>", "<|eot_id|>"),
        ("qwen2_5", f"<tool_call>\n{JSON_CALL}\n</tool_call><|im_end|>", "<|im_end|>"),
        ("qwen3", f"<tool_call>\n{JSON_CALL}\n</tool_call><|im_end|>", "<|im_end|>"),
        ("gemma4", GEMMA_CALL, "<turn|><|tool_response>"),
        ("mistral_medium_3_5", '[TOOL_CALLS]tide[ARGS]{"port": "Hull"}</s>', "</s>"),
        (
            "gptoss",
            ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>',
            "<|return|><|call|>",
        ),
    ],
)
def test_a_call_is_learnt_to_its_stop_token_and_its_result_is_not(family, call, stops):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [*chat("High water?"), calling, RESULT, {"role": "assistant", "content": "Yes"}]
    found, answer = learnt(family, messages, TOOLS)
    assert found == call and "Yes" in answer and "4.1" not in answer
    calling["content"] = "Let me see."
    assert "4.1" not in "".join(learnt(family, messages, TOOLS))
    tokenizer = tokenizer_of(family)
    assert tokenizer.pipeline.decode(ChatTemplate(tokenizer).stop_tokens, skip_special_tokens=False) == stops


def test_a_template_that_takes_arguments_as_text_gets_them_so():
    messages = [*chat("High water?"), {"role": "assistant", "tool_calls": [CALL]}, RESULT]
    (call,) = learnt("deepseekv3", messages, compare=False)
    assert json.dumps({"port": "Hull"}) in call and "4.1" not in call
