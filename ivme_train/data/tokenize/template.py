"""A conversation as tokens, through the model's chat template, and which of them are scored."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

from ivme_train.data.read.conversations import Message
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError

CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' }}"
    "{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Noncharacters mark spans while a template runs: a reply, any other message, a generation block.
REPLY, OTHER, GENERATION, CLOSE, CLOSE_GENERATION = MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
_MARK = re.compile(f"[{MARKS}]")

Span = tuple[int, int]


def with_chatml(tokenizer: Tokenizer) -> Tokenizer:
    """For a tokenizer that has no template of its own."""
    if tokenizer.settings.chat_template:
        return tokenizer
    backend = tokenizer.new_backend(False)
    backend.add_special_tokens(list(CHATML_MARKERS))
    named = tokenizer.settings.named | {"eos_token": CHATML_MARKERS[1]}
    return Tokenizer(backend.to_str(), tokenizer.settings).with_settings(
        chat_template=CHATML, named=named
    )


class _Generation(jinja2.ext.Extension):
    """transformers' tag around what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("marked"), [], [], body)

    def marked(self, caller: Callable[[], str]) -> str:
        return GENERATION + caller() + CLOSE_GENERATION


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """A template may be a stranger's, so it runs in the sandbox, and can load no file."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    return environment.from_string(source)


def _rendered(tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool, now: Any) -> str:
    names = tokenizer.named_tokens | ({"strftime_now": now} if now else {})
    try:
        template = _compiled(tokenizer.settings.chat_template or CHATML)
        return template.render(messages=messages, add_generation_prompt=prompting, **names)
    except Exception as error:  # a template can raise anything
        raise InputError(f"The model's chat template fails: {error}") from error


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool = False) -> str:
    return _MARK.sub("", _rendered(tokenizer, messages, prompting, None))


def _marked(message: Message) -> Message:
    """Inside any white space, which a template may trim."""
    content, mark = (
        _MARK.sub("", message["content"]),
        REPLY if message["role"] == "assistant" else OTHER,
    )
    start, stop = len(content) - len(content.lstrip()), len(content.rstrip())
    stop = max(start, stop)
    return message | {
        "content": f"{content[:start]}{mark}{content[start:stop]}{CLOSE}{content[stop:]}"
    }


def _spans(marked: str) -> tuple[str, dict[str, list[Span]]]:
    spans: dict[str, list[Span]] = {REPLY: [], OTHER: [], GENERATION: []}
    opened: dict[str, tuple[str, int]] = {}
    for count, found in enumerate(_MARK.finditer(marked)):
        mark, at = found[0], found.start() - count
        if mark in spans:
            opened[CLOSE_GENERATION if mark == GENERATION else CLOSE] = mark, at
        elif mark in opened:
            kind, start = opened.pop(mark)
            spans[kind].append((start, at))
    return _MARK.sub("", marked), spans


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool = False
) -> tuple[list[int], list[bool]]:
    """The ids, and for each whether the assistant wrote it. Markers inside a message stay text."""
    # Some templates write today's date. Training tokens must not change overnight.
    now = None if prompting else lambda form: time.strftime(form, (2025, 1, 1, 0, 0, 0, 2, 1, 0))
    text, spans = _spans(_rendered(tokenizer, list(map(_marked, messages)), prompting, now))
    plain = _MARK.sub("", _rendered(tokenizer, messages, prompting, now))
    if text != plain:  # the template rewrites what a message says, so look for what is left of it
        text, spans = plain, _found(plain, messages)
    encoding = tokenizer.prompt_backend.encode(text, add_special_tokens=False)
    typed, written = bytearray(len(text) + 1), bytearray(len(text) + 1)
    for start, stop in spans[REPLY] + spans[OTHER]:
        typed[start:stop] = b"\1" * (stop - start)
    for start, stop in spans[GENERATION] or spans[REPLY]:
        if not spans[GENERATION]:  # the end marker, or else the line end that stands for one
            ending = _ending(tokenizer).match(text, stop)
            stop = ending.end() if ending else stop
        written[start:stop] = b"\1" * (stop - start)
    ids, scored = list[int](), list[bool]()
    for number, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        is_typed = (
            number in tokenizer.special_tokens
            and not tokenizer.settings.reads_special
            and 1 in typed[start:stop]
        )
        own = tokenizer.plain_ids(text[start:stop]) if is_typed else [number]
        ids += own
        scored += [1 in written[start : max(stop, start + 1)]] * len(own)
    return ids, scored


@functools.lru_cache(maxsize=4)
def _ending(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile(rf"\s*?(?:{'|'.join(map(re.escape, tokenizer.special_tokens.values()))})|\n")


def _found(text: str, messages: Sequence[Message]) -> dict[str, list[Span]]:
    spans: dict[str, list[Span]] = {REPLY: [], OTHER: [], GENERATION: []}
    stop = len(text)
    for message in reversed(messages):
        # Templates of reasoning models drop or move the thoughts.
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
