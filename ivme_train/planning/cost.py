"""What a step and a run are expected to cost, in FLOPs and in seconds.

What needs torch is imported late, so that preparing the data does not wait for it.
"""

from __future__ import annotations

from ivme_train.config.run import Config, RunSpec
from ivme_train.runs.log import validations_between
from ivme_train.runs.run import Run
from ivme_train.runtime.machine import Machine

START_SECONDS = 5  # for importing and reading prepared data
GPU_COMPILE_SECONDS = 25  # which is about 10 with a warm cache and 40 with a cold one
COUNTING_SECONDS = 2
EXIT_SECONDS = 2
# A CPU's time outside matrix products, as a share of its activations' time at the measured rate.
EAGER_OVERHEAD = 0.75
COMPILED_OVERHEAD = 0.3
LOGIT_BYTES = 16  # a logit's softmax and gradient take as long as this much of the activations
GPU_EAGER_SPEED = 0.8  # beside a compiled step


def step_flops(config: Config) -> float:
    """Return the FLOPs of a step's forward and backward passes, as they are really computed."""
    from ivme_train.model.size import flops_per_token

    per_token = flops_per_token(
        config.model, config.sequence_length, causal=True, scored=_logits_per_token(config)
    )
    return config.step_tokens * per_token


def muon_flops(config: Config) -> float:
    """Return the FLOPs of Muon's update.

    A Newton-Schulz step multiplies each matrix by about 2.5 square ones of the model's width.
    """
    from ivme_train.model.size import body_matrices

    steps = config.optim.muon.ns_steps if config.optim.uses("muon") else 0
    return 5 * steps * config.model.width * body_matrices(config.model)


def step_seconds(config: Config, machine: Machine, utilisation: float | None = None) -> float:
    """Estimate a step's time, if the machine reaches this share of its peak or its usual one."""
    from ivme_train.model.size import forward_pass

    flops_per_second = 1e12 * machine.tflops * machine.usual_utilisation
    if machine.device == "cpu":
        products = (step_flops(config) + muon_flops(config)) / flops_per_second
        per_token = forward_pass(config.model).saved_bytes + LOGIT_BYTES * _logits_per_token(config)
        activations = config.step_tokens * per_token / 1e9 / machine.activation_gb_per_s
        seconds = products + activations * (COMPILED_OVERHEAD if config.compile else EAGER_OVERHEAD)
    else:
        seconds = step_flops(config) / flops_per_second / (1 if config.compile else GPU_EAGER_SPEED)
    if utilisation:
        seconds *= machine.usual_utilisation / utilisation
    return seconds / machine.devices + machine.step_overhead_ms / 1e3


def run_seconds(run: Run) -> float:
    """Estimate the time of the steps that a run has left, with set-up and validation."""
    steps = range(run.start_step, run.expected_steps)
    return command_seconds(run.spec, steps, run.data.facts.val_tokens, run.step_seconds)


def command_seconds(spec: RunSpec, steps: range, val_tokens: int, seconds_per_step: float) -> float:
    """Estimate the time of a command that trains these steps, with set-up and validation."""
    validating = validations(spec, steps) * steps_per_validation(spec, val_tokens)
    return START_SECONDS + fixed_seconds(spec) + (len(steps) + validating) * seconds_per_step


def fixed_seconds(config: Config) -> float:
    """Estimate the time that is still to come once the data is ready, however short the run is."""
    compiling = GPU_COMPILE_SECONDS if config.compile and config.device != "cpu" else 0
    counting = COUNTING_SECONDS if config.counts.neighbors else 0
    return compiling + counting + EXIT_SECONDS


def validations(spec: RunSpec, steps: range) -> int:
    """Return the number of validations during these steps, with the one at the end."""
    return 1 + validations_between(steps.start, steps.stop, spec)


def steps_per_validation(config: Config, val_tokens: int) -> float:
    """Estimate how many steps take as long as one validation.

    Validation has no backward pass, but it scores every token that a sampled softmax skips.
    """
    from ivme_train.model.size import flops_per_token

    forward = flops_per_token(config.model, config.sequence_length, causal=True) / 3
    return val_tokens * forward / step_flops(config)


def _logits_per_token(config: Config) -> int:
    """Return how many entries of the vocabulary a training step scores for each token."""
    from ivme_train.training.losses.sampled_softmax import span_tokens

    if not config.softmax_samples:
        return config.model.vocab_size
    candidates = span_tokens(config.sequence_length) + config.softmax_samples
    return min(config.model.vocab_size, candidates)
