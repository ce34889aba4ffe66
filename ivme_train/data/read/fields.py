"""From a record to its documents, by data.text_field."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Iterator
from typing import Any

from ivme_train.data.read import conversations
from ivme_train.data.read.conversations import BadConversation, Conversation
from ivme_train.data.read.records import BadRecord


def is_wanted(field: str, column: str) -> bool:
    return column in (field, *conversations.FIELDS) or field.startswith(f"{column}.")


def documents_in(record: Any, field: str, line: int) -> list[str | Conversation]:
    try:
        lacks_field = isinstance(record, dict) and not _next_key(record, field)
        if lacks_field and (conversation := conversations.conversation_in(record)) is not None:
            return [conversation]
        return list(_follow(record, field if isinstance(record, dict) else ""))
    except BadConversation as error:
        raise BadRecord(line, f"{error}. Fix or remove that record.") from error
    except LookupError as error:
        paths = list(itertools.islice(dict.fromkeys(_text_paths(record, "")), 12))
        fields = " or ".join(shlex.quote(f"data.text_field={path[:60]}") for path in paths if path)
        raise BadRecord(
            line,
            f"{error.args[0]} '{field}'. {f'Use {fields}. ' * bool(fields)}To read every file as "
            "plain text, as for source code, use data.format=text.",
        ) from error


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
