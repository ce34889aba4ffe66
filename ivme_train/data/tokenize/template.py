"""Turns a conversation into tokens by the model's chat template, and finds the scored ones."""

from __future__ import annotations

import bisect
import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ivme_train.data.read.conversations import Conversation, Message, is_scored
from ivme_train.data.tokenize import sandbox
from ivme_train.data.tokenize.replies import RefusedConversation, ReplyFinder, Span, stand_in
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
_TYPED = "\ufdd1"  # inside a special token that is part of a message, and so stays text
_GENERATED = re.compile(f"{GENERATION}.*?{END_GENERATION}", re.DOTALL)
_TRIES = 10  # A field that so many conversations do not show is taken to be unused.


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


def end_marker(tokenizer: Tokenizer) -> str:
    """Return the token that the template writes after a reply, or "" if it writes none."""
    return _finder(tokenizer).end_marker


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool = False) -> str:
    """Return the conversation as text. With `prompting`, it ends by opening the next reply."""
    taken = _as_template_takes(tokenizer, messages)
    return MARKS.sub("", _run_template(tokenizer, taken, prompting, **_variables(messages)))


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    prompting: bool = False,
) -> tuple[list[int], list[bool]]:
    """Return the ids, and for each whether it is scored. Special tokens in a message stay text."""
    typed_tokens = _typed_tokens(tokenizer)
    variables = _escaped(_variables(messages), typed_tokens)
    messages = _as_template_takes(tokenizer, _escaped(list(messages), typed_tokens))

    def render(some: Sequence[Message]) -> str:
        return _run_template(tokenizer, some, prompting, **variables)

    try:
        marked = render(messages)
    except RefusedConversation as error:
        uses_tools = any(message["role"] == "tool" for message in messages)
        if uses_tools and "tool_calls" not in (tokenizer.settings.chat_template or CHATML):
            raise RefusedConversation(
                f"This conversation uses tools, and the template writes no tool calls. {error}"
            ) from error
        raise
    spans = [block.span() for block in _GENERATED.finditer(marked)]
    if not spans:
        spans = _finder(tokenizer).spans(messages, marked, render)
    elif not all(is_scored(message) for message in messages if message["role"] == "assistant"):
        spans = _overlapping(spans, _finder(tokenizer).spans(messages, marked, render))

    marks = [found.start() for found in MARKS.finditer(marked)]

    def unmarked(position: int) -> int:
        return position - bisect.bisect_left(marks, position)

    typed = [(unmarked(at), unmarked(at) + 1) for at in marks if marked[at] == _TYPED]
    scored = [(unmarked(start), unmarked(stop)) for start, stop in spans]
    return _tokens_and_mask(tokenizer, MARKS.sub("", marked), typed, scored)


class UnusedFields:
    """Finds what a template leaves out of conversations, by changing it and rendering again."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._used: set[str] = set()
        self._tries: Counter[str] = Counter()

    def see(self, conversation: Conversation) -> None:
        """Try each part of a conversation that is not yet known to be used or unused."""
        parts = set(conversation.variables)
        for number, message in enumerate(conversation):
            parts |= {_part(number, message, field) for field in message if field != "role"}
        for part in parts - self._used - {"weight", "loss_weight", "assistant messages"}:
            if self._tries[part] < _TRIES:
                self._tries[part] += 1
                if self._is_used(part, conversation):
                    self._used.add(part)

    def names(self) -> list[str]:
        """Return the parts that no rendering showed, such as "the system prompt" or "tools"."""
        unused = self._tries.keys() - self._used - {"id", "tool_call_id"}  # which teach nothing
        return sorted(unused, key=lambda name: (name != "the system prompt", name))

    def _is_used(self, part: str, conversation: Conversation) -> bool:
        changed = Conversation.from_json(conversation.to_json())
        if isinstance(changed.variables.get(part), bool):  # a switch, which may be at its default
            changed.variables[part] = not changed.variables[part]
        else:
            changed.variables.pop(part, None)
        for number, message in enumerate(changed):
            for field in [field for field in message if _part(number, message, field) == part]:
                if field == "content":
                    message[field] += stand_in(number)
                else:
                    del message[field]
        try:
            return render_chat(self._tokenizer, changed) != render_chat(
                self._tokenizer, conversation
            )
        except RefusedConversation:
            return True


def _part(number: int, message: Message, field: str) -> str:
    """Return the name by which a message's field is reported."""
    if field != "content":
        return field
    if message["role"] == "system":
        return "later system messages" if number else "the system prompt"
    return f"{message['role']} messages"


