"""model=auto: the shape, batch and regularisation that suit a length, a text and a machine.

One dial, the width, sets the whole shape. docs/sizing.md has the runs behind each constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ivme_train.config.run import Config, RunSpec
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.model.size import body_matrices
from ivme_train.planning.lengths import expected_steps
from ivme_train.planning.sources import Sources

WIDTHS = (*range(32, 256, 32), *range(256, 1025, 64))
REFERENCE_WIDTH, REFERENCE_TOKENS, REFERENCE_BATCH = 128, 2e6, 2048  # where the recipes are tuned
GPU_BATCH = 16384  # tokens, below which a GPU mostly waits
# The best tokens for each parameter of the body, at the reference and for large models.
TOKENS_PER_PARAMETER, MOST_TOKENS_PER_PARAMETER, GROWTH = 8.0, 12.0, 0.1
MOST_EPOCHS = 20
REPEATS_WORTH = 8  # all repeats of a text together teach as much as this many times the text
TABLE_EPOCHS = 2  # beyond which n-gram tables memorise the text


@dataclass(frozen=True)
class Text:
    """One source of a mixture, or the only text."""

    size: float  # in bytes, or in tokens
    share: float  # of the training tokens


def sized(config: Config, sources: Sources, listener: Listener) -> Config:
    if config.init_from:
        raise InputError("model=auto has no effect: init_from decides the model. Remove it.")
    texts = _texts(config, sources, listener)
    given_size = sources.tokenizer(config.tokenizer.name).size if config.tokenizer.name else None
    candidates = list(_candidates(config, texts, given_size))
    if not candidates:
        raise InputError("model=auto finds no width that suits these heads. Set model.width too.")
    shaped, tokens, texts = min(candidates, key=lambda found: _misfit(*found))
    chosen = _with_open(shaped, _for_length(shaped, tokens, texts))
    listener.notice(
        "model=auto chose " + " ".join(f"{key}={chosen.flat[key]}" for key in config.auto or ())
    )
    return Config.of(chosen, auto=None)


def as_sized_before(config: Config, saved: RunSpec) -> Config:
    """The machine may differ now, so a run that has been sized keeps its size."""
    return Config.of(_with_open(config, saved.flat), auto=None)


def shape_of_width(width: int, text_bytes: float) -> dict[str, int]:
    """A small text cannot teach a large vocabulary."""
    return {
        "model.width": width,
        "model.layers": max(2, round(width / 64)),
        "model.heads": max(1, width // (32 if width < 256 else 64)),
        "model.ffn": 3 * width,
        "model.vocab_size": max(
            512, _power_of_two(min(32 * max(width, 128), 0.9 * math.sqrt(text_bytes)))
        ),
        "model.context": min(max(256, _power_of_two(width)), _power_of_two(text_bytes / 128 + 8)),
    }


def _texts(config: Config, sources: Sources, listener: Listener) -> list[Text]:
    """The sources that training draws from, in bytes. Shares are averaged over the whole run."""
    parts = config.data.parts()
    sizes = {name: max(1, sources.text_bytes(part, listener)) for name, part in parts.items()}
    shares = dict.fromkeys(parts, 0.0)
    unweighted = sum(sizes[n] for n, weight in config.data.weights(False).items() if not weight)
    for decaying, duration in ((False, 1 - config.decay_frac), (True, config.decay_frac)):
        given = config.data.weights(decaying)
        weights = {name: weight or sizes[name] / unweighted for name, weight in given.items()}
        for name, weight in weights.items():
            shares[name] += duration * weight / sum(weights.values())
    return [Text(sizes[name], share) for name, share in shares.items() if share]


def _candidates(
    config: Config, texts: list[Text], given_size: int | None
) -> Iterator[tuple[Config, float, list[Text]]]:
    """Each shape, the tokens that it would train on, and the texts in its tokens."""
    text_bytes = sum(text.size for text in texts)
    for width in WIDTHS if "model.width" in (config.auto or ()) else [config.model.width]:
        shape = shape_of_width(width, text_bytes)
        shape["model.context"] = max(shape["model.context"], config.seq_len or 0)
        shape["model.layers"] = max(shape["model.layers"], len(config.model.pattern))
        try:
            shaped = _with_open(config, shape)
        except InputError:  # the user's heads do not divide this width
            continue
        if given_size:
            shaped = shaped.changed({"model.vocab_size": given_size})
        # A fit to BPEs on English prose. Bytes alone give 1.
        token_bytes = min(4.4, max(1, 0.6 * math.log2(shaped.model.vocab_size) - 3.6))
        in_tokens = [Text(text.size / token_bytes, text.share) for text in texts]
        # The cap on epochs ends a run in minutes at the source that is repeated most.
        limiting = min if config.minutes else max
        epoch_tokens = limiting(text.size / text.share for text in in_tokens)
        window = shaped.seq_len or shaped.model.context
        for _ in range(2):  # the batch follows from the tokens, and may change them
            steps = expected_steps(shaped, {"train_tokens": text_bytes / token_bytes}.copy)
            tokens = min(steps * shaped.batch_size * window, MOST_EPOCHS * epoch_tokens)
            if not config.steps:
                shaped = _with_open(shaped, {"batch_size": _batch(shaped, tokens) // window or 1})
        yield shaped, tokens, in_tokens


def _fresh_tokens(tokens: float, text_tokens: float) -> float:
    """As many new tokens as would teach the same. Repeats fade as in arXiv:2305.16264."""
    if (repeats := tokens / text_tokens - 1) <= 0:
        return tokens
    return text_tokens * (1 + REPEATS_WORTH * -math.expm1(-repeats / REPEATS_WORTH))


def _misfit(shaped: Config, tokens: float, texts: list[Text]) -> float:
    tokens = sum(_fresh_tokens(tokens * text.share, text.size) for text in texts)
    best = TOKENS_PER_PARAMETER * (tokens / REFERENCE_TOKENS) ** GROWTH
    return abs(
        math.log(tokens / body_matrices(shaped.model) / min(best, MOST_TOKENS_PER_PARAMETER))
    )


def _batch(config: Config, tokens: float) -> int:
    """In tokens. The exponent is nanochat's."""
    least = REFERENCE_BATCH if config.device == "cpu" else min(GPU_BATCH, tokens / 500)
    return _power_of_two(max(least, REFERENCE_BATCH * (tokens / REFERENCE_TOKENS) ** 0.383))


