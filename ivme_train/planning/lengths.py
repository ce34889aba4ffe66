"""A run's length in steps, from tokens, epochs or minutes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ivme_train.config.run import DEFAULT_STEPS, Config, RunSpec
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.optim.schedule import Schedule
from ivme_train.planning import cost
from ivme_train.planning.sources import TokenCounts
from ivme_train.runs.checkpoint import Checkpoint
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import mean_shares, schedule_of
from ivme_train.runtime.machine import Machine

# An early validation costs at most this share of the training before it.
MOST_VALIDATION = 0.25
FEWEST_STEPS_TO_VALIDATE = 4
# Steps between validations. One can take as long as 100 steps with a sampled softmax.
EVAL_EVERY = 250
EVAL_EVERY_IF_SAMPLED = 1000
# Up to about four epochs, repeated text is nearly as good as new (arXiv:2305.16264).
MANY_EPOCHS = 4
FINISH_SHARE = 0.25  # --finish decays for this share of the steps so far
FINETUNE_EPOCHS = 4  # more would overfit a small set
FEWEST_FINETUNE_STEPS = 10


def choose_length(
    config: Config,
    machine: Machine,
    saved: RunSpec | None,
    begun: Checkpoint | None,
    count_tokens: Callable[[], TokenCounts],
) -> dict[str, Any]:
    """Return the settings of the run's length: its steps, its warm-up and when it validates.

    The steps stay None for a run in minutes, which learns them as it goes. `count_tokens` may
    tokenize the text, so it is called only when a choice depends on it.
    """
    warmup = config.warmup
    if config.minutes:
        tokens = count_tokens()
        steps = _steps_fixed_earlier(config, saved, begun, tokens) if saved and begun else None
        expected = steps_in_minutes(config, machine)
        expected = min(expected, most_steps(config, tokens) or expected)
        if warmup is None and saved:
            warmup = saved.warmup
    else:
        steps = expected = _steps(config, saved, lambda: sum(count_tokens().train.values()))
    if warmup is None:
        warmup = min(config.schedule.default_warmup, expected // 5)
    return {
        "steps": steps,
        "minutes": None if steps else config.minutes,
        "tokens": None,
        "epochs": None,
        "warmup": warmup,
        **_validation_steps(config, saved, count_tokens),
    }


def exact_steps(config: Config, train_tokens: Callable[[], float]) -> int:
    """Return the steps of any length but minutes. Only epochs need `train_tokens`."""
    if config.tokens:
        return math.ceil(config.tokens / config.step_tokens)
    if config.epochs:
        return epoch_steps(config, config.epochs, train_tokens())
    return config.steps or DEFAULT_STEPS


def epoch_steps(config: Config, epochs: float, train_tokens: float) -> int:
    """Return the steps that make so many passes over a text."""
    windows = (train_tokens - 1) // config.sequence_length
    return max(1, math.ceil(epochs * windows / config.batch_size))


def most_steps(config: Config, tokens: TokenCounts) -> int | None:
    """Return the steps after which the source that is repeated most has had `most_epochs`."""
    if not config.most_epochs:
        return None
    return min(
        epoch_steps(config, config.most_epochs / share, tokens.train[name])
        for name, share in mean_shares(config, tokens.train).items()
        if share
    )


def steps_in_minutes(config: Config, machine: Machine, spent: float = cost.START_SECONDS) -> int:
    """Estimate the steps that fit in `minutes` after `spent` seconds, if nothing is validated."""
    seconds = 60 * (config.minutes or 0) - spent - cost.fixed_seconds(config)
    return max(1, int(seconds / cost.step_seconds(config, machine)))


def expected_steps(
    spec: RunSpec, tokens: TokenCounts, machine: Machine, spent: float = cost.START_SECONDS
) -> int:
    """Return the run's steps. For minutes it is an estimate, after `spent` seconds of set-up."""
    if spec.steps:
        return spec.steps
    steps = steps_in_minutes(spec, machine, spent)
    each_validation = cost.steps_per_validation(spec, tokens.validation)
    validating = cost.validations(spec, range(steps)) * each_validation
    steps = max(1, int(steps * steps / (steps + validating)))
    return min(steps, most_steps(spec, tokens) or steps)


