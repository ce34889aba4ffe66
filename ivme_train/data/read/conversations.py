"""Conversations out of records in the forms of OpenAI, TRL, ShareGPT and Alpaca."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from typing import Any

# Each part of a record goes by several names.
TURNS = ("messages", "conversations", "conversation")
PROMPT = ("instruction", "prompt", "question", "query")
REPLY = ("output", "response", "completion", "answer")
SYSTEM = ("system", "system_prompt")
CONTEXT = ("input", "context")
VERSION_2_FIELDS = (*TURNS, "instruction", "input", "output", "system")
FIELDS = {*TURNS, *PROMPT, *REPLY, *SYSTEM, *CONTEXT}
FIELDS |= {"history", "tools", "functions", "documents", "chat_template_kwargs", "label", "kto_tag"}

ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "human": "user"}
ROLES |= dict.fromkeys(["gpt", "chatgpt", "model", "function_call", "tool_call"], "assistant")
ROLES |= dict.fromkeys(["function", "observation", "ipython", "tool_response"], "tool")
# A turn in which one of these is 0 or false is read but not scored.
SCORING_FLAGS = ("weight", "train", "loss")

Message = dict[str, Any]  # role, content, and perhaps weight, tool_calls or reasoning_content


class BadConversation(Exception):
    pass


class Conversation(list[Message]):
    def __init__(self, messages: Iterable[Message] = (), /, **variables: Any) -> None:
        super().__init__(messages)
        self.variables = variables  # for the chat template, such as tools and documents
        self.unread: list[str] = []  # the record's other fields

    def to_json(self) -> str:
        value = [self, self.variables] if self.variables else self
        return json.dumps(value, ensure_ascii=False, default=str)

    @classmethod
    def from_json(cls, text: str) -> Conversation:
        value = json.loads(text)
        return cls(value[0], **value[1]) if isinstance(value[0], list) else cls(value)


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def conversation_in(record: dict[str, Any]) -> Conversation | None:
    """None if the record is in none of the forms."""
    rest = {key: value for key, value in record.items() if value is not None}
    if (turns := _take(rest, TURNS)) is not None:
        if not isinstance(turns := _parsed(turns), list):
            raise BadConversation("a conversation must be a list of turns")
    elif rest.keys() & PROMPT and record.keys() & REPLY:
        turns = _prompt_and_reply(rest)
    else:
        return None
    conversation = from_turns(turns)
    if all(m["role"] != "system" for m in conversation) and (system := _take(rest, SYSTEM)):
        conversation.insert(0, {"role": "system", "content": str(system)})
    if _take(rest, ("label", "kto_tag"), bool) is False:  # an example of a bad reply
        for message in conversation:
            message["weight"] = 0
    conversation.variables = _take(rest, ["chat_template_kwargs"], dict) or {}
    if documents := _take(rest, ["documents"], list):
        conversation.variables["documents"] = documents
    if tools := _take(rest, ("tools", "functions"), list):
        conversation.variables["tools"] = list(map(_as_function, tools))
    conversation.unread = [key for key, value in rest.items() if value != "" and key != "id"]
    return conversation


def without_filled_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, with null values."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return record | {key: stripped(record[key]) for key in record.keys() & FIELDS}


def _take(fields: dict[str, Any], names: Iterable[str], kind: type | None = None) -> Any:
    """Removes and returns the first of the fields that is there, and is of this kind."""
    for name in filter(fields.__contains__, names):
        if not kind:
            return fields.pop(name)
        if isinstance(_parsed(fields[name]), kind):
            return _parsed(fields.pop(name))
    return None


def _parsed(value: Any) -> Any:
    """Tables hold lists and objects as JSON text, and so does OpenAI for a call's arguments."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _prompt_and_reply(fields: dict[str, Any]) -> list[Any]:
    prompt, reply = _take(fields, PROMPT), _take(fields, REPLY)
    turns = []
    for pair in _take(fields, ["history"], list) or ():
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadConversation("'history' must be a list of [prompt, reply] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if is_turns(prompt):  # TRL scores the completion alone, even if the prompt has replies in it
        turns += [m | {"weight": 0} if is_scored(m) else m for m in from_turns(prompt)]
    elif isinstance(prompt, str):
        parts = [prompt, *(fields.pop(name, "") for name in CONTEXT)]
        turns.append({"role": "user", "content": "\n\n".join(str(p) for p in parts if p)})
    else:
        raise BadConversation("the prompt must be text or a list of turns")
    return turns + (reply if is_turns(reply) else [{"role": "assistant", "content": reply}])


def from_turns(turns: list[Any]) -> Conversation:
    return Conversation(_message(turn, number) for number, turn in enumerate(turns, 1))


def _message(turn: Any, number: int) -> Message:
    """Fields that mean nothing here, such as `name`, are passed on to the chat template."""
    if not isinstance(turn, dict):
        raise BadConversation(f"turn {number} must have a 'role' and a 'content'")
    rest = {key: value for key, value in turn.items() if value is not None}
    role, content = _take(rest, ("role", "from")), _take(rest, ("content", "value", "refusal"))
    if (name := str(role).strip().lower()) not in ROLES:
        raise BadConversation(
            f"turn {number} has the role {role!r}, not system, user, assistant or tool"
        )
    calls = _parsed(_take(rest, ("tool_calls", "function_call")))
    if name in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own
        calls, content = _parsed(content) or [None], None
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) for call in calls):
            raise BadConversation(f"the tool call of turn {number} must be a JSON object")
        rest["tool_calls"] = list(map(_as_function, calls))
    if content is None and (calls or "reasoning_content" in rest):
        content = ""
    if isinstance(content, list):  # of parts, all of which must be text
        parts: list[Any] = [p.get("text") if isinstance(p, dict) else p for p in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise BadConversation(f"the content of turn {number} is missing, or is not text")
    if 0 in [rest.pop(flag, 1) for flag in SCORING_FLAGS] and ROLES[name] == "assistant":
        rest["weight"] = 0
    return {"role": ROLES[name], "content": content} | rest


def _as_function(item: Any) -> Any:
    """A tool or a call as transformers' templates expect it."""
    if not isinstance(item, dict):
        return item
    if not isinstance(item.get("function"), dict):
        own = {key: value for key, value in item.items() if key not in ("type", "id")}
        item = {"type": "function"} | {k: item[k] for k in item if k not in own} | {"function": own}
    if "arguments" in item["function"]:
        item["function"]["arguments"] = _parsed(item["function"]["arguments"])
    return item
