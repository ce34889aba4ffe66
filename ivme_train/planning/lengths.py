"""A run's length in steps, from tokens, epochs or minutes, and the end of a run on request."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ivme_train.config.run import OPEN_STEPS, Config, RunSpec
from ivme_train.data.cache import cache_path
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.files import read_json, sealed, unsealed, write_json
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runtime.launch import process_count
from ivme_train.training.clock import epoch_steps, most_steps

# Importing, the first step, the last validation and the exit, without and with compiling.
SET_UP_SECONDS = {False: 6, True: 15}
CPU_OVERHEAD_FLOPS = 1e6  # as long as a token spends outside matrix products
# Validating costs at most this share of the training since the last validation.
MOST_VALIDATION = 0.25
FEWEST_STEPS_TO_VALIDATE = 4
# Up to about four epochs, repeated text is nearly as good as new (arXiv:2305.16264).
MANY_EPOCHS = 4
FINISH_SHARE = 0.25  # of the steps so far, which makes decay_frac 0.2


def machine_pace(config: Config) -> float:
    """Training FLOPs a second, over all processes, for a config whose runtime is settled."""
    from ivme_train.runtime.devices import DTYPES, hardware_name
    from ivme_train.runtime.pace import step_flops_per_second

    device, threads = config.device, config.threads or 1
    path = cache_path("paces", hardware_name(device), device, config.precision, threads)
    if not (known := unsealed(read_json(path))):
        known = {"pace": step_flops_per_second(device, DTYPES[config.precision], threads)}
        write_json(path, sealed(known))
    return float(known["pace"]) * process_count() * (1 if config.compile else 0.8)


def step_flops(config: Config) -> float:
    from ivme_train.model.size import flops_per_token

    window = config.seq_len or config.model.context
    tokens, scored = config.batch_size * window, config.model.vocab_size
    if config.softmax_samples:  # a batch's distinct tokens follow Heaps' law
        scored = min(scored, round(2.5 * tokens**0.75) + config.softmax_samples)
    return tokens * flops_per_token(config.model, window, causal=True, scored=scored)


def step_seconds(config: Config) -> float:
    """An estimate."""
    tokens = config.batch_size * (config.seq_len or config.model.context)
    overhead = CPU_OVERHEAD_FLOPS * tokens * (config.device == "cpu")
    return (step_flops(config) + overhead) / machine_pace(config)


def expected_steps(config: Config, facts: Callable[[], dict[str, Any]]) -> int:
    """Exact, except for a length in minutes. `facts` are those of the prepared data."""
    window = config.seq_len or config.model.context
    if config.tokens:
        return -(-config.tokens // (config.batch_size * window))
    if config.epochs:
        return epoch_steps(config, config.epochs, facts()["train_tokens"])
    if config.minutes:
        seconds = 60 * config.minutes - SET_UP_SECONDS[bool(config.compile)]
        fitting = int(seconds / step_seconds(config))
        return max(1, min(fitting, most_steps(config, facts()["train_tokens"])))
    assert config.steps
    return config.steps


def first_validation(val_tokens: int, step_tokens: int) -> int:
    """A power of two. Scoring a token is a third of the work of training on it."""
    cost = val_tokens / 3 / step_tokens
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
    if start < saved.steps != OPEN_STEPS:
        length = min(length, saved.steps - start)
    listener.notice(f"Decaying from step {start:,} to step {start + length:,}.")
    return Config.of(
        config, steps=start + length, minutes=None, decay_frac=length / (start + length)
    )
