"""The bytes that a run needs, and the micro-batch that fits."""

from __future__ import annotations

import torch

from ivme_train.config.run import RunSpec
from ivme_train.model.size import forward_pass, parameters
from ivme_train.optim.muon import CPU_STACK_ELEMENTS, GPU_STACK_ELEMENTS
from ivme_train.runtime.devices import DTYPES, LARGEST_KEPT_BYTES
from ivme_train.runtime.machine import Machine
from ivme_train.training.losses.chunks import CPU_CHUNK_TOKENS, chunk_tokens
from ivme_train.training.losses.soft_targets import span_tokens
from ivme_train.training.replicas import divide_batch

USABLE_SHARE = 0.9  # the rest is for the allocator's waste
PROCESS_BYTES = 450e6  # Python with torch, or a GPU's context and libraries
COMPILER_BYTES = 150e6
COMPILED_SHARE = 0.6  # of eager mode's activations, because fused operations are recomputed
CPU_HEAP_FACTOR = 1.5  # malloc leaves gaps between the activations that it keeps
EAGER_LOGIT_COPIES = 5  # in fp32, that the loss of one chunk makes


def fits(spec: RunSpec, machine: Machine) -> bool:
    return (
        peak_bytes(RunSpec.of(spec, micro_batch_size=1), machine.devices) <= 1e9 * machine.memory_gb
    )


def refusal(spec: RunSpec, machine: Machine) -> str:
    """Why a run does not fit even at one sequence at a time, and what would."""
    alone, room = RunSpec.of(spec, micro_batch_size=1), USABLE_SHARE * 1e9 * machine.memory_gb
    needed = peak_bytes(alone, machine.devices) // 10**9
    finding = (
        f"A model of {parameters(spec.model).total:,} parameters needs over {needed:,} GB to "
        f"train on one sequence, and there are {machine.memory_gb:,.0f} GB ({machine.device})."
    )
    seq_len = spec.seq_len
    while (seq_len := seq_len // 2) >= 16:
        if peak_bytes(RunSpec.of(alone, seq_len=seq_len), machine.devices) <= room:
            return f"{finding} seq_len={seq_len} would fit."
    if spec.init_from:
        return f"{finding} Start from a smaller model."
    return f"{finding} Lower model.width, model.layers or model.vocab_size."


def with_micro_batch(spec: RunSpec, machine: Machine) -> RunSpec:
    """Halves the sequences that are in memory at once until they fit."""
    room = USABLE_SHARE * 1e9 * machine.memory_gb
    if machine.free_memory_gb:  # which was measured with this process in place
        room = USABLE_SHARE * 1e9 * machine.free_memory_gb + PROCESS_BYTES
    rows = whole = -(-spec.batch_size // machine.devices)
    while rows > 1 and peak_bytes(RunSpec.of(spec, micro_batch_size=rows), machine.devices) > room:
        rows = -(-rows // 2)
    return spec if rows == whole else RunSpec.of(spec, micro_batch_size=rows)


def peak_bytes(spec: RunSpec, processes: int) -> int:
    """Of one process on its device."""
    replicas, rows = divide_batch(spec, -(-spec.batch_size // processes), processes)
    state = checkpoint_bytes(spec) + _gradient_bytes(spec, replicas)
    process, copies = PROCESS_BYTES, _update_bytes(spec)
    if spec.device == "cpu":  # which also holds the compiler, and a checkpoint while it is written
        process += COMPILER_BYTES if spec.compile else 0
        copies = max(copies, 2 * checkpoint_bytes(spec))
    saved, loss = (
        replicas * part(spec, rows * spec.seq_len) for part in (_saved_bytes, _loss_bytes)
    )
    if spec.device == "cpu" and replicas == 1:  # one thread reuses the memory that it has freed
        return round(process + state + max(copies, saved + loss))
    if spec.device == "cpu" and 4 * CPU_CHUNK_TOKENS * spec.model.vocab_size > LARGEST_KEPT_BYTES:
        return round(process + state + saved + max(copies, loss))
    return round(process + state + copies + saved + loss)


def checkpoint_bytes(spec: RunSpec) -> int:
    """The weights and the optimizers' state, all in fp32. AdamW has two moments, and Muon one."""
    count = parameters(spec.model)
    moments = 2 * (count.total - count.tables) - (count.body if spec.optim.uses("muon") else 0)
    return 4 * (count.total + moments)


def _gradient_bytes(spec: RunSpec, replicas: int) -> int:
    """On a CPU, the gradients of tables are sparse."""
    count = parameters(spec.model)
    return 4 * replicas * (count.total - (count.tables if spec.device == "cpu" else 0))


def _update_bytes(spec: RunSpec) -> int:
    """A logged step keeps a copy of the weights, and Muon works on copies of a stack."""
    count = parameters(spec.model)
    stack = min(count.body, CPU_STACK_ELEMENTS if spec.device == "cpu" else GPU_STACK_ELEMENTS)
    return 4 * (count.total + 2 * stack)


def _saved_bytes(spec: RunSpec, tokens: int) -> float:
    """What the forward pass of a micro-batch keeps for the backward pass."""
    dtype = DTYPES[spec.precision]
    forward = forward_pass(spec.model, dtype)
    saved = forward.saved_bytes * (COMPILED_SHARE if spec.compile else 1)
    # torch's fused attention keeps no weight for each pair of positions. MPS lacks it, and the
    # blocked attention of a CPU keeps the lower triangle of blocks.
    is_blocked = spec.compile or spec.model.blocked_attention
    kept_pairs = {"mps": 1, "cpu": 5 / 8 if is_blocked else 0}.get(spec.device, 0)
    saved += forward.pair_weights * kept_pairs * spec.seq_len * dtype.itemsize
    return tokens * saved * (CPU_HEAP_FACTOR if spec.device == "cpu" else 1)


def _loss_bytes(spec: RunSpec, tokens: int) -> float:
    """One chunk of logits, and the head's gradient."""
    dtype = DTYPES[spec.precision]
    width = forward_pass(spec.model, dtype).width
    if spec.counts.neighbors:  # each span has logits and rows of the head for its own candidates
        span = span_tokens(spec.seq_len)
        candidates = min(spec.model.vocab_size, span + (spec.softmax_samples or 0))
        return tokens * 4 * 3 * candidates * (1 + width / span)
    chunk = min(tokens, chunk_tokens(spec.model.vocab_size, spec.device == "cpu"))
    logit_bytes = (
        2 * dtype.itemsize if spec.compile else EAGER_LOGIT_COPIES * torch.float32.itemsize
    )
    return spec.model.vocab_size * (chunk * logit_bytes + 2 * 4 * width)
