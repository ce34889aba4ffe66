"""The scored tokens of a conversation under data.version 2, so that its runs resume exactly.

It marks each message's content, and so misses a reply whose marks the template drops.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ivme_train.data.read.conversations import Message
from ivme_train.data.tokenize.sandbox import END_GENERATION, GENERATION
from ivme_train.data.tokenize.template import MARKS, Span, run_template, tokens_and_mask
from ivme_train.data.tokenize.tokenizer import Tokenizer

REPLY, OTHER, END = "\ufdd0", "\ufdd1", "\ufdd3"


def encode_chat_v2(
    tokenizer: Tokenizer, messages: Sequence[Message]
) -> tuple[list[int], list[bool]]:
    marked, plain = (
        run_template(tokenizer, {"messages": each, "add_generation_prompt": False}, True)
        for each in (list(map(_marked, messages)), messages)
    )
    text = MARKS.sub("", plain)
    spans = _spans(marked) if MARKS.sub("", marked) == text else _found(text, messages)
    ending = re.compile(
        rf"\s*?(?:{'|'.join(map(re.escape, tokenizer.special_tokens.values()))})|\n"
    )
    replies = [(a, end.end() if (end := ending.match(text, b)) else b) for a, b in spans[REPLY]]
    encoding = tokenizer.prompt_backend.encode(text, add_special_tokens=False)
    typed = spans[REPLY] + spans[OTHER]
    return tokens_and_mask(tokenizer, text, encoding, typed, spans[GENERATION] or replies)


def _marked(message: Message) -> Message:
    """The marks go inside any white space, which a template may trim."""
    content = MARKS.sub("", message["content"])
    mark = REPLY if message["role"] == "assistant" else OTHER
    start = len(content) - len(content.lstrip())
    stop = max(start, len(content.rstrip()))
    return message | {
        "content": content[:start] + mark + content[start:stop] + END + content[stop:]
    }


def _spans(marked: str) -> dict[str, list[Span]]:
    spans: dict[str, list[Span]] = {REPLY: [], OTHER: [], GENERATION: []}
    opened: dict[str, tuple[str, int]] = {}
    for count, found in enumerate(MARKS.finditer(marked)):
        mark, at = found[0], found.start() - count
        if mark in spans:
            opened[END_GENERATION if mark == GENERATION else END] = mark, at
        elif mark in opened:
            kind, start = opened.pop(mark)
            spans[kind].append((start, at))
    return spans


def _found(text: str, messages: Sequence[Message]) -> dict[str, list[Span]]:
    """For a template that rewrites a message, looks for what is left of it."""
    spans: dict[str, list[Span]] = {REPLY: [], OTHER: [], GENERATION: []}
    stop = len(text)
    for message in reversed(messages):
        parts = [part.strip() for part in re.split("</?think>", message["content"]) if part.strip()]
        found = []
        for part in reversed(parts):
            if (start := text.rfind(part, 0, stop)) < 0:
                break
            found.append((start, start + len(part)))
            stop = start
        if found:
            spans[REPLY if message["role"] == "assistant" else OTHER].append((stop, found[0][1]))
    return spans
