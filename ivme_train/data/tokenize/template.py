"""Turns a conversation into tokens by the model's chat template, and finds the scored ones."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ivme_train.data.read.conversations import Conversation, Message, is_scored
from ivme_train.data.tokenize import sandbox
from ivme_train.data.tokenize.sandbox import END_GENERATION, GENERATION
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
# This writes a plain conversation as CHATML does.
CHATML_WITH_TOOLS = (
    "{% if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</tools><|im_end|>\\n' }}{% endif %}"
    "{% if documents %}{{ '<|im_start|>system\\n<documents>\\n' }}"
    "{% for document in documents %}{{ document | tojson }}{{ '\\n' }}{% endfor %}"
    "{{ '</documents><|im_end|>\\n' }}{% endif %}"
) + CHATML.replace(
    "{% generation %}{{ m['content'] + '<|im_end|>' }}",
    "{% generation %}{% if m['reasoning_content'] %}"
    "{{ '<think>\\n' + m['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m['content'] or '' }}{% for call in m['tool_calls'] or [] %}{{ '<tool_call>\\n' }}"
    "{{ {'name': call['function']['name'], 'arguments': call['function']['arguments']} | tojson }}"
    "{{ '\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>' }}",
)
# Unicode noncharacters serve as marks while a template runs, and are removed afterwards.
MARKS = re.compile("[\ufdd0-\ufdd4]")
_STAND_IN = "\ufdd0"  # for a reply, to see where the template puts it
_TYPED = "\ufdd1"  # inside a special token that is part of a message, and so stays text
_USER: Message = {"role": "user", "content": "a"}
_REPLY: Message = {"role": "assistant", "content": _STAND_IN}

Span = tuple[int, int]


class RefusedConversation(InputError):
    """The template raised an error, which may be the fault of one conversation."""


def with_chatml(tokenizer: Tokenizer) -> Tokenizer:
    """Give the tokenizer ChatML and its two markers, unless it has a template of its own."""
    if tokenizer.settings.chat_template:
        return tokenizer
    backend = tokenizer.new_backend(False)
    backend.add_special_tokens(list(CHATML_MARKERS))
    named = tokenizer.settings.named | {"eos_token": CHATML_MARKERS[1]}
    return Tokenizer(backend.to_str(), tokenizer.settings).with_settings(
        chat_template=CHATML, named=named
    )


def for_chat_training(tokenizer: Tokenizer) -> Tokenizer:
    """Add tools to ChatML, and make generation stop at the token that ends a reply in training."""
    if tokenizer.settings.chat_template == CHATML:
        tokenizer = tokenizer.with_settings(chat_template=CHATML_WITH_TOOLS)
    marker = tokenizer.backend.token_to_id(end_marker(tokenizer))
    if marker is None or marker == tokenizer.stop_ids[0]:
        return tokenizer
    stops = list(dict.fromkeys([marker, *tokenizer.stop_ids]))
    generation = tokenizer.settings.generation | {"eos_token_id": stops}
    return tokenizer.with_settings(generation=generation)


def run_template(tokenizer: Tokenizer, variables: dict[str, Any], is_training: bool) -> str:
    """Run the tokenizer's chat template on these variables."""
    source = tokenizer.settings.chat_template or CHATML
    try:
        return sandbox.render(source, tokenizer.named_tokens | variables, is_training)
    except sandbox.TemplateFailure as error:
        raise RefusedConversation(f"The model's chat template fails: {error}") from error
    except sandbox.OverLimit as error:
        raise InputError(
            f"The model's chat template {error}, which is the limit. Fix or remove it, in the "
            "model's chat_template.jinja or tokenizer_config.json."
        ) from error


def _rendered(
    tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool = False, /, **variables: Any
) -> str:
    """Return the conversation as the template writes it, with the marks still in it."""
    given = {"messages": messages, "add_generation_prompt": prompting}
    defaults = {"tools": None, "documents": None}  # as transformers defines them
    return run_template(tokenizer, defaults | variables | given, is_training=not prompting)


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool = False) -> str:
    """Return the conversation as text. With `prompting`, it ends by opening the next reply."""
    variables = messages.variables if isinstance(messages, Conversation) else {}
    return MARKS.sub("", _rendered(tokenizer, messages, prompting, **variables))


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    prompting: bool = False,
    max_tokens: int | None = None,
) -> tuple[list[int], list[bool]]:
    """Return the ids, and for each whether it is scored. Special tokens in a message stay text.

    With `max_tokens`, the search for replies ends at the first that begins beyond so many tokens.
    """
    variables = messages.variables if isinstance(messages, Conversation) else {}
    messages, variables = _escaped([list(messages), variables], _typed_tokens(tokenizer))
    if "tool_calls" not in (tokenizer.settings.chat_template or ""):
        for message in messages:  # scoring a call that is not written would teach empty replies
            if "tool_calls" in message and not message["content"]:
                message["weight"] = 0
    marked = _rendered(tokenizer, messages, prompting, **variables)
    marks = [found.start() for found in MARKS.finditer(marked)]
    text = MARKS.sub("", marked)
    encoding = tokenizer.prompt_backend.encode(text, add_special_tokens=False)

    spans = [block.span() for block in re.finditer(f"(?s){GENERATION}.*?{END_GENERATION}", marked)]
    if not spans or any(message.get("weight") == 0 for message in messages):
        replies = []
        last = len(marked)
        if max_tokens and max_tokens < len(encoding):
            last = encoding.offsets[max_tokens][1] + len(marks)
        for start, stop in _scored_replies(tokenizer, messages, prompting, variables, marked):
            replies.append((start, stop))
            if start > last:
                break
        blocks = [
            (a, b) for a, b in spans if any(a < stop and start < b for start, stop in replies)
        ]
        spans = blocks if spans else replies

    def unmarked(at: int) -> int:
        return at - bisect.bisect_left(marks, at)

    typed = [(unmarked(at), unmarked(at) + 1) for at in marks if marked[at] == _TYPED]
    scored = [(unmarked(start), unmarked(stop)) for start, stop in spans]
    return tokens_and_mask(tokenizer, text, encoding, typed, scored)


