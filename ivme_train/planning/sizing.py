"""model=auto: the shape, batch and regularisation that suit a length, a text and a machine.

The width sets the whole shape. docs/sizing.md has the runs behind each constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ivme_train.config.run import Config, RunSpec
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.planning.lengths import MANY_EPOCHS, bytes_per_token, exact_steps, steps_in_minutes
from ivme_train.planning.sources import Sources
from ivme_train.runs.history import mean_shares
from ivme_train.runtime.machine import Machine

WIDTHS = (*range(32, 256, 32), *range(256, 1025, 64))
REFERENCE_WIDTH, REFERENCE_TOKENS, REFERENCE_BATCH = 128, 2e6, 2048  # where the recipes are tuned
GPU_BATCH = 65536  # tokens for each device, which keep a large GPU busy
FEWEST_GPU_STEPS = 500  # a shorter run gets a smaller batch instead
MOST_RATE_GROWTH = 2.0  # with the batch, because the best rate levels off
# The best tokens for each parameter of the body, at the reference and for large models.
TOKENS_PER_PARAMETER, MOST_TOKENS_PER_PARAMETER, GROWTH = 8.0, 12.0, 0.1
# A model that starts from counts needs fewer, until a long run has worn that lead away.
QUICK_TOKENS_PER_PARAMETER, QUICK_GROWTH = 4.0, 0.25
# Soft targets are left out of a run that is this many times as long as counts.fade_tokens.
MOST_FADES = 100
MOST_EPOCHS = 20
REPEATS_WORTH = 8  # all repeats of a text together teach as much as this many times the text
SHORTEST_TIMESCALE = 50  # steps, in which weight decay makes the embedding and the head forget
TABLE_EPOCHS = 2  # beyond which n-gram tables memorise the text


class Text(NamedTuple):
    """One source of a mixture, or the only text."""

    size: float  # in bytes, or in tokens
    share: float  # of the training tokens


class Plan(NamedTuple):
    config: Config
    tokens: float  # that it would train on
    texts: list[Text]  # in its own tokens


def sized(config: Config, sources: Sources, listener: Listener, machine: Machine) -> Config:
    if config.init_from:
        raise InputError("model=auto has no effect: init_from decides the model. Remove it.")
    texts = _texts(config, sources, listener)
    given_size = sources.tokenizer(config.tokenizer.name).size if config.tokenizer.name else None
    shapes = list(_shapes(config, sum(text.size for text in texts), given_size))
    if not shapes:
        raise InputError("model=auto finds no width that suits these heads. Set model.width too.")
    shaped, tokens, texts = _best_fit(shapes, lambda shape: _planned(shape, texts, machine))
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
        "model.context": _context(max(256, width), text_bytes),
    }


def _quick_shape(width: int, text_bytes: float) -> dict[str, int]:
    """The induction head needs a wide head, and gains by a longer context.

    Counts teach a large vocabulary at once, as long as the text uses each token a few dozen times.
    """
    heads = max(count for count in range(1, max(1, width // 64) + 1) if width % (2 * count) == 0)
    return {
        "model.heads": heads,
        "model.ffn": 2 * width,
        "model.vocab_size": max(512, _power_of_two(min(32 * max(width, 512), text_bytes / 300))),
        "model.context": _context(max(512, width), text_bytes),
    }


def _context(tokens: int, text_bytes: float) -> int:
    """A small text must still make a few dozen windows."""
    return _power_of_two(min(tokens, text_bytes / 128 + 8))


def _texts(config: Config, sources: Sources, listener: Listener) -> list[Text]:
    """The sources that training draws from, in bytes. Shares are averaged over the whole run."""
    parts = config.data.parts()
    sizes = {name: max(1.0, sources.text_bytes(part, listener)) for name, part in parts.items()}
    shares = mean_shares(config, sizes)
    return [Text(sizes[name], share) for name, share in shares.items() if share]


def _shapes(config: Config, text_bytes: float, given_size: int | None) -> Iterator[Config]:
    """From the narrowest to the widest."""
    for width in WIDTHS if "model.width" in (config.auto or ()) else [config.model.width]:
        shape = shape_of_width(width, text_bytes)
        if config.counts.init:
            shape |= _quick_shape(width, text_bytes)
        shape["model.context"] = max(shape["model.context"], config.seq_len or 0)
        shape["model.layers"] = max(shape["model.layers"], len(config.model.pattern))
        try:
            shaped = _with_open(config, shape)
        except InputError:  # the user's heads do not divide this width
            continue
        yield shaped.changed({"model.vocab_size": given_size}) if given_size else shaped


def _planned(shaped: Config, texts: list[Text], machine: Machine) -> Plan:
    token_bytes = bytes_per_token(shaped.model.vocab_size)
    texts = [Text(text.size / token_bytes, text.share) for text in texts]
    # The cap on epochs ends a run in minutes at the source that is repeated most.
    limiting = min if shaped.minutes else max
    epoch_tokens = limiting(text.size / text.share for text in texts)
    for _ in range(2):  # the batch follows from the tokens, and may change them
        if shaped.minutes:
            steps = steps_in_minutes(shaped, machine)
        else:
            steps = exact_steps(shaped, lambda: sum(text.size for text in texts))
        tokens = min(steps * shaped.step_tokens, (shaped.most_epochs or MOST_EPOCHS) * epoch_tokens)
        if not shaped.steps:
            batch = _batch(shaped, tokens, machine.devices)
            shaped = _with_open(shaped, {"batch_size": batch // shaped.sequence_length or 1})
    return Plan(shaped, tokens, texts)


def _best_fit(shapes: list[Config], plan: Callable[[Config], Plan]) -> Plan:
    """The surplus falls with the width. Counting a model's FLOPs is slow, so few are tried."""
    tried: dict[int, tuple[float, Plan]] = {}
    low, high, width = 0, len(shapes) - 1, float(REFERENCE_WIDTH)
    while low <= high:
        index = min(range(low, high + 1), key=lambda i: abs(shapes[i].model.width - width))
        surplus = _surplus(*(planned := plan(shapes[index])))
        tried[index] = abs(surplus), planned
        low, high = (index + 1, high) if surplus > 0 else (low, index - 1)
        # Parameters grow as the width cubed, and in a given time the tokens fall as fast.
        width = shapes[index].model.width * math.exp(surplus / (6 if planned.config.minutes else 3))
    return min(tried.values(), key=lambda found: found[0])[1]


