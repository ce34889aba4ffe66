"""Reads records in the forms of OpenAI, TRL, ShareGPT and Alpaca as conversations."""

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
MEDIA = ("images", "image", "videos", "audios")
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
    """A record has a conversation's fields, but not what they should hold."""


class Conversation(list[Message]):
    """A list of messages, in the form that transformers' chat templates take."""

    def __init__(self, messages: Iterable[Message] = (), /, **variables: Any) -> None:
        super().__init__(messages)
        self.variables = variables  # for the chat template, such as tools and documents
        self.unread: list[str] = []  # the record's other fields

    def has_scored_reply(self) -> bool:
        """Return whether there is a reply to learn from, with some text or a tool call in it."""
        replies = filter(is_scored, self)
        return any(reply["content"].strip() or "tool_calls" in reply for reply in replies)

    def to_json(self) -> str:
        """Return the messages, and any variables, as JSON."""
        value = [self, self.variables] if self.variables else self
        return json.dumps(value, ensure_ascii=False, default=str)

    @classmethod
    def from_json(cls, text: str) -> Conversation:
        """Return the conversation that `to_json` wrote."""
        value = json.loads(text)
        return cls(value[0], **value[1]) if isinstance(value[0], list) else cls(value)


def is_scored(message: Message) -> bool:
    """Return whether the model learns to write this message."""
    weights = message.get("weight"), message.get("loss_weight")
    return message["role"] == "assistant" and 0 not in weights


def is_turns(value: Any) -> bool:
    """Return whether a value is a list of turns, judging by its first element."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def conversation_in(record: dict[str, Any]) -> Conversation | None:
    """Return the record's conversation, or None if it is in none of the known forms."""
    rest = {key: value for key, value in record.items() if value is not None}
    if rest.keys() & TURNS:
        turns = _parsed(_take(rest, TURNS))
        if not isinstance(turns, list):
            raise BadConversation("a conversation must be a list of turns")
        if "chosen" in rest and turns and from_turns(turns)[-1]["role"] != "assistant":
            turns = _unscored(turns) + _as_reply(rest.pop("chosen"))
    elif rest.keys() & PROMPT and (record.keys() & REPLY or "chosen" in rest):
        turns = _prompt_and_reply(rest)
    else:
        return None
    for name in MEDIA:
        if rest.get(name):
            raise BadConversation(f"the conversation has '{name}', and only text can be trained on")
    conversation = from_turns(turns)
    if all(message["role"] != "system" for message in conversation):
        system = _take(rest, SYSTEM)
        if system:
            conversation.insert(0, {"role": "system", "content": str(system)})
    if _take(rest, ("label", "kto_tag"), bool) is False:  # an example of a bad reply
        for message in conversation:
            message["weight"] = 0
    conversation.variables = _take_variables(rest)
    conversation.unread = [key for key, value in rest.items() if value != "" and key != "id"]
    return conversation


def without_filled_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Remove the nulls with which Arrow gives each object the keys of all others in its column."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return record | {key: stripped(record[key]) for key in record.keys() & FIELDS}


def _take(fields: dict[str, Any], names: Iterable[str], kind: type | None = None) -> Any:
    """Remove and return the first of the named fields that is there, and is of this kind."""
    for name in names:
        if name not in fields:
            continue
        if not kind:
            return fields.pop(name)
        if isinstance(_parsed(fields[name]), kind):
            return _parsed(fields.pop(name))
    return None


def _take_variables(fields: dict[str, Any]) -> dict[str, Any]:
    """Remove and return what the chat template is given beside the messages."""
    variables = _take(fields, ["chat_template_kwargs"], dict) or {}
    documents = _take(fields, ["documents"], list)
    if documents:
        variables["documents"] = documents
    tools = _take(fields, ("tools", "functions"), list)
    if tools:
        variables["tools"] = [_as_function(tool) for tool in tools]
    return variables