def _steps(config: Config, saved: RunSpec | None, train_tokens: Callable[[], float]) -> int:
    """Return the steps that were asked for, or fewer if that is a fine-tune's default."""
    steps = exact_steps(config, train_tokens)
    if not config.steps_from_data:
        return steps
    if saved:
        return saved.steps or steps
    needed = epoch_steps(config, FINETUNE_EPOCHS, train_tokens())
    return min(steps, max(needed, FEWEST_FINETUNE_STEPS, config.warmup or 0))


def _steps_fixed_earlier(
    config: Config, saved: RunSpec, begun: Checkpoint, tokens: TokenCounts
) -> int | None:
    """Return the steps that a run in minutes is bound to by now, or None if they are still open."""
    same_minutes = begun.progress.minutes == config.minutes
    if saved.steps and same_minutes and saved.most_epochs == config.most_epochs:
        return saved.steps
    most = most_steps(config, tokens)
    if most:
        # One more stable step would push the end of the decay beyond most_epochs.
        capped = Schedule.from_options(config.schedule, most, saved.warmup, config.decay_frac)
        stable_steps = min(begun.step, schedule_of(saved).decay_start)
        if saved.warmup < capped.decay_start <= stable_steps:
            return most
    return None


def _validation_steps(
    config: Config, saved: RunSpec | None, count_tokens: Callable[[], TokenCounts]
) -> dict[str, Any]:
    """Return eval_every and eval_from. Whoever sets eval_every gets no early validations."""
    every, first = config.eval_every, config.eval_from
    if first == "auto" and every != "auto":
        first = None
    elif first == "auto":
        first = saved.eval_from if saved else _first_validation(config, count_tokens())
    if every == "auto" and saved:
        every = saved.eval_every
    elif every == "auto":
        every = EVAL_EVERY_IF_SAMPLED if config.softmax_samples else EVAL_EVERY
    return {"eval_every": every, "eval_from": first}


def _first_validation(config: Config, tokens: TokenCounts) -> int:
    """Return the first power of two at which a validation costs little beside the training."""
    steps = cost.steps_per_validation(config, tokens.validation) / MOST_VALIDATION
    return int(2 ** math.ceil(math.log2(max(FEWEST_STEPS_TO_VALIDATE, steps))))


def finishing(saved: RunSpec, listener: Listener) -> Config:
    """Return the config of `resume --finish`, which ends soon after the newest checkpoint."""
    config = saved.reopened()
    newest = RunFolder.of(saved).newest_whole(Listener())
    if not newest:
        raise InputError(
            f"{saved.out} has no checkpoint to finish from. Resume it without --finish."
        )
    if saved.schedule.custom:
        raise InputError("--finish cannot reshape schedule.custom. Give a smaller steps= instead.")
    start = max(newest.step, saved.warmup)
    if saved.weight_average and not schedule_of(saved).decay_frac:
        # The average is a finished model at any step. One more step gives the run its ending.
        steps = min(start + 1, saved.steps or start + 1)
        listener.notice(f"Ending at step {steps:,}.")
        return Config.of(config, steps=steps, minutes=None)
    if saved.schedule.name != "wsd" or schedule_of(saved).decay_start < start:
        listener.notice("The decay has begun already, and goes on as planned.")
        return config
    length = max(2, math.ceil(FINISH_SHARE * start))
    if saved.steps and start < saved.steps:
        length = min(length, saved.steps - start)
    listener.notice(f"Decaying from step {start:,} to step {start + length:,}.")
    return Config.of(
        config, steps=start + length, minutes=None, decay_frac=length / (start + length)
    )
