"""The same chats give the same messages, in whatever layout and by whichever library they were written."""

import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eftdist.data.chat_rows import Chat
from tests.data.helpers import all_rows, jsonl, read, request_for, write
from tests.data.test_chat import chat

WORDS = st.text('ab é大",;{[\n', min_size=1, max_size=6).map("x{}".format)
ARGUMENTS = st.dictionaries(st.sampled_from(["day", "port"]), WORDS, min_size=1).map(lambda x: dict(sorted(x.items())))
TOOL = {"name": "tide", "description": "The height of the water"}
TOOLS = [{"type": "function", "function": TOOL}]
SHAREGPT = {"user": "human", "assistant": "gpt", "tool": "observation"}


@st.composite
def chats(draw):
    messages = [{"role": "system", "content": draw(WORDS)}] * draw(st.booleans())
    uses_tools = draw(st.booleans())
    for _ in range(draw(st.integers(1, 2))):
        messages.append({"role": "user", "content": draw(WORDS)})
        if uses_tools:
            call = {"type": "function", "function": {"name": "tide", "arguments": draw(ARGUMENTS)}}
            messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4 m"}]
        messages.append({"role": "assistant", "content": draw(WORDS)})
    earlier = [index for index, each in enumerate(messages[:-1]) if each["role"] == "assistant"]
    return Chat(messages, TOOLS if uses_tools else None, frozenset(earlier * draw(st.booleans())))


def weighed(each):
    return [
        message | {"weight": 0} if index in each.unlearnt else message for index, message in enumerate(each.messages)
    ]


def as_openai(each):
    messages = json.loads(json.dumps(weighed(each)))
    for message in messages:
        message["content"] = [{"type": "text", "text": message["content"]}] if message["content"] else None
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return {"messages": messages, "tools": each.tools}


def as_sharegpt(each):
    row, turns = {"tools": json.dumps([TOOL] if each.tools else [])}, []
    for message in weighed(each):
        if message["role"] == "system":
            row["System"] = message["content"]
        elif calls := message.get("tool_calls"):
            turns.append(
                {"from": "function_call", "value": json.dumps(calls[0]["function"]), "weight": message.get("weight")}
            )
        else:
            turns.append(
                {"from": SHAREGPT[message["role"]], "value": message["content"], "weight": message.get("weight")}
            )
    return row | {"Conversations": turns}


def as_trl(each):
    first = next(i for i, m in enumerate(each.messages) if m["role"] == "assistant" and i not in each.unlearnt)
    return {"prompt": each.messages[:first], "completion": each.messages[first:], "tools": each.tools}


def as_alpaca(each):
    if each.tools or each.unlearnt:
        return as_sharegpt(each)
    said = [message["content"] for message in each.messages]
    system = said.pop(0) if len(said) % 2 else ""
    return {
        "System": system,
        "instruction": said[-2],
        "input": "",
        "output": said[-1],
        "history": [said[:2]] * (len(said) > 2),
    }


LAYOUTS = [
    lambda each: {"messages": weighed(each), "tools": each.tools},
    lambda each: {"messages": json.dumps(weighed(each)), "tools": json.dumps(each.tools)},
    as_openai,
    as_sharegpt,
    as_trl,
    as_alpaca,
]


def save_everywhere(rows, folder):
    names = list(dict.fromkeys(name for row in rows for name in row))
    filled = [dict.fromkeys(names) | row for row in rows]
    write(folder, {"a.jsonl": jsonl(rows), "b.json": json.dumps(filled, indent=1)})
    for name, spell in (("c.csv", json.dumps), ("pandas.csv", repr)):
        with (folder / name).open("w", newline="") as file:
            cells = ([spell(x) if isinstance(x, list) and x else x or "" for x in row.values()] for row in filled)
            csv.writer(file).writerows([names, *cells])
    return filled


@settings(max_examples=15)
@given(st.lists(chats(), min_size=2, max_size=4), st.data())
def test_every_layout_in_every_format_gives_the_same_chats(tmp_path_factory, written, data):
    mixed = [data.draw(st.sampled_from(LAYOUTS))(each) for each in written]
    for rows in (mixed, *([layout(each) for each in written] for layout in LAYOUTS)):
        folder = tmp_path_factory.mktemp("layout")
        filled = save_everywhere(rows, folder)
        if rows is not mixed:  # a column of Arrow's has one type
            pq.write_table(pa.Table.from_pylist(filled), folder / "d.parquet")
        for path in folder.iterdir():
            assert read(path) == written, path.name


def test_what_datasets_saves_gives_the_rows_of_its_source(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "Hull"}}]}
    named = {"role": "user", "content": [{"type": "text", "text": "Now?"}], "name": "ann"}
    rows = [
        {"messages": chat("a", "b")},
        {"messages": [named, call]},
        {"text": "plain"},
        {"prompt": "c", "completion": "d"},
    ]
    write(tmp_path, {"a.jsonl": jsonl(rows * 2)})
    datasets.disable_progress_bars()
    loaded = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "hf"))
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.to_json(tmp_path / "b.jsonl")
    loaded.save_to_disk(tmp_path / "disk")
    options = {"seq_len": 160, "chat_template": "chatml-tools", "pack": True}
    names = ("a.jsonl", "a.parquet", "b.jsonl", "disk")
    assert len({all_rows(request_for(tmp_path / x, tmp_path / "cache", **options)).fingerprint() for x in names}) == 1
    assert len(read(tmp_path / "disk")) == 8


@pytest.mark.parametrize(
    ("row", "column", "expected"),
    [
        ({"Instruction": "Add.", "Input": "2, 2", "Output": 4}, "text", Chat(chat("Add.\n\n2, 2", "4"))),
        ({"prompt": "a", "completion": "b", "label": False}, "text", Chat(chat("a", "b"), None, frozenset([1]))),
        ({"messages": {"role": ["user", "assistant"], "content": ["a", "b"]}}, "text", Chat(chat("a", "b"))),
        ({"text": "plain", "messages": chat("a", "b")}, "text", "plain"),
        ({"text": "plain", "talk": chat("a", "b")}, "talk", Chat(chat("a", "b"))),
        ({"text": "plain", "instruction": "a", "output": "b"}, "messages", Chat(chat("a", "b"))),
    ],
)
def test_what_a_row_means(tmp_path, row, column, expected):
    assert read(write(tmp_path, {"a.jsonl": jsonl([row])}), column) == [expected]
