"""model=auto: the shape, batch and rates that suit a length, a text and a machine.

The width sets the whole shape. Each width gives a candidate, and the winner is the one whose
tokens per parameter are nearest to the best number. docs/method.md states the rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ivme_train.config.run import Config, RunSpec
from ivme_train.data.estimate import TextSize
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.planning.lengths import exact_steps, steps_in_minutes
from ivme_train.planning.sources import Sources
from ivme_train.runs.history import mean_shares
from ivme_train.runtime.machine import Machine

WIDTHS = (*range(32, 256, 32), *range(256, 1025, 64))

# The run for which the recipe's own values are tuned.
REFERENCE_WIDTH = 128
REFERENCE_TOKENS = 2e6
REFERENCE_BATCH_TOKENS = 2048

# The best number of tokens for each parameter of the body. It is low at the reference, because the
# model starts from counts, and it grows with a power of the tokens as that lead wears away.
REFERENCE_TOKENS_PER_PARAMETER = 4.0
TOKENS_PER_PARAMETER_EXPONENT = 0.25
MOST_TOKENS_PER_PARAMETER = 12.0
# A shorter run is sized for this many tokens. In the same time a narrower model does no better,
# and it would hold the run back if that is resumed.
FEWEST_TOKENS_TO_SIZE_FOR = 1.2e6
CLEARLY_LARGER = 3  # times the parameters; nearer to the best size, scores hardly differ

BATCH_EXPONENT = 0.383  # the best batch grows with this power of the tokens, as in nanochat
GPU_BATCH_TOKENS = 65536  # for each device, which keep a large GPU busy
FEWEST_GPU_STEPS = 500  # a shorter run gets a smaller batch instead
MOST_RATE_GROWTH = 2.0  # with the batch, because the best rate levels off

MOST_FADES = 300  # a run of this many times counts.fade_tokens does without soft targets
REPEATS_WORTH = 8  # all repeats of a text together teach as much as this many times the text
MOST_EPOCHS_TO_SIZE_FOR = 64  # beyond them, a longer run gets no larger model
# Below this size, those epochs shrink in proportion to the text. Its epochs have so few steps that
# the weight decay for repeats meets its limit for a step, and a large model memorises the text.
SMALL_TEXT_TOKENS = 2.5e5


@dataclass(frozen=True)
class Text:
    """One source of a mixture, or the only text."""

    tokens: float
    share: float  # of the tokens that the run trains on


@dataclass(frozen=True)
class Candidate:
    """A shape and a batch, with the number of tokens that they would train on."""

    config: Config
    tokens: float
    texts: list[Text]

    def fresh_tokens(self) -> float:
        """Return how many new tokens would teach as much as the run's."""
        return sum(_fresh_tokens(self.tokens * text.share, text.tokens) for text in self.texts)


def sized(config: Config, sources: Sources, listener: Listener, machine: Machine) -> Config:
    """Return the config with a value for each key that the user has left to model=auto."""
    if config.init_from:
        raise InputError("model=auto has no effect: init_from decides the model. Remove it.")
    sizes = sources.text_sizes(config.data, listener)
    shares = mean_shares(config, {name: max(1, size.text_bytes) for name, size in sizes.items()})
    drawn = [(sizes[name], share) for name, share in shares.items() if share]
    text_bytes = max(1, sum(size.text_bytes for size, _ in drawn))
    vocab_size = sources.tokenizer(config.tokenizer.name).size if config.tokenizer.name else None

    shapes = list(_shapes(config, text_bytes, vocab_size))
    if not shapes:
        raise InputError("model=auto finds no width that suits these heads. Set model.width too.")
    best = _best_candidate(shapes, lambda shape: _candidate(shape, drawn, machine))
    chosen = _fill_open_keys(best.config, _rates(best) | _objective(best))
    listener.notice(_describe_choice(chosen))
    return Config.of(chosen, auto=None)


def _describe_choice(config: Config) -> str:
    from ivme_train.model.size import parameter_count  # which imports torch

    model = config.model
    return (
        f"model=auto chose {model.layers} layers of width {model.width}, a vocabulary of "
        f"{model.vocab_size:,} and {parameter_count(model) / 1e6:,.2f}M parameters."
    )


def is_clearly_too_small(spec: RunSpec, steps: int, train_tokens: dict[str, int]) -> bool:
    """Return whether model=auto would give this many steps on this text a much larger model."""
    shares = mean_shares(spec, train_tokens)
    texts = [Text(train_tokens[name], share) for name, share in shares.items()]
    run = Candidate(spec, steps * spec.step_tokens, texts)
    return _log_shortfall(run) > math.log(CLEARLY_LARGER)


