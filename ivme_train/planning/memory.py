"""The bytes that a run needs, and the micro-batch that fits."""

from __future__ import annotations

import math

import torch

from ivme_train.config.run import Config, RunSpec
from ivme_train.errors import InputError
from ivme_train.model.attention import MAX_BLOCKED_TIME
from ivme_train.model.size import forward_pass, parameters
from ivme_train.optim.muon import CPU_STACK_ELEMENTS, GPU_STACK_ELEMENTS
from ivme_train.runtime.devices import DTYPES, LARGEST_KEPT_BYTES
from ivme_train.runtime.machine import Machine
from ivme_train.training import scoring
from ivme_train.training.losses.cross_entropy import CPU_CHUNK_TOKENS, chunk_tokens
from ivme_train.training.losses.sampled_softmax import span_tokens
from ivme_train.training.replicas import divide_batch

USABLE_SHARE = 0.9  # the rest is for the allocator's waste
PROCESS_BYTES = 450e6  # Python with torch, or a GPU's context and libraries
COMPILED_SHARE = 0.6  # of eager mode's activations, because fused operations keep less
CPU_HEAP_FACTOR = 1.5  # malloc leaves gaps between the activations that it keeps
EAGER_LOGIT_COPIES = 5  # that the loss of one chunk makes, in fp32
FP32_BYTES = torch.float32.itemsize
SHORTEST_SUGGESTED_SEQ_LEN = 16


def checked_micro_batch(config: Config, machine: Machine) -> int | None:
    """Return the user's micro_batch_size or one that fits, and refuse a run that cannot fit."""
    # Memory does not depend on the length, which is not known before the text is tokenized.
    spec = RunSpec.of(config, steps=1, tokens=None, epochs=None, minutes=None, warmup=0)
    reason = refusal(spec, machine)
    if reason:
        raise InputError(reason)
    return config.micro_batch_size or largest_micro_batch(spec, machine)


def largest_micro_batch(spec: RunSpec, machine: Machine) -> int | None:
    """Halve the sequences that are in memory at once until they fit. None means all of them."""
    room = USABLE_SHARE * 1e9 * machine.memory_gb
    if machine.free_memory_gb:  # which was measured with this process in place
        room = USABLE_SHARE * 1e9 * machine.free_memory_gb + PROCESS_BYTES
    rows = all_rows = math.ceil(spec.batch_size / machine.devices)
    while rows > 1 and peak_bytes(RunSpec.of(spec, micro_batch_size=rows), machine.devices) > room:
        rows = math.ceil(rows / 2)
    return None if rows == all_rows else rows


def refusal(spec: RunSpec, machine: Machine) -> str | None:
    """Say why not even one sequence at a time fits, and what would. Return None if it does."""

    def needed_gb(seq_len: int) -> float:
        alone = RunSpec.of(spec, micro_batch_size=1, seq_len=seq_len)
        return peak_bytes(alone, machine.devices) / 1e9

    if needed_gb(spec.seq_len) <= machine.memory_gb:
        return None
    finding = (
        f"A model of {parameters(spec.model).total:,} parameters needs over "
        f"{int(needed_gb(spec.seq_len)):,} GB to train on one sequence, and there are "
        f"{machine.memory_gb:,.0f} GB ({machine.device})."
    )
    seq_len = spec.seq_len // 2
    while seq_len >= SHORTEST_SUGGESTED_SEQ_LEN:
        if needed_gb(seq_len) <= USABLE_SHARE * machine.memory_gb:
            return f"{finding} seq_len={seq_len} would fit."
        seq_len //= 2
    if spec.init_from:
        return f"{finding} Start from a smaller model."
    return f"{finding} Lower model.width, model.layers or model.vocab_size."