def _for_length(config: Config, tokens: float, texts: list[Text]) -> dict[str, Any]:
    """The recipe's own rates and decay are those of the reference."""
    each = [tokens * text.share / text.size for text in texts]
    # How often a typical token is repeated, so that one small source does not decide for all.
    epochs = math.prod(own**text.share for own, text in zip(each, texts, strict=True))
    narrowness, optim = REFERENCE_WIDTH / max(config.model.width, REFERENCE_WIDTH), config.optim
    lr = config.lr * (narrowness if optim.main == "adamw" else 1)
    # 0 up to two epochs, and 1 at the most.
    repeated = min(1, math.log(max(1, epochs / 2), MOST_EPOCHS / 2))
    # Decay that suits a short run would hold a long one back. On a repeated text it should make
    # the weights forget within about an epoch.
    decay = max(0.1, min(1, (REFERENCE_TOKENS / tokens) ** 0.5))
    epoch_steps = tokens / epochs / config.batch_size / (config.seq_len or config.model.context)
    forgetting = repeated * min(1, 1 / (lr * epoch_steps))
    values = {
        "lr": lr,
        "adamw_lr": config.adamw_lr and config.adamw_lr * narrowness**0.5,
        "optim.muon.weight_decay": max(optim.muon.weight_decay * decay, forgetting),
        "optim.adamw.weight_decay": max(optim.adamw.weight_decay * decay, 0.4 * forgetting),
        "model.dropout": 0.13 * repeated,
    }
    scores_most = config.model.vocab_size <= 1024 or config.device != "cpu"
    return {key: value and float(f"{value:.2g}") for key, value in values.items()} | {
        "data.shift_windows": max(each) > 1,
        "model.ngrams": config.model.ngrams if epochs < TABLE_EPOCHS else 1,
        "softmax_samples": None if scores_most else config.softmax_samples,
        "most_epochs": MOST_EPOCHS if config.minutes else None,
    }


def _with_open(config: Config, values: dict[str, Any]) -> Config:
    """What the user has set stays."""
    return config.changed({key: values[key] for key in config.auto or () if key in values})


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))
