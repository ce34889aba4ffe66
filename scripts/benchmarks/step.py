"""Time the default training step, beside a compiled transformers Llama with fused AdamW."""

from __future__ import annotations

from argparse import Namespace

import torch

from benchmarks.common import Row, seconds, timed_config
from benchmarks.peer import train_llama
from benchmarks.turns import Entrant, take_turns, train_ours
from ivme_train.model.size import flops_per_token
from ivme_train.runtime.devices import DTYPES


def measure(arguments: Namespace) -> list[Row]:
    return [_row(name, arguments) for name in (arguments.models or "tiny,base").split(",")]


def _row(name: str, arguments: Namespace) -> Row:
    common = [f"model={name}", "steps=1e6", "eval_every=null", *arguments.overrides]
    config, adamw = timed_config(*common), timed_config("optim=adamw", *common)
    flops = flops_per_token(config.model, config.seq_len, causal=True)
    # A turn spans one logged step, except where steps are too slow for that.
    turn = config.log_every if config.device != "cpu" or flops < 5e7 else 1
    entrants = [Entrant(train_ours, config, True), Entrant(train_llama, adamw, False)]
    timings = take_turns(entrants, turn, arguments.size or 10)
    ours, peer = (config.step_tokens / timing.step_seconds for timing in timings)
    torch.set_num_threads(config.threads)
    product_rate = _product_rate(config.device, DTYPES[config.precision])
    return {
        "model": name,
        "device": config.device,
        "precision": config.precision,
        "ours_tokens_per_s": round(ours),
        "peer_tokens_per_s": round(peer),
        "speedup": ours / peer,
        "ours_peak_mb": timings[0].peak_mb,
        "peer_peak_mb": timings[1].peak_mb,
        "product_gflops": round(product_rate / 1e9),
        "ours_share_of_product_rate": ours * flops / product_rate,
    }


def _product_rate(device: str, dtype: torch.dtype) -> float:
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(50))