def tokens_and_mask(
    tokenizer: Tokenizer, text: str, encoding: Any, typed: list[Span], scored: list[Span]
) -> tuple[list[int], list[bool]]:
    """Return the ids, and for each whether it overlaps a `scored` span of the text.

    A special token that overlaps a `typed` span was part of a message, so it is spelled out.
    """
    in_typed = bytearray(len(text) + 1)
    in_scored = bytearray(len(text) + 1)
    for flags, spans in ((in_typed, typed), (in_scored, scored)):
        for start, stop in spans:
            flags[start:stop] = b"\1" * (stop - start)
    special = {} if tokenizer.settings.reads_special else tokenizer.special_tokens
    ids: list[int] = []
    mask: list[bool] = []
    for number, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        is_text = number in special and 1 in in_typed[start:stop]
        own = tokenizer.plain_ids(text[start:stop]) if is_text else [number]
        ids += own
        mask += [1 in in_scored[start : max(stop, start + 1)]] * len(own)
    return ids, mask


def _scored_replies(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    prompting: bool,
    variables: dict[str, Any],
    text: str,
) -> Iterator[Span]:
    """Yield the spans of `text` that the model must write, from generation prompt to end marker.

    Templates move thoughts and add tool calls, so a reply cannot be found by its content. It is
    the part that changes when the conversation is rendered with a stand-in for that reply.
    """
    opening = _generation_prompt(tokenizer)
    marker = end_marker(tokenizer)
    stop = 0
    for index in (i for i, message in enumerate(messages) if is_scored(message)):
        other = [*messages[:index], _REPLY, *messages[index + 1 :]]
        rendered = _rendered(tokenizer, other, prompting, **variables)
        before, found, after = rendered.partition(_STAND_IN)
        if not found:
            continue
        start = _shared_start(before, text)
        if opening and opening in before:
            opened = len(text) - len(text.split(opening, before.count(opening))[-1])
            start = opened if opened > stop else start
        stop = max(start, len(text) - _shared_start(after[::-1], text[::-1]))
        ending = _ending(tokenizer).match(text, stop)
        if ending:
            stop = ending.end()
        if marker and marker in text[start:stop]:
            stop = text.index(marker, start) + len(marker)
        yield start, stop


def _shared_start(part: str, text: str) -> int:
    """Return how many characters both strings begin with."""
    return bisect.bisect(range(len(part)), False, key=lambda n: not text.startswith(part[: n + 1]))


@functools.lru_cache(maxsize=4)
def _generation_prompt(tokenizer: Tokenizer) -> str:
    """Return what the template adds to open a reply."""
    plain, prompt = (render_chat(tokenizer, [_USER], prompting) for prompting in (False, True))
    return prompt[_shared_start(plain, prompt) :]


@functools.lru_cache(maxsize=4)
def end_marker(tokenizer: Tokenizer) -> str:
    """Return the token that the template writes after a reply, or "" if it writes none."""
    after = _rendered(tokenizer, [_USER, _REPLY]).partition(_STAND_IN)[2]
    ending = _ending(tokenizer).match(MARKS.sub("", after))
    return ending[0].strip() if ending else ""


@functools.lru_cache(maxsize=4)
def _ending(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Return a pattern for what can end a reply: an added token, or else a line end."""
    added = (token.content for token in tokenizer.backend.get_added_tokens_decoder().values())
    longest_first = sorted(filter(str.strip, added), key=len, reverse=True)
    return re.compile(rf"\s*?(?:{'|'.join(map(re.escape, longest_first))})|\n")


@functools.lru_cache(maxsize=4)
def _typed_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Return a pattern for the special tokens that stay text when they stand in a message.

    Templates look for the tags around thoughts, so those keep their meaning.
    """
    tokens = set(tokenizer.special_tokens.values()) - {"<think>", "</think>"}
    if tokenizer.settings.reads_special or not tokens:
        return re.compile("(?!)")
    return re.compile("|".join(map(re.escape, sorted(tokens))))


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """Return a copy of a JSON value, with a mark inside each of these tokens."""
    if isinstance(value, str):
        return tokens.sub(lambda found: found[0][0] + _TYPED + found[0][1:], MARKS.sub("", value))
    if isinstance(value, dict):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    return [_escaped(item, tokens) for item in value] if isinstance(value, list) else value