def _variables(messages: Sequence[Message]) -> dict[str, Any]:
    return messages.variables if isinstance(messages, Conversation) else {}


def _run_template(
    tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool, /, **variables: Any
) -> str:
    """Return the conversation as the template writes it, with the marks still in it."""
    if _takes_only_parts(tokenizer):
        messages = [_with_parts(message) for message in messages]
    return _run_in_sandbox(tokenizer, messages, prompting, variables)


@functools.lru_cache(maxsize=4)
def _takes_only_parts(tokenizer: Tokenizer) -> bool:
    """Return whether the template, as those of vision models do, wants content as a list."""

    def shows(message: Message) -> bool:
        try:
            return stand_in(0) in _run_in_sandbox(tokenizer, [message], False, {})
        except RefusedConversation:
            return False

    message = {"role": "user", "content": stand_in(0)}
    return not shows(message) and shows(_with_parts(message))


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _run_in_sandbox(
    tokenizer: Tokenizer, messages: Sequence[Message], prompting: bool, variables: dict[str, Any]
) -> str:
    defaults = {"tools": None, "documents": None}  # as transformers defines them
    given = {"messages": messages, "add_generation_prompt": prompting}
    everything = tokenizer.named_tokens | defaults | variables | given
    source = tokenizer.settings.chat_template or CHATML
    try:
        return sandbox.render(source, everything, is_training=not prompting)
    except sandbox.TemplateFailure as error:
        raise RefusedConversation(f"The model's chat template fails: {error}") from error
    except sandbox.OverLimit as error:
        raise InputError(
            f"The model's chat template {error}, which is the limit. Fix or remove it, in the "
            "model's chat_template.jinja or tokenizer_config.json."
        ) from error


@functools.lru_cache(maxsize=4)
def _finder(tokenizer: Tokenizer) -> ReplyFinder:
    def render(messages: Sequence[Message], prompting: bool, **variables: Any) -> str:
        return MARKS.sub("", _run_template(tokenizer, messages, prompting, **variables))

    added = tokenizer.backend.get_added_tokens_decoder().values()
    return ReplyFinder(render, [token.content for token in added])


def _as_template_takes(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """Return the messages with their tool calls in the form that the template writes out."""

    def with_calls(message: Message) -> Message:
        style = _finder(tokenizer).call_style
        if style:
            return style.apply(message)
        # Scoring a call that is not written would teach the model to give empty replies.
        return message if message["content"] else message | {"weight": 0}

    return [with_calls(message) if message.get("tool_calls") else message for message in messages]


def _overlapping(blocks: list[Span], replies: list[Span]) -> list[Span]:
    """Return the blocks that overlap a reply. Both lists are in order."""
    stops = [stop for _, stop in replies]

    def overlaps(block: Span) -> bool:
        index = bisect.bisect_right(stops, block[0])
        return index < len(replies) and replies[index][0] < block[1]

    return list(filter(overlaps, blocks))


def _tokens_and_mask(
    tokenizer: Tokenizer, text: str, typed: list[Span], scored: list[Span]
) -> tuple[list[int], list[bool]]:
    """Return the ids, and for each whether it overlaps a `scored` span of the text.

    A special token that overlaps a `typed` span was part of a message, so it is spelled out.
    """
    encoding = tokenizer.prompt_backend.encode(text, add_special_tokens=False)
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