def _parsed(value: Any) -> Any:
    """Parse a value if it is JSON text, as lists are in tables and a call's arguments at OpenAI."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _prompt_and_reply(fields: dict[str, Any]) -> list[Any]:
    """Remove a record's prompt, reply and history, and return them as turns."""
    prompt = _take(fields, PROMPT)
    reply = _take(fields, REPLY)
    if reply is None and "chosen" in fields:  # Of two replies to compare, the better one is learnt.
        reply = fields.pop("chosen")
        if is_turns(reply) and from_turns(reply)[0]["role"] != "assistant":  # It has the prompt.
            return list(reply)
    turns = []
    for pair in _take(fields, ["history"], list) or ():
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadConversation("'history' must be a list of [prompt, reply] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if is_turns(prompt):
        turns += _unscored(prompt)
    elif isinstance(prompt, str):
        parts = [prompt, *(fields.pop(name, "") for name in CONTEXT)]
        turns.append({"role": "user", "content": "\n\n".join(str(p) for p in parts if p)})
    else:
        raise BadConversation("the prompt must be text or a list of turns")
    return turns + _as_reply(reply)


def _unscored(prompt: list[Any]) -> list[Any]:
    """Return a prompt's turns. As in TRL, only the completion is scored, not replies before it."""
    return [turn | {"weight": 0} if is_scored(turn) else turn for turn in from_turns(prompt)]


def _as_reply(reply: Any) -> list[Any]:
    """Return text, a turn or a list of turns as a list of turns."""
    if is_turns([reply]):
        return [reply]
    return list(reply) if is_turns(reply) else [{"role": "assistant", "content": reply}]


def from_turns(turns: list[Any]) -> Conversation:
    """Return a list of turns, in any of the known forms, as a conversation."""
    return Conversation(_message(turn, number) for number, turn in enumerate(turns, 1))


def _message(turn: Any, number: int) -> Message:
    """Return a turn as a message. Other fields, such as `name`, go on to the chat template."""
    if not isinstance(turn, dict):
        raise BadConversation(f"turn {number} must have a 'role' and a 'content'")
    rest = {key: value for key, value in turn.items() if value is not None}
    role = _take(rest, ("role", "from"))
    content = _take(rest, ("content", "value", "refusal"))
    name = str(role).strip().lower()
    if name not in ROLES:
        raise BadConversation(
            f"turn {number} has the role {role!r}, not system, user, assistant or tool"
        )
    calls = _parsed(_take(rest, ("tool_calls", "function_call")))
    if isinstance(content, list):
        content, thoughts, calls_in_parts = _from_parts(content, number)
        calls = calls or calls_in_parts
        if thoughts:
            rest["reasoning_content"] = thoughts
    if name in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own
        calls = _parsed(content) or [None]
        content = None
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, dict) for call in calls):
            raise BadConversation(f"the tool call of turn {number} must be a JSON object")
        rest["tool_calls"] = list(map(_as_function, calls))
    if content is None and (calls or "reasoning_content" in rest):
        content = ""
    if not isinstance(content, str):
        raise BadConversation(f"the content of turn {number} is missing, or is not text")
    flags = [rest.pop(flag, 1) for flag in SCORING_FLAGS]
    if 0 in flags and ROLES[name] == "assistant":
        rest["weight"] = 0
    return {"role": ROLES[name], "content": content} | rest


def _from_parts(parts: list[Any], number: int) -> tuple[str, str, list[Any]]:
    """Return the text, the thoughts and the tool calls of a content that is a list of parts."""
    text = thoughts = ""
    calls = []
    for part in parts:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text"))
        value = _take(dict(fields), ("text", "value", "content", kind))
        if kind == "tool_call":
            calls.append(_parsed(value))
        elif not isinstance(value, str) or kind.startswith(("image", "audio", "video", "file")):
            raise BadConversation(f"turn {number} has a part of type {kind!r} that is not text")
        elif kind in ("reasoning", "thinking") and "text" not in fields:
            thoughts += value
        else:
            text += value
    return text, thoughts, calls


def _as_function(item: Any) -> Any:
    """Return a tool or a call as transformers' templates expect it, with a `function` field."""
    if not isinstance(item, dict):
        return item
    if not isinstance(item.get("function"), dict):
        outer = {key: value for key, value in item.items() if key in ("type", "id")}
        inner = {key: value for key, value in item.items() if key not in outer}
        item = {"type": "function"} | outer | {"function": inner}
    if "arguments" in item["function"]:
        item["function"]["arguments"] = _parsed(item["function"]["arguments"])
    return item
