"""Whether a model fits in memory, and how many sequences fit beside it."""

from __future__ import annotations

from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.model.size import parameter_count, training_bytes
from ivme_train.runtime.launch import process_count

USABLE_SHARE = 0.8  # the rest is for the allocator's waste and the loss's chunks


def fitted_to_memory(config: Config, is_new: bool) -> Config:
    """For a config whose runtime is settled. A run that has begun keeps its micro-batch."""
    from ivme_train.runtime.memory import available_bytes, total_bytes

    count, total = parameter_count(config.model), total_bytes(config.device)
    # At the least: fp32 weights and, unless they are frozen, their gradients and one momentum.
    needed = count * (4 if config.optim.uses("frozen") else 12)
    if needed > total:
        raise InputError(
            f"A model of {count:,} parameters needs over {needed // 10**9:,} GB of memory to "
            f"train, and there are {total / 1e9:,.0f} GB ({config.device}). Lower "
            "model.width, model.layers or model.vocab_size."
        )
    if config.micro_batch_size or not is_new:
        return config
    room = USABLE_SHARE * available_bytes(config.device)
    rows = whole = -(-config.batch_size // process_count())
    while rows > 1 and bytes_to_train(config, rows) > room:
        rows = -(-rows // 2)
    return config if rows == whole else Config.of(config, micro_batch_size=rows)


def bytes_to_train(config: Config, sequences: int) -> int:
    """With that many sequences allowed in memory at once."""
    from ivme_train.training.passes import most_cpu_sequences

    model, window = config.model, config.seq_len or config.model.context
    if config.device == "cpu":
        sequences = min(
            sequences, max(config.threads or 1, most_cpu_sequences(config, config.threads or 1))
        )
    # Only CUDA's attention does without a weight for each pair of positions.
    pairs = 0 if config.device == "cuda" else window // (2 if config.device == "cpu" else 1)
    return training_bytes(model, sequences * window, pairs, 4 if config.precision == "fp32" else 3)
