"""What a run would take on some machine, from its settings and the sizes of its files alone."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, cast

from ivme_train import targets
from ivme_train.config.data import DataConfig
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Dataset, Source
from ivme_train.data.estimate import SourceEstimate, estimate_sources
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.events import Listener
from ivme_train.model.size import flops_per_token, parameter_count
from ivme_train.planning import memory
from ivme_train.planning.cost import run_seconds, step_seconds
from ivme_train.planning.lengths import bytes_per_token
from ivme_train.planning.resolve import resolve
from ivme_train.planning.sources import Sources
from ivme_train.runs.claim import output_path
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import mean_shares
from ivme_train.runtime.machine import Machine

ALWAYS_KEPT = 2  # checkpoints, besides the newest: the start of the decay and the best


class EstimatedSources(Sources):
    """Answers from the files' sizes, so nothing is downloaded, read or tokenized."""

    def __init__(self, tokens: float) -> None:
        """`tokens` sizes the sources on a Hub that does not answer."""
        super().__init__()
        self._tokens, self._estimates = tokens, dict[str, dict[str, SourceEstimate]]()

    def estimates(self, config: DataConfig) -> dict[str, SourceEstimate]:
        if repr(config) not in self._estimates:
            self._estimates[repr(config)] = estimate_sources(config, self._tokens)
        return self._estimates[repr(config)]

    def text_bytes(self, config: DataConfig, listener: Listener) -> int:
        return sum(source.text_bytes for source in self.estimates(config).values())

    def has_chats(self, config: DataConfig, listener: Listener) -> bool:
        return False

    def dataset(
        self, config: Config, tokenizer: Tokenizer | None, listener: Listener, reading: bool = False
    ) -> Dataset:
        sources, token_bytes = {}, bytes_per_token(config.model.vocab_size)
        for name, source in self.estimates(config.data).items():
            held_out = min(config.data.val_fraction * source.text_bytes, config.data.val_max_bytes)
            sizes = {"train_tokens": source.text_bytes - held_out, "val_tokens": held_out}
            facts = {key: max(1, round(size / token_bytes)) for key, size in sizes.items()}
            sources[name] = Source(Path(), "", facts, [], [])
        return Dataset(cast(Tokenizer, tokenizer), sources)


def estimate(
    config: Config, machine: Machine, price: float | None, listener: Listener
) -> dict[str, Any]:
    """The fields of `ivme-train plan --json`. `price` is for one device and one hour."""
    targets.allow(config.targets)
    sources = EstimatedSources(config.tokens or (config.steps or 1) * config.step_tokens)
    run = resolve(config, RunFolder(output_path(None)), sources, listener, machine=machine)
    spec, data = run.spec, sources.dataset(run.spec, run.tokenizer, listener)
    if not spec.micro_batch_size:
        spec = memory.with_micro_batch(spec, machine)
    steps, fits = run.expected_steps(), memory.fits(spec, machine)
    tokens, texts = steps * spec.step_tokens, sources.estimates(spec.data)
    sizes = data.train_tokens

    def hours(utilisation: float) -> float:
        seconds_a_step = step_seconds(spec, machine, utilisation)
        seconds = run_seconds(spec, range(steps), data.facts["val_tokens"], seconds_a_step)
        return min(seconds, 60 * spec.minutes if spec.minutes else seconds) / 3600

    times = {"low": hours(max(machine.utilisation)), "high": hours(min(machine.utilisation))}
    disk = {
        "downloads": sum(text.download_bytes for text in texts.values()),
        "tokens": sum(sizes.values()) * (2 if spec.model.vocab_size <= 2**16 else 4),
        "checkpoints": memory.checkpoint_bytes(spec) * (spec.keep_checkpoints + ALWAYS_KEPT),
    }
    peak = memory.peak_bytes(spec, machine.devices)
    return {
        "machine": dataclasses.asdict(machine),
        "parameters": parameter_count(spec.model),
        "tokens": tokens,
        "steps": steps,
        "batch_size": spec.batch_size,
        "seq_len": spec.seq_len,
        "micro_batch_size": spec.micro_batch_size,
        "flops": tokens * flops_per_token(spec.model, spec.seq_len),
        "hours": times,
        "utilisation": {"low": min(machine.utilisation), "high": max(machine.utilisation)},
        "peak_memory_bytes": peak,
        "fits": fits and peak <= 1e9 * machine.memory_gb,
        "advice": _advice(spec, machine, fits, peak),
        "download_bytes": disk["downloads"],
        "disk_bytes": sum(disk.values()),
        "disk": disk,
        "cost": None
        if price is None
        else {k: price * machine.devices * h for k, h in times.items()},
        "sources": {
            name or "data": {
                "share": share,
                "tokens": sizes[name],
                "epochs": tokens * share / sizes[name],
                "download_bytes": texts[name].download_bytes,
                "is_guess": texts[name].is_guess,
            }
            for name, share in mean_shares(spec, sizes).items()
        },
    }


def _advice(spec: RunSpec, machine: Machine, fits: bool, peak: int) -> list[str]:
    advice = []
    if not fits:
        advice.append(memory.refusal(spec, machine))
    elif peak > 1e9 * machine.memory_gb:
        advice.append("It does not fit. Leave out micro_batch_size, and one that fits is chosen.")
    if spec.batch_size < machine.devices:
        advice.append(f"Some devices would be idle. Use batch_size={machine.devices} or more.")
    elif machine.step_overhead_ms / 1e3 > step_seconds(spec, machine) / 4:
        advice.append("These steps are too small to fill the device. Raise batch_size.")
    return advice
