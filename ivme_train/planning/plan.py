"""`ivme-train plan`: what a run would take on some machine, without preparing its text."""

from __future__ import annotations

import dataclasses
from typing import Any

from ivme_train import targets
from ivme_train.config.data import DataConfig
from ivme_train.config.run import DEFAULT_STEPS, Config, RunSpec
from ivme_train.data.estimate import SAMPLED_BYTES, TextSize, estimate_sources
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.events import Listener
from ivme_train.model.size import flops_per_token, parameter_count
from ivme_train.planning import cost, lengths, memory
from ivme_train.planning.resolve import choose_spec
from ivme_train.planning.sources import Sources, TokenCounts
from ivme_train.runs.history import mean_shares
from ivme_train.runtime.machine import Machine

ALWAYS_KEPT = 2  # checkpoints, besides the newest ones: the start of the decay and the best


class EstimatedSources(Sources):
    """Gives estimated sizes, so that no text is downloaded, read through or tokenized."""

    most_bytes_to_read = SAMPLED_BYTES

    def __init__(self, run_tokens: float) -> None:
        """`run_tokens` sizes the sources on a Hub that does not answer."""
        super().__init__()
        self._run_tokens = run_tokens

    def measure(self, config: DataConfig, listener: Listener) -> dict[str, TextSize]:
        """Estimate the size of each source."""
        return estimate_sources(config, self._run_tokens)

    def token_counts(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        listener: Listener,
        held_out: HeldOutRecord | None = None,
    ) -> TokenCounts:
        """Estimate the tokens of each source, and how many of them are held out."""
        data = config.data
        train, validation = {}, 0
        for name, text in self.text_sizes(data, listener).items():
            tokens = text.tokens(config.model.vocab_size)
            held = tokens * min(data.val_fraction, data.val_max_bytes / max(1, text.text_bytes))
            train[name] = max(1, round(tokens - held))
            validation += max(1, round(held))
        return TokenCounts(train, validation)


def plan(
    config: Config, machine: Machine, price: float | None, listener: Listener
) -> dict[str, Any]:
    """Return the fields of `ivme-train plan --json`. `price` is for one device and one hour."""
    targets.allow(config.targets)
    run_tokens = config.tokens or (config.steps or DEFAULT_STEPS) * config.step_tokens
    sources = EstimatedSources(run_tokens)
    spec, tokenizer = choose_spec(config, sources, listener, machine)
    if not spec.micro_batch_size:
        spec = RunSpec.of(spec, micro_batch_size=memory.largest_micro_batch(spec, machine))
    texts = sources.text_sizes(spec.data, listener)
    counts = sources.token_counts(spec, tokenizer, listener)
    steps = lengths.expected_steps(spec, counts, machine)
    tokens = steps * spec.step_tokens

    def hours_at(utilisation: float) -> float:
        step_seconds = cost.step_seconds(spec, machine, utilisation)
        seconds = cost.command_seconds(spec, range(steps), counts.validation, step_seconds)
        if spec.minutes:
            seconds = min(seconds, 60 * spec.minutes)
        return seconds / 3600

    hours = {"low": hours_at(max(machine.utilisation)), "high": hours_at(min(machine.utilisation))}
    money = None
    if price is not None:
        money = {end: price * machine.devices * hours[end] for end in hours}
    disk = {
        "downloads": sum(text.download_bytes for text in texts.values()),
        "tokens": sum(counts.train.values()) * (2 if spec.model.vocab_size <= 2**16 else 4),
        "checkpoints": memory.checkpoint_bytes(spec) * (spec.keep_checkpoints + ALWAYS_KEPT),
    }
    peak_bytes = memory.peak_bytes(spec, machine.devices)
    fits = peak_bytes <= 1e9 * machine.memory_gb
    return {
        "machine": dataclasses.asdict(machine),
        "parameters": parameter_count(spec.model),
        "tokens": tokens,
        "steps": steps,
        "batch_size": spec.batch_size,
        "seq_len": spec.seq_len,
        "micro_batch_size": spec.micro_batch_size,
        "flops": tokens * flops_per_token(spec.model, spec.seq_len),
        "hours": hours,
        "utilisation": {"low": min(machine.utilisation), "high": max(machine.utilisation)},
        "peak_memory_bytes": peak_bytes,
        "fits": fits,
        "advice": _advice(spec, machine, fits),
        "download_bytes": disk["downloads"],
        "disk_bytes": sum(disk.values()),
        "disk": disk,
        "cost": money,
        "sources": {
            name or "data": {
                "share": share,
                "tokens": counts.train[name],
                "epochs": tokens * share / counts.train[name],
                "download_bytes": texts[name].download_bytes,
                "is_guess": texts[name].is_guess,
            }
            for name, share in mean_shares(spec, counts.train).items()
        },
    }


def _advice(spec: RunSpec, machine: Machine, fits: bool) -> list[str]:
    advice = []
    refusal = memory.refusal(spec, machine)
    if refusal:
        advice.append(refusal)
    elif not fits:
        advice.append("It does not fit. Leave out micro_batch_size, and one that fits is chosen.")
    if spec.batch_size < machine.devices:
        advice.append(f"Some devices would be idle. Use batch_size={machine.devices} or more.")
    elif machine.step_overhead_ms / 1e3 > cost.step_seconds(spec, machine) / 4:
        advice.append("These steps are too small to fill the device. Raise batch_size.")
    return advice
