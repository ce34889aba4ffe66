"""The usual stack: transformers' Llama under torch.compile, with torch's fused AdamW.

It gets our batches, split rules, rates, schedule and allocator settings, so only the code differs.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.common import configured
from benchmarks.turns import Pause
from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.events import Listener
from ivme_train.hf.stock import llama_name, stock_settings
from ivme_train.model.build import empty_model
from ivme_train.optim.groups import split_parameters
from ivme_train.planning.sources import Sources
from ivme_train.runs.history import mixture_of, schedule_of
from ivme_train.runtime.devices import applied
from ivme_train.training.validation import bits_per_byte, validation_rows

PEER_COMMAND = [sys.executable, "-m", "benchmarks.peer"]  # which takes ivme-train's settings


def data_of(spec: RunSpec) -> Dataset:
    return Sources().dataset(spec, None, Listener())


def new_llama(spec: RunSpec) -> Any:
    """XSA, which it lacks, is left out."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(spec.seed)
    settings = stock_settings(dataclasses.replace(spec.model, xsa=False))
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings, use_cache=False))


def train_llama(spec: RunSpec, after_step: Pause) -> Any:
    """Train the peer and return it."""
    batches = mixture_of(spec, data_of(spec))
    schedule, defaults = schedule_of(spec), spec.optim.adamw
    with applied(spec) as device:
        model, groups = new_llama(spec).to(device), []
        for group in split_parameters(empty_model(spec.model), spec.optim.groups):
            weights = [model.get_parameter(llama_name(name)) for name in group.parameters]
            own, decay = (
                {"params": weights, "lr": spec.peak_rates[group.name]},
                group.rule.weight_decay,
            )
            groups.append(own | ({} if decay is None else {"weight_decay": decay}))
        adamw = torch.optim.AdamW(groups, **dataclasses.asdict(defaults), fused=True)
        rates = torch.optim.lr_scheduler.LambdaLR(adamw, schedule.multiplier)
        compiled = torch.compile(model, dynamic=False)
        for step in range(1, int(schedule.end) + 1):
            windows = torch.from_numpy(batches.batch(step, range(spec.batch_size)).ids).to(device)
            ids, targets = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
            with torch.autocast(spec.device, torch.bfloat16, enabled=spec.precision == "bf16"):
                loss = compiled(input_ids=ids, labels=targets, shift_labels=targets).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), spec.grad_clip or math.inf)
            adamw.step()
            rates.step()
            model.zero_grad()
            after_step()
    return model


@torch.no_grad()
def score_llama(model: Any, spec: RunSpec) -> float:
    """Bits per byte, on the windows that our own validation scores."""
    data = data_of(spec)
    nats = 0.0
    for row in validation_rows(data.sources[""], data.tokenizer.end_id, spec.seq_len, spec.seq_len):
        ids = torch.from_numpy(row.ids).to(model.device)
        logits = model(input_ids=ids[None, :-1]).logits[0]
        nats += F.cross_entropy(logits, ids[1:], reduction="sum").item()
    return bits_per_byte(nats, data.facts.val_bytes)


if __name__ == "__main__":
    own = configured(*sys.argv[1:])
    print(f"{score_llama(train_llama(own, lambda: None), own):.4f} bits per byte")
