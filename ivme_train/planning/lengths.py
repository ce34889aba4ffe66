"""A run's length in steps, from tokens, epochs or minutes, and the end of a run on request."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import mean_shares, schedule_of
from ivme_train.runs.log import validations_between
from ivme_train.runtime.machine import Machine

START_SECONDS = 5  # for importing and reading prepared data
COMPILE_SECONDS = 25  # which is about 10 with a warm cache and 40 with a cold one
COUNTING_SECONDS, EXIT_SECONDS = 2, 2
CPU_OVERHEAD_FLOPS = 1e6  # as long as a token spends outside matrix products
EAGER_SPEED = 0.8  # beside a compiled step
SCORING_COST = 1 / 3  # of a token, beside training on it
# Validating costs at most this share of the training since the last validation.
MOST_VALIDATION = 0.25
FEWEST_STEPS_TO_VALIDATE = 4
# Up to about four epochs, repeated text is nearly as good as new (arXiv:2305.16264).
MANY_EPOCHS = 4
FINISH_SHARE = 0.25  # of the steps so far, which makes decay_frac 0.2


def step_flops(config: Config) -> float:
    """Of the forward and backward passes, as they are really computed."""
    from ivme_train.model.size import flops_per_token
    from ivme_train.objectives.soft_targets import span_tokens

    tokens, scored = config.step_tokens, config.model.vocab_size
    if config.softmax_samples and config.counts.neighbors:
        scored = min(scored, span_tokens(config.sequence_length) + config.softmax_samples)
    elif config.softmax_samples and config.device not in ("cuda", "mps"):
        distinct = round(2.5 * tokens**0.75)  # Heaps' law
        scored = min(scored, distinct + config.softmax_samples)
    return tokens * flops_per_token(config.model, config.sequence_length, True, scored)


def muon_flops(config: Config) -> float:
    """A Newton-Schulz step multiplies each matrix by about 2.5 square ones of the model's width."""
    from ivme_train.model.size import body_matrices

    steps = config.optim.muon.ns_steps if config.optim.uses("muon") else 0
    return 5 * steps * config.model.width * body_matrices(config.model)


def step_seconds(config: Config, machine: Machine, utilisation: float | None = None) -> float:
    """An estimate."""
    flops = step_flops(config)
    if machine.device == "cpu":
        flops += CPU_OVERHEAD_FLOPS * config.step_tokens + muon_flops(config)
    rate = 1e12 * machine.tflops * machine.devices * (utilisation or machine.usual_utilisation)
    return flops / rate / (1 if config.compile else EAGER_SPEED) + machine.step_overhead_ms / 1e3


def run_seconds(spec: RunSpec, steps: range, val_tokens: int, seconds_a_step: float) -> float:
    """An estimate for these steps, with set-up and validation."""
    validating = _validating_steps(spec, steps, val_tokens)
    return START_SECONDS + _fixed_seconds(spec) + (len(steps) + validating) * seconds_a_step


def _fixed_seconds(config: Config) -> float:
    """What is still to come once the data is ready, however short the run is."""
    compiling = COMPILE_SECONDS if config.compile else 0
    return compiling + (COUNTING_SECONDS if config.counts.neighbors else 0) + EXIT_SECONDS


def _validating_steps(spec: RunSpec, steps: range, val_tokens: int) -> float:
    """The steps that could be trained in the time that validation takes."""
    validations = 1 + validations_between(steps.start, steps.stop, spec)
    return validations * val_tokens * SCORING_COST / spec.step_tokens


def expected_steps(
    config: Config,
    facts: Callable[[], dict[str, Any]],
    machine: Machine | None = None,
    spent: float = START_SECONDS,
) -> int:
    """Exact, except for a length in minutes. `facts` are those of `token_counts`.

    `spent` is the seconds that importing, downloading and tokenizing have taken.
    """
    if config.steps:
        return config.steps
    if config.tokens:
        return -(-config.tokens // config.step_tokens)
    if config.epochs:
        return epoch_steps(config, config.epochs, facts()["train_tokens"])
    assert config.minutes and machine  # no other length depends on the machine
    seconds = 60 * config.minutes - spent - _fixed_seconds(config)
    fitting = max(1, int(seconds / step_seconds(config, machine)))
    if isinstance(config, RunSpec):  # only then is it settled when the run validates
        validating = _validating_steps(config, range(fitting), facts().get("val_tokens", 0))
        fitting = max(1, int(fitting * fitting / (fitting + validating)))
    return min(fitting, most_steps(config, facts()) or fitting)


def bytes_per_token(vocab_size: int) -> float:
    """A fit to BPEs on English prose. Bytes alone give 1."""
    return min(4.4, max(1, 0.6 * math.log2(vocab_size) - 3.6))


def token_counts(data: Dataset) -> dict[str, Any]:
    """All that planning needs to know of the data."""
    each = {name: source.facts["train_tokens"] for name, source in data.sources.items()}
    return data.facts | {"source_tokens": each}


def epoch_steps(config: Config, epochs: float, train_tokens: float) -> int:
    windows = (train_tokens - 1) // config.sequence_length
    return max(1, math.ceil(epochs * windows / config.batch_size))


def most_steps(config: Config, facts: dict[str, Any]) -> int | None:
    """The steps after which the source that is repeated most has had `most_epochs`."""
    if not config.most_epochs:
        return None
    if not (sizes := facts.get("source_tokens")):
        return epoch_steps(config, config.most_epochs, facts["train_tokens"])
    shares = mean_shares(config, sizes).items()
    return min(epoch_steps(config, config.most_epochs / s, sizes[name]) for name, s in shares if s)


def first_validation(val_tokens: int, step_tokens: int) -> int:
    """A power of two."""
    cost = val_tokens * SCORING_COST / step_tokens
    return int(2 ** math.ceil(math.log2(max(FEWEST_STEPS_TO_VALIDATE, cost / MOST_VALIDATION))))


def finishing(saved: RunSpec, listener: Listener) -> Config:
    """The run with a decay that starts at its newest checkpoint."""
    config, schedule = saved.reopened(), schedule_of(saved)
    if not (newest := RunFolder.of(saved).newest_whole(Listener())):
        raise InputError(
            f"{saved.out} has no checkpoint to decay from. Resume it without --finish."
        )
    start = max(newest.step, saved.warmup)
    if saved.schedule.custom:
        raise InputError("--finish cannot reshape schedule.custom. Give a smaller steps= instead.")
    if saved.schedule.name != "wsd" or schedule.decay_start < start:
        listener.notice("The decay has begun already, and goes on as planned.")
        return config
    length = max(2, math.ceil(FINISH_SHARE * start))
    if saved.steps and start < saved.steps:
        length = min(length, saved.steps - start)
    listener.notice(f"Decaying from step {start:,} to step {start + length:,}.")
    return Config.of(
        config, steps=start + length, minutes=None, decay_frac=length / (start + length)
    )
