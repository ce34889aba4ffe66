"""From a record to its documents, by data.text_field."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from ivme_train.config.data import DataConfig
from ivme_train.data.read import conversations
from ivme_train.data.read.conversations import BadConversation, Conversation
from ivme_train.data.read.records import BadRecord
from ivme_train.text import command_line

# Sets of conversations often have a `text` column too, which joins these fields.
_BEFORE_TEXT = {*conversations.TURNS, "instruction", "prompt"}


def wanted_columns(field: str, names: list[str]) -> list[str]:
    """All of them if none holds the field, so that a message can name them."""
    if not (own := _next_key(dict.fromkeys(names), field)):
        return names
    return [name for name in names if name in (own, "id") or name in conversations.FIELDS]


def documents_in(
    record: Any, field: str, line: int, config: DataConfig
) -> list[str | Conversation]:
    try:
        found = _documents(record, field, config)
    except BadConversation as error:
        raise BadRecord(line, f"{error}. Fix or remove that record.") from error
    except LookupError as error:
        paths = itertools.islice(dict.fromkeys(filter(None, _text_paths(record, ""))), 6)
        choices = " or ".join(command_line(f"data.text_field={path[:60]}") for path in paths)
        advice = "To read every file as plain text, as for source code, use data.format=text."
        if choices:
            advice = f"Use {choices}. {advice}"
        raise BadRecord(line, f"{error.args[0]} '{field}'. {advice}") from error
    if config.version < 3:
        return [each if isinstance(each, str) else _roles_and_contents(each) for each in found]
    return found


def _documents(record: Any, field: str, config: DataConfig) -> list[str | Conversation]:
    if not isinstance(record, dict):
        return list(_follow(record, ""))
    may_be_conversation = config.prefers_conversations and not _BEFORE_TEXT.isdisjoint(record)
    if isinstance(text := record.get(field), str) and not may_be_conversation:
        return [text]
    conversation = None
    if config.version < 3 and not _next_key(record, field):
        known = {key: record[key] for key in conversations.VERSION_2_FIELDS if key in record}
        conversation = conversations.conversation_in(known)
    elif not _next_key(record, field):
        conversation = conversations.conversation_in(record)
    elif may_be_conversation:
        with contextlib.suppress(BadConversation):  # then those fields only describe the text
            conversation = conversations.conversation_in(record)
    return list(_follow(record, field)) if conversation is None else [conversation]


def _roles_and_contents(conversation: Conversation) -> Conversation:
    return Conversation({"role": m["role"], "content": m["content"]} for m in conversation)


def _next_key(record: dict[str, Any], path: str) -> str | None:
    """The longest, so that a field whose own name has a dot wins."""
    if path in record:
        return path
    return max((key for key in record if path.startswith(f"{key}.")), key=len, default=None)


def _follow(value: Any, path: str) -> Iterator[str | Conversation]:
    """A list on the way gives a document for each element."""
    if not path and conversations.is_turns(value):
        yield conversations.from_turns(value)
    elif isinstance(value, list):
        for element in value:
            yield from _follow(element, path)
    elif value is None or (isinstance(value, str) and not path):
        yield value or ""
    elif not path:
        raise LookupError(f"found {type(value).__name__}, not text, in")
    elif isinstance(value, dict) and (key := _next_key(value, path)):
        yield from _follow(value[key], path[len(key) + 1 :])
    else:
        raise LookupError("no field")


def _text_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, str) or conversations.is_turns(value):
        yield path
    elif isinstance(value, list):
        for element in value[:3]:
            yield from _text_paths(element, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _text_paths(inner, f"{path}.{key}" if path else key)
