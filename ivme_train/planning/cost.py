"""What a step and a run are expected to cost, in FLOPs and in seconds."""

from __future__ import annotations

from ivme_train.config.run import Config, RunSpec
from ivme_train.runs.log import validations_between
from ivme_train.runtime.machine import Machine

START_SECONDS = 5  # for importing and reading prepared data
COMPILE_SECONDS = 25  # which is about 10 with a warm cache and 40 with a cold one
COUNTING_SECONDS, EXIT_SECONDS = 2, 2
# A CPU's time outside matrix products, over that of the activations at the measured rate.
EAGER_OVERHEAD, COMPILED_OVERHEAD = 0.75, 0.5
LOGIT_BYTES = 16  # a logit's softmax and gradient take as long as this much of the activations
GPU_EAGER_SPEED = 0.8  # beside a compiled step


def step_flops(config: Config) -> float:
    """Of the forward and backward passes, as they are really computed."""
    from ivme_train.model.size import flops_per_token

    each = flops_per_token(config.model, config.sequence_length, True, _logits_per_token(config))
    return config.step_tokens * each


def _logits_per_token(config: Config) -> int:
    from ivme_train.training.losses.soft_targets import span_tokens

    vocab_size, samples = config.model.vocab_size, config.softmax_samples
    if samples and config.counts.neighbors:
        return min(vocab_size, span_tokens(config.sequence_length) + samples)
    if samples and config.device not in ("cuda", "mps"):
        distinct: int = round(2.5 * config.step_tokens**0.75)  # Heaps' law
        return min(vocab_size, distinct + samples)
    return vocab_size


def muon_flops(config: Config) -> float:
    """A Newton-Schulz step multiplies each matrix by about 2.5 square ones of the model's width."""
    from ivme_train.model.size import body_matrices

    steps = config.optim.muon.ns_steps if config.optim.uses("muon") else 0
    return 5 * steps * config.model.width * body_matrices(config.model)


def step_seconds(config: Config, machine: Machine, utilisation: float | None = None) -> float:
    """An estimate. Another `utilisation` than the usual one scales all but the fixed cost."""
    from ivme_train.model.size import forward_pass

    usual = machine.usual_utilisation
    rate = 1e12 * machine.tflops * usual
    if machine.device == "cpu":
        each = forward_pass(config.model).saved_bytes + LOGIT_BYTES * _logits_per_token(config)
        gigabytes = config.step_tokens * each / 1e9
        overhead = COMPILED_OVERHEAD if config.compile else EAGER_OVERHEAD
        seconds = (step_flops(config) + muon_flops(config)) / rate
        seconds += overhead * gigabytes / machine.activation_gb_per_s
    else:
        seconds = step_flops(config) / rate / (1 if config.compile else GPU_EAGER_SPEED)
    return (
        seconds * usual / (utilisation or usual) / machine.devices + machine.step_overhead_ms / 1e3
    )


def run_seconds(spec: RunSpec, steps: range, val_tokens: int, seconds_a_step: float) -> float:
    """An estimate for these steps, with set-up and validation."""
    validating = validations(spec, steps) * steps_per_validation(spec, val_tokens)
    return START_SECONDS + fixed_seconds(spec) + (len(steps) + validating) * seconds_a_step


def fixed_seconds(config: Config) -> float:
    """What is still to come once the data is ready, however short the run is."""
    compiling = COMPILE_SECONDS if config.compile else 0
    return compiling + (COUNTING_SECONDS if config.counts.neighbors else 0) + EXIT_SECONDS


def validations(spec: RunSpec, steps: range) -> int:
    return 1 + validations_between(steps.start, steps.stop, spec)


def steps_per_validation(config: Config, val_tokens: int) -> float:
    """Validation has no backward pass, but it scores every token that a sampled softmax skips."""
    from ivme_train.model.size import flops_per_token

    forward = flops_per_token(config.model, config.sequence_length, causal=True) / 3
    return val_tokens * forward / step_flops(config)