def peak_bytes(spec: RunSpec, processes: int) -> int:
    """Estimate the most memory that one process holds on its device."""
    replicas, rows = divide_batch(spec, math.ceil(spec.batch_size / processes), processes)
    gradients = replicas * FP32_BYTES * parameters(spec.model).total
    lasting = PROCESS_BYTES + checkpoint_bytes(spec) + gradients
    activations = replicas * _activation_bytes(spec, rows * spec.seq_len)
    loss = replicas * _loss_bytes(spec, rows * spec.seq_len)
    copies = _update_bytes(spec)
    validation = validation_bytes(spec, rows * spec.seq_len)
    if spec.device != "cpu":
        step = copies + activations + loss
        # A CUDA graph keeps the step's memory in a pool of its own, which validation cannot use.
        has_graph = spec.device == "cuda" and spec.cuda_graph and processes == 1
        return round(lasting + (step + validation if has_graph else max(step, validation)))

    # Between steps, each thread validates a batch, or a checkpoint is written.
    copies = max(copies, 2 * checkpoint_bytes(spec), spec.threads * validation)
    if replicas == 1:  # one thread reuses the memory that it has freed
        return round(lasting + max(copies, activations + loss))
    if FP32_BYTES * CPU_CHUNK_TOKENS * spec.model.vocab_size > LARGEST_KEPT_BYTES:
        # Logits this large go back to the system as soon as they are freed.
        return round(lasting + activations + max(copies, loss))
    return round(lasting + copies + activations + loss)


def checkpoint_bytes(spec: RunSpec) -> int:
    """Return the size of the weights, their average and the moments: AdamW's two, Muon's one."""
    count = parameters(spec.model)
    moments = 2 * count.total - (count.body if spec.optim.uses("muon") else 0)
    average = count.total if spec.weight_average else 0
    return FP32_BYTES * (count.total + average + moments)


def validation_bytes(spec: RunSpec, micro_batch_tokens: int) -> int:
    """Return what validating one batch needs: a chunk of logits, and one layer's activations."""
    dtype, vocab_size = DTYPES[spec.precision], spec.model.vocab_size
    forward = forward_pass(spec.model, dtype)
    usual = scoring.BATCH_TOKENS.get(spec.device, scoring.GPU_BATCH_TOKENS)
    tokens = max(spec.seq_len, min(micro_batch_tokens, usual))
    most = scoring.CPU_CHUNK_LOGITS if spec.device == "cpu" else scoring.GPU_CHUNK_LOGITS
    chunk = min(tokens, max(scoring.FEWEST_CHUNK_TOKENS, most // vocab_size))
    # The logits and their log-softmax are in fp32. Mixed precision adds the product and the head.
    logits = 2 * FP32_BYTES * chunk * vocab_size
    if dtype != torch.float32:
        logits += dtype.itemsize * vocab_size * (chunk + forward.width)
    return logits + tokens * forward.saved_bytes // spec.model.layers


def _update_bytes(spec: RunSpec) -> int:
    """Return the size of a logged step's copy of the weights, and of Muon's working copies."""
    count = parameters(spec.model)
    stack = min(count.body, CPU_STACK_ELEMENTS if spec.device == "cpu" else GPU_STACK_ELEMENTS)
    return FP32_BYTES * (count.total + 2 * stack)


def _activation_bytes(spec: RunSpec, tokens: int) -> float:
    """Return what the forward pass of a micro-batch keeps for the backward pass."""
    dtype = DTYPES[spec.precision]
    forward = forward_pass(spec.model, dtype)
    per_token = forward.saved_bytes * (COMPILED_SHARE if spec.compile else 1)
    # torch's fused attention keeps no weight for each pair of positions. MPS lacks it, and the
    # blocked attention of a CPU without the kernels keeps the lower triangle of blocks.
    is_blocked = spec.seq_len <= MAX_BLOCKED_TIME and not spec.is_all_on_cpu_kernels
    kept_pairs = {"mps": 1, "cpu": 5 / 8 if is_blocked else 0}.get(spec.device, 0)
    per_token += forward.pair_weights * kept_pairs * spec.seq_len * dtype.itemsize
    return tokens * per_token * (CPU_HEAP_FACTOR if spec.device == "cpu" else 1)


def _loss_bytes(spec: RunSpec, tokens: int) -> float:
    """Return the size of one chunk of logits, and of the head's gradient."""
    dtype, vocab_size = DTYPES[spec.precision], spec.model.vocab_size
    width = forward_pass(spec.model, dtype).width
    if spec.softmax_samples:  # each span has logits and rows of the head for its own candidates
        span = span_tokens(spec.seq_len)
        candidates = min(vocab_size, span + spec.softmax_samples)
        return 3 * FP32_BYTES * tokens * candidates * (1 + width / span)
    chunk = min(tokens, chunk_tokens(vocab_size, spec.device == "cpu"))
    logit_bytes = 2 * dtype.itemsize if spec.compile else EAGER_LOGIT_COPIES * FP32_BYTES
    return vocab_size * (chunk * logit_bytes + 2 * FP32_BYTES * width)
