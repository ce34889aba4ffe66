"""Generates text, one token at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from ivme_train.config.checks import (
    Count,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Share,
    check,
    field_types,
)
from ivme_train.data.read.corpus import clean
from ivme_train.data.tokenize.tokenizer import UNUSED_PREFIX, Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.hf.adapter import TransformersModel
from ivme_train.model.cache import Cache
from ivme_train.model.protocol import Model
from ivme_train.model.transformer import Transformer


@dataclass(frozen=True)
class Sampling:
    """How to draw tokens. A temperature of 0 is greedy, and a top_k of 0 sets no limit."""

    length: Count = 200
    temperature: NonNegative = 0.8
    top_k: Index = 0
    top_p: Share = 0.95
    seed: Index | None = None
    min_p: Fraction = 0.0
    repetition_penalty: Positive = 1.0

    def __post_init__(self) -> None:
        for name, kind in field_types(Sampling).items():
            check(kind, getattr(self, name), f"--{name.replace('_', '-')}")


def penalized(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Return the logits with the repetition penalty of transformers (arXiv:1909.05858).

    `seen` marks the tokens of the prompt and of the text so far. The penalty divides their positive
    logits and multiplies their negative ones.
    """
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Draw the next token from its logits, [V]."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = ((ranked - ranked[0]) / sampling.temperature).softmax(-1)
    probabilities[probabilities.cumsum(-1) - probabilities >= sampling.top_p] = 0
    probabilities[probabilities < sampling.min_p * probabilities[0]] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


class Decoder:
    """Gives the next token's logits for a window that grows. It caches what the model allows."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache = Cache()
        self._past: Any = None  # The cache of a model from transformers.

    def __call__(self, window: list[int]) -> Tensor:
        model, cache = self._model, self._cache
        unseen = torch.tensor([window[cache.length :]], device=model.head.device)
        if isinstance(model, Transformer):
            return model.logits(model.hidden_states(unseen, cache=cache)[0, -1])
        if not isinstance(model, TransformersModel):
            return model.logits(model.hidden_states(unseen)[0, -1])
        logits, self._past = model.next_logits(unseen, self._past)
        cache.length = 0 if self._past is None else len(window)
        return logits


@torch.no_grad()
def generate(
    model: Model, prompt: list[int], sampling: Sampling, allowed: Tensor, cached: bool = True
) -> Iterator[int]:
    """Yield new tokens from among the `allowed` ones. A full context drops its older half."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    context = model.config.context
    window = prompt[-context:]
    decoder = Decoder(model)
    seen = torch.zeros_like(allowed)
    seen[prompt] = True
    for _ in range(sampling.length):
        if len(window) > context:
            window = window[-max(1, context // 2) :]
            decoder = Decoder(model)
        logits = (decoder if cached else Decoder(model))(window).cpu()
        if not logits.isfinite().all():
            raise IvmeError("The model's output is not finite: its run has diverged.")
        logits = penalized(logits.double(), seen, sampling.repetition_penalty)
        window.append(choose(logits.masked_fill(~allowed, -torch.inf), sampling, generator))
        seen[window[-1]] = True
        yield window[-1]


def checked(text: str) -> str:
    """Return a user's prompt, cleaned as training text is. Refuse one that is not Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            "The prompt is not valid text in this locale. Use a UTF-8 locale."
        ) from None
    return clean(text)


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return a prompt's ids, with no special token added."""
    return list(tokenizer.prompt_backend.encode(checked(text), add_special_tokens=False).ids)


def stream_text(
    model: Model, tokenizer: Tokenizer, prompt: str, sampling: Sampling
) -> Iterator[str]:
    """Yield the continuation in parts, until its document ends. An empty prompt starts one."""
    ids = tokenizer.begin_ids + encode(tokenizer, prompt)
    return stream_ids(model, tokenizer, ids or [tokenizer.end_id], sampling, starts_text=not prompt)


def stream_ids(
    model: Model, tokenizer: Tokenizer, ids: list[int], sampling: Sampling, starts_text: bool
) -> Iterator[str]:
    """Yield the text that continues `ids` in parts. With `starts_text`, it begins a text."""
    backend = tokenizer.backend
    allowed = torch.zeros(model.config.vocab_size, dtype=torch.bool)
    allowed[[i for t, i in backend.get_vocab().items() if not t.startswith(UNUSED_PREFIX)]] = True
    # A token's text can depend on the one before, and a character can span several tokens.
    stream = DecodeStream(
        None if starts_text else tokenizer.plain_ids("."), skip_special_tokens=False
    )
    stops = tokenizer.stop_ids
    waiting = False  # for the rest of a character
    for token in generate(model, ids, sampling, allowed):
        if token in stops:
            break
        try:
            text = stream.step(backend, token)
        except Exception:  # A stray byte has spoilt a character that was already shown.
            stream = DecodeStream([*tokenizer.plain_ids("."), token], skip_special_tokens=False)
            text = "\N{REPLACEMENT CHARACTER}" + backend.decode([token])
        waiting = text is None
        if text:
            yield text
    if waiting:
        yield "\N{REPLACEMENT CHARACTER}"
