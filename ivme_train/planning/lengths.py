"""A run's length in steps, from tokens, epochs or minutes, and the end of a run on request."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ivme_train.config.run import DEFAULT_STEPS, Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.optim.schedule import Schedule
from ivme_train.planning import cost
from ivme_train.runs.checkpoint import Checkpoint
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import mean_shares, schedule_of
from ivme_train.runtime.machine import Machine

# Validating costs at most this share of the training since the last validation.
MOST_VALIDATION = 0.25
FEWEST_STEPS_TO_VALIDATE = 4
# Up to about four epochs, repeated text is nearly as good as new (arXiv:2305.16264).
MANY_EPOCHS = 4
FINISH_SHARE = 0.25  # of the steps so far, which makes decay_frac 0.2
FINETUNE_EPOCHS, FEWEST_FINETUNE_STEPS = 4, 10  # more epochs would overfit a small set


def exact_steps(config: Config, train_tokens: Callable[[], float]) -> int:
    """For any length but minutes. Only one in epochs waits for the text to be tokenized."""
    if config.tokens:
        return -(-config.tokens // config.step_tokens)
    if config.epochs:
        return epoch_steps(config, config.epochs, train_tokens())
    return config.steps or DEFAULT_STEPS


def steps_in_minutes(config: Config, machine: Machine, spent: float = cost.START_SECONDS) -> int:
    """An estimate that leaves out validation. `spent` is the seconds that set-up has taken."""
    seconds = 60 * (config.minutes or 0) - spent - cost.fixed_seconds(config)
    return max(1, int(seconds / cost.step_seconds(config, machine)))


def expected_steps(spec: RunSpec, data: Dataset, machine: Machine, spent: float) -> int:
    """Of a run in minutes, with its validations and its limit on epochs."""
    steps = steps_in_minutes(spec, machine, spent)
    each = cost.steps_per_validation(spec, data.facts["val_tokens"])
    validating = cost.validations(spec, range(steps)) * each
    steps = max(1, int(steps * steps / (steps + validating)))
    return min(steps, most_steps(spec, data) or steps)


def bytes_per_token(vocab_size: int) -> float:
    """A fit to BPEs on English prose. Bytes alone give 1."""
    return min(4.4, max(1, 0.6 * math.log2(vocab_size) - 3.6))


def epoch_steps(config: Config, epochs: float, train_tokens: float) -> int:
    windows = (train_tokens - 1) // config.sequence_length
    return max(1, math.ceil(epochs * windows / config.batch_size))


def most_steps(config: Config, data: Dataset) -> int | None:
    """The steps after which the source that is repeated most has had `most_epochs`."""
    if not config.most_epochs:
        return None
    sizes = data.train_tokens
    shares = mean_shares(config, sizes).items()
    return min(epoch_steps(config, config.most_epochs / s, sizes[name]) for name, s in shares if s)


def settled_length(
    config: Config,
    machine: Machine,
    saved: RunSpec | None,
    begun: Checkpoint | None,
    data: Callable[[], Dataset],
) -> dict[str, Any]:
    """A spec's steps, and what follows from them or from the text's size."""
    warmup = config.warmup
    if config.minutes:
        steps = _steps_fixed_earlier(config, saved, begun, data()) if saved and begun else None
        expected = steps_in_minutes(config, machine)
        expected = min(expected, most_steps(config, data()) or expected)
        if warmup is None and saved:
            warmup = saved.warmup
    else:
        steps = expected = _steps(config, saved, lambda: data().facts["train_tokens"])
    if warmup is None:
        warmup = min(config.schedule.default_warmup, expected // 5)
    eval_every, eval_from = config.eval_every, config.eval_from
    if eval_every == "auto":
        # Scoring the whole vocabulary can take as long as 100 steps with a sampled softmax.
        eval_every = saved.eval_every if saved else 1000 if config.softmax_samples else 250
    elif eval_from == "auto":
        eval_from = None
    if eval_from == "auto":
        eval_from = saved.eval_from if saved else _first_validation(config, data())
    minutes = None if steps else config.minutes
    chosen = {"steps": steps, "minutes": minutes, "warmup": warmup, "eval_from": eval_from}
    return chosen | {"tokens": None, "epochs": None, "eval_every": eval_every}


def _steps(config: Config, saved: RunSpec | None, train_tokens: Callable[[], float]) -> int:
    """A fine-tune's default is only the most that it takes."""
    steps = exact_steps(config, train_tokens)
    if config.steps_from_data and saved:
        return saved.steps or steps
    if config.steps_from_data and config.data.version >= 3:  # older sweeps keep their length
        needed = epoch_steps(config, FINETUNE_EPOCHS, train_tokens())
        return min(steps, max(needed, FEWEST_FINETUNE_STEPS, config.warmup or 0))
    return steps


def _steps_fixed_earlier(
    config: Config, saved: RunSpec, begun: Checkpoint, data: Dataset
) -> int | None:
    """None while a run in minutes has yet to fix them."""
    same_limits = (
        begun.progress.minutes == config.minutes and saved.most_epochs == config.most_epochs
    )
    if saved.steps and same_limits:
        return saved.steps
    if most := most_steps(config, data):
        # One more stable step would push the end of the decay beyond most_epochs.
        capped = Schedule.from_options(config.schedule, most, saved.warmup, config.decay_frac)
        stable_steps = min(begun.step, schedule_of(saved).decay_start)
        if saved.warmup < capped.decay_start <= stable_steps:
            return most
    return None


def _first_validation(config: Config, data: Dataset) -> int:
    """A power of two."""
    steps = cost.steps_per_validation(config, data.facts["val_tokens"])
    return int(2 ** math.ceil(math.log2(max(FEWEST_STEPS_TO_VALIDATE, steps / MOST_VALIDATION))))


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
