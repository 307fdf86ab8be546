"""Reads a conversation from a row, in the layouts that chat data sets come in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]  # `role` and `content`, and whatever else a template may read, such as `tool_calls`

_TURN_COLUMNS = ("messages", "conversations")
PAIR_COLUMNS = ("prompt", "completion")
CHAT_EXTRAS = ("system", "tools")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    def __len__(self) -> int:
        """Counts characters, as the length of a text does."""
        return sum(len(message["content"]) for message in self.messages)


def chat_columns(columns: Sequence[str]) -> list[str]:
    """Gives the columns that hold a conversation, or none if these are not the columns of chat data."""
    found = [name for name in _TURN_COLUMNS if name in columns][:1]
    if not found and set(PAIR_COLUMNS) <= set(columns):
        found = list(PAIR_COLUMNS)
    return found and found + [name for name in CHAT_EXTRAS if name in columns]


def _content(content: object) -> str:
    if isinstance(content, list):  # OpenAI's parts
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message has a part that is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message's content is of type {type(content).__name__}, not a string")
    return content.encode("utf-8", "replace").decode()


def _message(turn: object) -> Message:
    # A Parquet column gives every message the keys that any has, as nulls.
    message = {key: x for key, x in turn.items() if x is not None} if isinstance(turn, Mapping) else {}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or not message.keys() & {"content", "value", "tool_calls"}:
        raise ValueError("each message needs `role` and `content`, or ShareGPT's `from` and `value`")
    role, content = role.strip().lower(), message.pop("content" if "content" in message else "value", "")
    return message | {"role": _ROLES.get(role, role), "content": _content(content)}


def _turns(value: object, role: str | None = None) -> list[Message]:
    """`role` is who speaks, in a column that may hold one message's text."""
    if role and isinstance(value, str):
        return [_message({"role": role, "content": value})] if value.strip() else []
    if not isinstance(value, list | None):
        raise ValueError(f"the conversation is of type {type(value).__name__}, not a list of messages")
    return [_message(turn) for turn in value or ()]


def read_chat(row: Mapping[str, Any], column: str) -> Chat | None:
    """`column` holds the messages, or is `prompt`. Gives None for a row with no message."""
    if column == "prompt" and "completion" in row:
        messages = _turns(row["prompt"], "user") + _turns(row["completion"], "assistant")
    else:
        messages = _turns(row[column])
    if not messages:
        return None
    if messages[0]["role"] != "system":
        messages = _turns(row.get("system"), "system") + messages
    tools = row.get("tools")
    return Chat(messages, tools if isinstance(tools, list) and tools else None)
