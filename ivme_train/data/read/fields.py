"""Finds a record's text, by data.text_field, or its conversation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ivme_train.data.read import conversations
from ivme_train.data.read.conversations import BadConversation, Conversation
from ivme_train.data.read.records import BadRecord
from ivme_train.text import command_line

# A set of conversations often has a `text` column too, which only joins these fields.
_PREFERRED_TO_TEXT = {*conversations.TURNS, "instruction", "prompt"}


def documents_in(
    record: Any, field: str, line: int, prefers_conversations: bool
) -> list[str | Conversation]:
    """Return the texts and conversations of a record, which stands on `line` of its file.

    A record without `field` must be a conversation. `prefers_conversations` decides for one that
    has the field and is a conversation too.
    """
    try:
        return _documents(record, field, prefers_conversations)
    except BadConversation as error:
        raise BadRecord(line, f"{error}. Fix or remove that record.") from error
    except LookupError as error:
        raise BadRecord(line, f"{error.args[0]} '{field}'. {_field_advice(record)}") from error


def wanted_columns(field: str, names: list[str]) -> list[str]:
    """Return the columns to read: all of them if none holds the field, for the error to list."""
    column = first_key(dict.fromkeys(names), field)
    if not column:
        return names
    wanted = {column, "id", "split", *conversations.FIELDS}
    return [name for name in names if name in wanted]


def text_headings(field: str) -> set[str]:
    """Return the headings by which a table's header is recognised."""
    return {field, "messages", "conversations", *conversations.PROMPT}


def first_key(record: dict[str, Any], path: str) -> str | None:
    """Return the key that a dotted path begins with. A key whose own name has the dot wins."""
    if path in record:
        return path
    return max((key for key in record if path.startswith(f"{key}.")), key=len, default=None)


def _documents(record: Any, field: str, prefers_conversations: bool) -> list[str | Conversation]:
    if not isinstance(record, dict):
        return list(_follow(record, ""))
    conversation = None
    if not first_key(record, field):
        conversation = conversations.conversation_in(record)
    elif prefers_conversations and not _PREFERRED_TO_TEXT.isdisjoint(record):
        with contextlib.suppress(BadConversation):  # Then those fields only describe the text.
            conversation = conversations.conversation_in(record)
    elif isinstance(record.get(field), str):  # This is nearly every record, so it skips the walk.
        return [record[field]]
    if conversation is not None:
        return [conversation]
    return list(_follow(record, field))


def _follow(value: Any, path: str) -> Iterator[str | Conversation]:
    """Yield what lies at a dotted path. A list on the way gives a document for each element."""
    if not path and conversations.is_turns(value):
        yield conversations.from_turns(value)
    elif isinstance(value, list):
        for element in value:
            yield from _follow(element, path)
    elif value is None:
        yield ""
    elif not path:
        if not isinstance(value, str):
            raise LookupError(f"found {type(value).__name__}, not text, in")
        yield value
    else:
        key = first_key(value, path) if isinstance(value, dict) else None
        if not key:
            raise LookupError("no field")
        yield from _follow(value[key], path[len(key) + 1 :])


def _field_advice(record: Any) -> str:
    """Return advice that offers the record's first few text fields."""
    advice = "To read every file as plain text, as for source code, use data.format=text."
    paths = [path for path in dict.fromkeys(_text_paths(record, "")) if path]
    if not paths:
        return advice
    choices = " or ".join(command_line(f"data.text_field={path[:60]}") for path in paths[:6])
    return f"Use {choices}. {advice}"


def _text_paths(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, str) or conversations.is_turns(value):
        yield path
    elif isinstance(value, list):
        for element in value[:3]:
            yield from _text_paths(element, path)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _text_paths(inner, f"{path}.{key}" if path else key)