def _fresh_tokens(tokens: float, text_tokens: float) -> float:
    """As many new tokens as would teach the same. Repeats fade as in arXiv:2305.16264."""
    if (repeats := tokens / text_tokens - 1) <= 0:
        return tokens
    return text_tokens * (1 + REPEATS_WORTH * -math.expm1(-repeats / REPEATS_WORTH))


def _surplus(shaped: Config, tokens: float, texts: list[Text]) -> float:
    """The logarithm of the tokens for each parameter, over the best number."""
    from ivme_train.model.size import body_matrices  # which imports torch

    tokens = sum(_fresh_tokens(tokens * text.share, text.size) for text in texts)
    best = TOKENS_PER_PARAMETER * (tokens / REFERENCE_TOKENS) ** GROWTH
    if shaped.counts.init:
        best = QUICK_TOKENS_PER_PARAMETER * (tokens / REFERENCE_TOKENS) ** QUICK_GROWTH
    return math.log(tokens / body_matrices(shaped.model) / min(best, MOST_TOKENS_PER_PARAMETER))


def _batch(config: Config, tokens: float, devices: int) -> int:
    """In tokens. A GPU takes about as long for a small batch as for one that fills it."""
    if config.device == "cpu":
        return _best_batch(tokens)
    filling = _power_of_two(min(devices * GPU_BATCH, tokens / FEWEST_GPU_STEPS))
    return max(_best_batch(tokens), filling)


def _best_batch(tokens: float) -> int:
    """The batch that learns most from so many tokens. The exponent is nanochat's."""
    return _power_of_two(REFERENCE_BATCH * max(1, tokens / REFERENCE_TOKENS) ** 0.383)


def _for_length(config: Config, tokens: float, texts: list[Text]) -> dict[str, Any]:
    """The recipe's own rates and decay are those of the reference."""
    each = [tokens * text.share / text.size for text in texts]
    # How often a typical token is repeated, so that one small source does not decide for all.
    epochs = math.prod(own**text.share for own, text in zip(each, texts, strict=True))
    narrowness, optim = REFERENCE_WIDTH / max(config.model.width, REFERENCE_WIDTH), config.optim
    # A batch that is larger only to fill a GPU raises the rates by its root (arXiv:2205.10287).
    filling = 1 if config.device == "cpu" else config.step_tokens / _best_batch(tokens)
    growth = min(MOST_RATE_GROWTH, max(1, filling) ** 0.5)
    lr = config.lr * growth * (narrowness if optim.main == "adamw" else 1)
    # 0 up to two epochs, and 1 at the most.
    repeated = min(1, math.log(max(1, epochs / 2), MOST_EPOCHS / 2))
    if config.counts.init:  # which has read the text once already
        repeated = math.log(min(max(1, epochs), MOST_EPOCHS), 8)
    # Decay that suits a short run would hold a long one back. On a repeated text it should make
    # the weights forget within about an epoch.
    decay = max(0.1, min(1, (REFERENCE_TOKENS / tokens) ** 0.5))
    epoch_steps = tokens / epochs / config.step_tokens
    forgetting = repeated * min(1, 1 / (lr * epoch_steps))
    adamw_lr = config.adamw_lr and config.adamw_lr * growth * narrowness**0.5
    adamw_decay = 0.4 * forgetting
    if config.counts.init and adamw_lr:  # the rows of rare words memorise the text first
        timescale = max(SHORTEST_TIMESCALE, epoch_steps / max(MANY_EPOCHS, epochs))
        adamw_decay = 1 / (adamw_lr * timescale)
    values = {
        "lr": lr,
        "adamw_lr": adamw_lr,
        "optim.muon.weight_decay": max(optim.muon.weight_decay * decay, forgetting),
        "optim.adamw.weight_decay": max(optim.adamw.weight_decay * decay, adamw_decay),
        "model.dropout": 0.13 * repeated,
    }
    return {
        **{key: value and float(f"{value:.2g}") for key, value in values.items()},
        **_objective(config, tokens),
        "data.shift_windows": max(each) > 1,
        "model.ngrams": config.model.ngrams if epochs < TABLE_EPOCHS else 1,
        "most_epochs": MOST_EPOCHS if config.minutes else None,
    }


def _objective(config: Config, tokens: float) -> dict[str, Any]:
    """Soft targets need a sampled softmax, which grows with the vocabulary."""
    counts, vocab_size = config.counts, config.model.vocab_size
    is_given = {"counts.neighbors", "softmax_samples"} - set(config.auto or ())
    if counts.neighbors and (is_given or tokens < MOST_FADES * counts.fade_tokens):
        return {"softmax_samples": max(config.softmax_samples or 0, vocab_size // 16)}
    scores_most = vocab_size <= 1024 or config.device != "cpu"
    return {
        "counts.neighbors": 0,
        "softmax_samples": None if scores_most else config.softmax_samples,
    }


def _with_open(config: Config, values: dict[str, Any]) -> Config:
    """What the user has set stays."""
    return config.changed({key: values[key] for key in config.auto or () if key in values})


def _power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))