def sized_as_before(config: Config, saved: RunSpec) -> Config:
    """Give the open keys the saved run's values, since another machine would choose others."""
    return Config.of(_fill_open_keys(config, saved.flat), auto=None)


def shape_of_width(width: int, text_bytes: float) -> dict[str, int]:
    """Return the model's settings for a width and a size of text."""
    # The induction head needs heads of 64 or more, and RoPE needs their size to be even.
    heads = max(count for count in range(1, max(1, width // 64) + 1) if width % (2 * count) == 0)
    # Counts teach a large vocabulary at once, if the text uses each token a few dozen times.
    vocab_size = _nearest_power_of_two(min(32 * max(width, 512), text_bytes / 300))
    # A long context gives the induction head more to copy, but the text must make some windows.
    context = _nearest_power_of_two(min(max(512, width), text_bytes / 128 + 8))
    return {
        "model.width": width,
        "model.layers": max(2, round(width / 64)),
        "model.heads": heads,
        "model.ffn": 2 * width,
        "model.vocab_size": max(512, vocab_size),
        "model.context": context,
    }


def _shapes(config: Config, text_bytes: float, vocab_size: int | None) -> Iterator[Config]:
    """Yield the config at each width that suits the user's own settings, narrowest first."""
    widths = WIDTHS if "model.width" in (config.auto or ()) else [config.model.width]
    for width in widths:
        shape = shape_of_width(width, text_bytes)
        shape["model.context"] = max(shape["model.context"], config.seq_len or 0)
        shape["model.layers"] = max(shape["model.layers"], len(config.model.pattern))
        try:
            shaped = _fill_open_keys(config, shape)
        except InputError:  # the user's heads do not divide this width
            continue
        yield shaped.changed({"model.vocab_size": vocab_size}) if vocab_size else shaped


def _candidate(config: Config, drawn: list[tuple[TextSize, float]], machine: Machine) -> Candidate:
    """Choose the batch for a shape, and work out how many tokens it would train on."""
    texts = [Text(size.tokens(config.model.vocab_size), share) for size, share in drawn]
    # most_epochs ends a run in minutes at the source that is repeated most.
    most_tokens = (config.most_epochs or math.inf) * min(t.tokens / t.share for t in texts)
    for _ in range(2):  # the batch follows from the tokens, and may change them
        if config.minutes:
            steps = steps_in_minutes(config, machine)
        else:
            steps = exact_steps(config, lambda: sum(text.tokens for text in texts))
        tokens = min(steps * config.step_tokens, most_tokens)
        if not config.steps:
            batch_size = (
                _batch_tokens(Candidate(config, tokens, texts), machine) // config.sequence_length
            )
            config = _fill_open_keys(config, {"batch_size": max(1, batch_size)})
    return Candidate(config, tokens, texts)


def _best_candidate(shapes: list[Config], candidate_of: Callable[[Config], Candidate]) -> Candidate:
    """Return the candidate whose tokens per parameter are nearest to the best number.

    Tokens per parameter fall with the width. Counting a model's FLOPs is slow, so this is a binary
    search that goes on at the width which the last candidate predicts.
    """
    tried = []
    low, high = 0, len(shapes) - 1
    width = float(REFERENCE_WIDTH)
    while low <= high:
        index = min(range(low, high + 1), key=lambda i: abs(shapes[i].model.width - width))
        candidate = candidate_of(shapes[index])
        tokens = max(candidate.tokens, FEWEST_TOKENS_TO_SIZE_FOR)
        log_ratio = _log_shortfall(replace(candidate, tokens=tokens))
        tried.append((abs(log_ratio), candidate))
        if log_ratio > 0:
            low = index + 1
        else:
            high = index - 1
        # Parameters grow as the width cubed, and in a given time the tokens fall as fast.
        power = 6 if candidate.config.minutes else 3
        width = shapes[index].model.width * math.exp(log_ratio / power)
    return min(tried, key=lambda pair: pair[0])[1]


def _log_shortfall(candidate: Candidate) -> float:
    """Return the logarithm of the best number of parameters over the model's own."""
    from ivme_train.model.size import body_matrices  # which imports torch

    tokens = sum(
        _tokens_to_size_for(candidate.tokens * text.share, text.tokens) for text in candidate.texts
    )
    growth = (candidate.fresh_tokens() / REFERENCE_TOKENS) ** TOKENS_PER_PARAMETER_EXPONENT
    tokens_per_parameter = min(REFERENCE_TOKENS_PER_PARAMETER * growth, MOST_TOKENS_PER_PARAMETER)
    return math.log(tokens / tokens_per_parameter / body_matrices(candidate.config.model))


def _tokens_to_size_for(tokens: float, text_tokens: float) -> float:
    """Return how many of the tokens trained on count towards the model's size.

    Repeats count in full, as far as regularisation keeps a model from memorising them. A small
    model soon has all that it can learn from a text, while a larger one goes on improving.
    """
    most_epochs = MOST_EPOCHS_TO_SIZE_FOR * min(1, text_tokens / SMALL_TEXT_TOKENS)
    return max(min(tokens, most_epochs * text_tokens), _fresh_tokens(tokens, text_tokens))


def _fresh_tokens(tokens: float, text_tokens: float) -> float:
    """Return how many new tokens would teach as much. Repeats fade as in arXiv:2305.16264."""
    repeats = tokens / text_tokens - 1
    if repeats <= 0:
        return tokens
    return text_tokens * (1 + REPEATS_WORTH * (1 - math.exp(-repeats / REPEATS_WORTH)))


def _batch_tokens(candidate: Candidate, machine: Machine) -> int:
    """Return the tokens in a batch. On a GPU a small one takes as long as one that fills it."""
    best = _best_batch_tokens(candidate)
    if candidate.config.device == "cpu":
        return best
    # A small text must still make several batches.
    most = min(candidate.tokens, 2 * candidate.fresh_tokens()) / FEWEST_GPU_STEPS
    return max(best, _nearest_power_of_two(min(machine.devices * GPU_BATCH_TOKENS, most)))


def _best_batch_tokens(candidate: Candidate) -> int:
    """Return the batch that learns most from the run's tokens."""
    growth = max(1, candidate.fresh_tokens() / REFERENCE_TOKENS) ** BATCH_EXPONENT
    return _nearest_power_of_two(REFERENCE_BATCH_TOKENS * growth)


def _rates(candidate: Candidate) -> dict[str, Any]:
    """Scale the recipe's rates and weight decay from the reference run to this one."""
    config, optim = candidate.config, candidate.config.optim

    # AdamW's rates fall with the width. A batch that is larger only to fill a GPU raises all rates
    # by its root (arXiv:2205.10287).
    narrowness = REFERENCE_WIDTH / max(config.model.width, REFERENCE_WIDTH)
    filling = 1 if config.device == "cpu" else config.step_tokens / _best_batch_tokens(candidate)
    growth = min(MOST_RATE_GROWTH, max(1, filling) ** 0.5)
    # The weight decay that suits a short run would hold a long one back.
    shrinking = max(0.1, min(1, (REFERENCE_TOKENS / candidate.fresh_tokens()) ** 0.5))
    values = {
        "lr": config.lr * growth * (narrowness if optim.main == "adamw" else 1),
        "adamw_lr": config.adamw_lr and config.adamw_lr * growth * narrowness**0.5,
        "optim.muon.weight_decay": optim.muon.weight_decay * shrinking,
        "optim.adamw.weight_decay": optim.adamw.weight_decay * shrinking,
    }
    return {key: value and float(f"{value:.2g}") for key, value in values.items()}


def _objective(candidate: Candidate) -> dict[str, Any]:
    """Keep the soft targets while they teach, with a sampled softmax that suits the vocabulary."""
    config = candidate.config
    counts, vocab_size = config.counts, config.model.vocab_size
    is_users_choice = not {"counts.neighbors", "softmax_samples"} <= set(config.auto or ())
    is_short = candidate.fresh_tokens() < MOST_FADES * counts.fade_tokens
    if counts.neighbors and (is_users_choice or is_short):
        return {"softmax_samples": max(config.softmax_samples or 0, vocab_size // 16)}
    sampling_pays = vocab_size > 1024 and config.device == "cpu"
    return {
        "counts.neighbors": 0,
        "softmax_samples": config.softmax_samples if sampling_pays else None,
    }


def _fill_open_keys(config: Config, values: dict[str, Any]) -> Config:
    """Apply the values of those keys that the user has left to model=auto."""
    return config.changed({key: values[key] for key in config.auto or () if key in values})


def _nearest_power_of_two(value: float) -> int:
    return int(2 ** round(math.log2(value)))
