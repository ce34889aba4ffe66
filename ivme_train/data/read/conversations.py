"""Conversations out of records in the forms of OpenAI, ShareGPT and Alpaca."""

from __future__ import annotations

import contextlib
import json
from typing import Any

FIELDS = ("messages", "conversations", "conversation", "instruction", "input", "output", "system")
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
ROLES |= {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}

Message = dict[str, str]  # role and content


class Conversation(list[Message]):
    pass


class BadConversation(Exception):
    pass


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def conversation_in(record: dict[str, Any]) -> Conversation | None:
    """None if the record is in none of the three forms."""
    key = next((key for key in FIELDS[:3] if record.get(key) is not None), None)
    if key:
        turns = record[key]
        with contextlib.suppress(TypeError, ValueError):  # a table holds them as JSON
            turns = json.loads(turns)
        if not isinstance(turns, list):
            raise BadConversation(f"'{key}' must be a list of turns")
    elif "instruction" in record:
        if not isinstance(record["instruction"], str) or "output" not in record:
            raise BadConversation("an 'instruction' must be text, and needs an 'output'")
        asked = "\n\n".join(str(record[k]) for k in ("instruction", "input") if record.get(k))
        turns = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": record["output"]},
        ]
    else:
        return None
    conversation = from_turns(turns)
    if (system := record.get("system")) and all(m["role"] != "system" for m in conversation):
        conversation.insert(0, {"role": "system", "content": str(system)})
    return conversation


def from_turns(turns: list[Any]) -> Conversation:
    return Conversation(_message(turn, number) for number, turn in enumerate(turns, 1))


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadConversation(f"turn {number} must have a 'role' and a 'content'")
    role, content = turn.get("role") or turn.get("from"), turn.get("content", turn.get("value"))
    if str(role).lower() not in ROLES:
        raise BadConversation(f"turn {number} has the role {role!r}, not system, user or assistant")
    if isinstance(content, list):  # of parts, all of which must be text
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else part for part in content
        ]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise BadConversation(f"the content of turn {number} is missing, or is not text")
    return {"role": ROLES[str(role).lower()], "content": content}
