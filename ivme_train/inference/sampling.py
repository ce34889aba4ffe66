"""Generates text, one token at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tokenizers.decoders import DecodeStream
from torch import Tensor

from ivme_train.config.checks import Count, Index, NonNegative, Share, check, field_types
from ivme_train.data.read.corpus import clean
from ivme_train.data.tokenize.tokenizer import UNUSED_PREFIX, Tokenizer
from ivme_train.errors import InputError, IvmeError
from ivme_train.model.cache import Cache
from ivme_train.model.transformer import Transformer


@dataclass(frozen=True)
class Sampling:
    length: Count
    temperature: NonNegative = 0.8
    top_k: Index = 0
    top_p: Share = 0.95
    seed: Index | None = None

    def __post_init__(self) -> None:
        for name, kind in field_types(Sampling).items():
            check(kind, getattr(self, name), f"--{name.replace('_', '-')}")


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = ((ranked - ranked[0]) / sampling.temperature).softmax(-1)
    probabilities[probabilities.cumsum(-1) - probabilities >= sampling.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


@torch.no_grad()
def generate(
    model: Transformer, prompt: list[int], sampling: Sampling, allowed: Tensor, cached: bool = True
) -> Iterator[int]:
    """Each new token. When the context is full, its older half is dropped."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    context = model.config.context
    window = prompt[-context:]
    cache = Cache()
    for _ in range(sampling.length):
        if len(window) > context:
            window, cache = window[-max(1, context // 2) :], Cache()
        if not cached:
            cache = Cache()
        unseen = torch.tensor([window[cache.length :]], device=model.head.device)
        last = model.residual(unseen, model.head.dtype, cache=cache)[0, -1]
        logits = F.linear(model.norm(last), model.head).cpu()
        if not logits.isfinite().all():
            raise IvmeError("The model's output is not finite: its run has diverged.")
        window.append(choose(logits.masked_fill(~allowed, -torch.inf), sampling, generator))
        yield window[-1]


def checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(
            "The prompt is not valid text in this locale. Use a UTF-8 locale."
        ) from None
    return clean(text)


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.prompt_backend.encode(checked(text), add_special_tokens=False).ids)


def stream_text(
    model: Transformer, tokenizer: Tokenizer, prompt: str, sampling: Sampling
) -> Iterator[str]:
    """The continuation, up to the end of the document. An empty prompt starts a document."""
    ids = tokenizer.begin_ids + encode(tokenizer, prompt)
    return stream_ids(model, tokenizer, ids or [tokenizer.end_id], sampling, starts_text=not prompt)


def stream_ids(
    model: Transformer, tokenizer: Tokenizer, ids: list[int], sampling: Sampling, starts_text: bool
) -> Iterator[str]:
    backend, allowed = tokenizer.backend, torch.zeros(model.config.vocab_size, dtype=torch.bool)
    allowed[[i for t, i in backend.get_vocab().items() if not t.startswith(UNUSED_PREFIX)]] = True
    # A token's text can depend on the one before, and a character can span several tokens.
    stream = DecodeStream(
        None if starts_text else tokenizer.plain_ids("."), skip_special_tokens=False
    )
    stops, waiting = tokenizer.stop_ids, False
    for token in generate(model, ids, sampling, allowed):
        if token in stops:
            break
        try:
            text = stream.step(backend, token)
        except Exception:  # a stray byte has spoilt a character that was shown already
            stream = DecodeStream([*tokenizer.plain_ids("."), token], skip_special_tokens=False)
            text = "\N{REPLACEMENT CHARACTER}" + backend.decode([token])
        waiting = text is None
        if text:
            yield text
    if waiting:
        yield "\N{REPLACEMENT CHARACTER}"
