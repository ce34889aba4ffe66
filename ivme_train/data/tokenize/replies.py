"""Finds the replies in a rendered conversation, whatever its chat template does with them.

Templates move thoughts and spell out tool calls, so a reply cannot be found by its content. It is
the part of the text that changes when the conversation is rendered with a stand-in for that reply.

To keep that linear in the turns, a mark at the end of every other message divides the text into
sections. One rendering then has a stand-in in every section, and the sections are compared in turn.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ivme_train.data.read.conversations import Message, is_scored
from ivme_train.data.tokenize.sandbox import END_GENERATION, GENERATION
from ivme_train.errors import InputError

SECTION_END = "\ufdd3"  # a Unicode noncharacter
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_STAND_IN = re.compile(r"ivme0stand0in(\d+)x")
_USER: Message = {"role": "user", "content": "a"}
_REPLY: Message = {"role": "assistant", "content": "ivme0stand0in1x"}
_CALL_NAME = "ivme0function"
_CALL_ID = "ivme0call"  # Mistral's templates want nine characters.
_TOOL = {
    "name": _CALL_NAME,
    "description": "a",
    "parameters": {"type": "object", "properties": {}, "required": []},
}
_TOOLS = [{"type": "function", "function": _TOOL}]

Span = tuple[int, int]
Render = Callable[[Sequence[Message]], str]


class RefusedConversation(InputError):
    """The template raised an error, which may be the fault of one conversation."""


@dataclass(frozen=True)
class CallStyle:
    """How a template takes a tool call, and what it writes around it."""

    arguments_are_text: bool  # It wants them as JSON text, and not as an object.
    empty_content: str | None  # what a message with only calls must have for its content
    opening: str = ""  # the first characters of a call
    closing: str = ""  # its last token, or else its last characters

    def apply(self, message: Message) -> Message:
        """Return a message with calls in the form that the template takes."""
        calls = message["tool_calls"]
        if self.arguments_are_text:
            calls = [_with_arguments(call, _as_text(call["function"])) for call in calls]
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


class ReplyFinder:
    """Learns how one template frames a reply, from tiny conversations, and finds the replies."""

    def __init__(self, render: Callable[..., str], added_tokens: Collection[str]) -> None:
        """`render(messages, prompting, **variables)` returns a conversation without any marks."""
        self._render = render
        longest_first = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)))
        self._ending = re.compile(
            rf"[\s{GENERATION}{END_GENERATION}]*?(?:{self._token.pattern})|\n"
        )

    @functools.cached_property
    def opening(self) -> str:
        """The generation prompt: what the template adds to open a reply."""
        # Only what follows the message is compared, because a date above it may differ.
        asking = [{"role": "user", "content": stand_in(0)}]
        plain = self._probe(asking).rpartition(stand_in(0))[2]
        prompt = self._probe(asking, prompting=True).rpartition(stand_in(0))[2]
        return prompt[_shared_start(plain, prompt) :]

    @functools.cached_property
    def end_marker(self) -> str:
        """The token that the template writes after a reply, or "" if it writes none."""
        ending = self._ending.match(self._probe([_USER, _REPLY]).partition(stand_in(1))[2])
        return ending[0].strip() if ending else ""

    @functools.cached_property
    def call_style(self) -> CallStyle | None:
        """The first form in which the template writes a tool call. None if it writes none."""
        call = {"type": "function", "id": _CALL_ID, "function": {"name": _CALL_NAME}}
        calling = _standing_in({"role": "assistant", "content": "", "tool_calls": [call]}, 1)
        for arguments_are_text, empty_content in itertools.product((False, True), ("", None)):
            message = CallStyle(arguments_are_text, empty_content).apply(calling)
            try:
                text = self._render([_USER, message], False, tools=_TOOLS)
                plain = self._render([_USER, _REPLY], False, tools=_TOOLS)
            except RefusedConversation:
                continue
            if stand_in(1) in text:
                return CallStyle(arguments_are_text, empty_content, *self._call_ends(text, plain))
        return None

    def spans(self, messages: Sequence[Message], text: str, render: Render) -> list[Span]:
        """Return where the scored replies stand in `text`, which is `render(messages)`.

        Each runs from the end of the generation prompt to the end of the token that closes it.
        """
        divided = [_with_section_end(message) for message in messages]
        sections = render(divided).split(SECTION_END)
        # A template that reads a message's last characters may write something else for the mark.
        spans = self._spans_in(sections, divided, render) if "".join(sections) == text else None
        if spans is None:
            spans = self._spans_in([text], messages, render)
        return spans or []

    def _probe(self, messages: Sequence[Message], prompting: bool = False) -> str:
        try:
            return self._render(messages, prompting)
        except RefusedConversation:  # A template for tool use may insist on tools.
            return self._render(messages, prompting, tools=_TOOLS)

    def _call_ends(self, text: str, plain: str) -> tuple[str, str]:
        """Return how the call in `text` opens and closes. `plain` has a plain reply instead."""
        after_reply = plain.partition(stand_in(1))[2]
        trailer = after_reply.partition(self.end_marker)[2] if self.end_marker else ""
        call = text[_shared_start(plain, text) :].removesuffix(trailer)
        opening, *_, closing = re.split(f"{_CALL_NAME}|{_CALL_ID}|{stand_in(1)}", call)
        tokens = self._token.findall(closing)
        # More characters could hold the call's number, or the quotes that only a string has.
        return opening[:16], tokens[-1] if tokens else closing.lstrip('"').strip()[-12:]

    def _spans_in(
        self, sections: list[str], messages: Sequence[Message], render: Render
    ) -> list[Span] | None:
        """Return the replies' spans, or None if stand-ins change how the text is divided."""

        @functools.cache
        def sections_with_stand_ins(numbers: frozenset[int]) -> list[str]:
            changed = [_standing_in(m, n) if n in numbers else m for n, m in enumerate(messages)]
            return render(changed).split(SECTION_END)

        scored = frozenset(number for number, message in enumerate(messages) if is_scored(message))
        replies_by_section = [
            sorted({int(number) for number in _STAND_IN.findall(section)} & scored)
            for section in sections_with_stand_ins(scored)
        ]
        offsets = list(itertools.accumulate(map(len, sections), initial=0))
        stops = [0] * len(sections)
        spans = []
        # Replies in a row share a section. A round takes one reply from each section.
        for replies in itertools.zip_longest(*replies_by_section):
            others = sections_with_stand_ins(frozenset(replies) - {None})
            if not len(others) == len(replies) == len(sections):
                return None
            for index, number in enumerate(replies):
                if number is not None and stand_in(number) in others[index]:
                    start, stops[index] = self._span(
                        sections[index], others[index], messages[number], number, stops[index]
                    )
                    spans.append((offsets[index] + start, offsets[index] + stops[index]))
        return sorted(spans)

    def _span(self, text: str, other: str, reply: Message, number: int, earliest: int) -> Span:
        """Return a reply's span in `text`, given `other`, which has the stand-in in its place."""
        before = other.partition(stand_in(number))[0]
        after = other.rpartition(stand_in(number))[2]
        style = self.call_style if reply.get("tool_calls") else None

        start = _shared_start(before, text)
        openings = before.count(self.opening) if self.opening else 0
        opened = -1
        if 0 < openings <= text.count(self.opening):
            opened = len(text) - len(text.split(self.opening, openings)[-1])
        if opened >= earliest:
            start = opened
        elif style:  # The stand-in keeps the call's name, so the call began before the change.
            start = min(start, self._call_start(before, reply, style, earliest))

        stop = max(start, len(text) - _shared_start(after[::-1], text[::-1]))
        if style:
            markers = [marker for marker in (self.end_marker, style.closing) if marker]
            stops = [text.index(m, stop) + len(m) for m in markers if m in text[stop:]]
            stop = min(stops, default=stop)
            if stops and self.end_marker:  # Without one, the next turn's token ends a reply.
                return start, stop
        ending = self._ending.match(text, stop)
        return start, ending.end() if ending else stop

    def _call_start(self, before: str, reply: Message, style: CallStyle, earliest: int) -> int:
        """Return where a call begins in the text `before` its arguments.

        That is after as much of the generation prompt as is there, which may lack the tag that
        opens a thought. Without any of it, the call's own first characters show the place.
        """
        cuts = [found.start() for found in re.finditer(r"[<\[ ]", self.opening) if found.start()]
        for cut in reversed(cuts):
            found = before.rfind(self.opening[:cut], earliest)
            if found >= 0:
                return found + cut
        name = reply["tool_calls"][0]["function"].get("name", "")
        found = before.rfind(style.opening or name, earliest)
        return found if found >= 0 else len(before)


def stand_in(number: int) -> str:
    """Return a word that stands in for a message, and that no template escapes or trims."""
    return f"ivme0stand0in{number}x"


def _standing_in(reply: Message, number: int) -> Message:
    """Return a reply of the same form, since a template may check that a result follows a call."""
    word = stand_in(number)
    other = reply | {field: word for field in THOUGHT_FIELDS if reply.get(field)}
    if reply["content"] or not reply.get("tool_calls"):
        other["content"] = word
    if reply.get("tool_calls"):
        as_text = isinstance(reply["tool_calls"][0]["function"].get("arguments"), str)
        arguments = json.dumps({word: word}) if as_text else {word: word}
        other["tool_calls"] = [_with_arguments(call, arguments) for call in reply["tool_calls"]]
    return other


def _with_section_end(message: Message) -> Message:
    """Mark the end of a message that is no reply, inside any white space that may be trimmed."""
    if message["role"] == "assistant" or not message["content"].strip():
        return message
    content = message["content"]
    end = len(content.rstrip())
    return message | {"content": content[:end] + SECTION_END + content[end:]}


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_text(function: dict[str, Any]) -> str:
    arguments = function.get("arguments", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _shared_start(first: str, second: str) -> int:
    """Return how many characters both strings begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
