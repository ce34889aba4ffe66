"""Whole training runs beside a compiled transformers Llama."""

from __future__ import annotations

import dataclasses
import tempfile
from argparse import Namespace

import torch

from benchmarks.common import Row, peer_muon_step, seconds, timed_config
from benchmarks.turns import Pause, take_turns
from ivme_train.config.run import RunSpec
from ivme_train.interop.llama import to_llama_config
from ivme_train.model.size import flops_per_token
from ivme_train.planning.engine import Options, execute
from ivme_train.reporting.display import Display
from ivme_train.runs.checkpoint import Progress
from ivme_train.runtime.devices import DTYPES, applied


def measure(arguments: Namespace) -> list[Row]:
    return [_row(name, arguments) for name in (arguments.models or "tiny,base").split(",")]


def _row(name: str, arguments: Namespace) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        config = timed_config(f"model={name}", "steps=1e6", f"out={folder}", *arguments.overrides)
        flops = flops_per_token(config.model, config.seq_len, causal=True)
        # A turn spans one logged step, except where steps are too slow for that.
        turn = config.log_every if config.device != "cpu" or flops < 5e7 else 2
        timings = take_turns(_ours, _peer, config, turn, arguments.size or 10)
    ours, peer = (config.batch_size * config.seq_len / timing.step_seconds for timing in timings)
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


def _ours(config: RunSpec, after_step: Pause) -> None:
    class Timed(Display):
        def stepped(self, progress: Progress, loss: float) -> None:
            super().stepped(progress, loss)
            after_step()

    execute(config, Timed(), Options())


def _peer(config: RunSpec, after_step: Pause) -> None:
    """It gets our allocator settings and fused AdamW too. XSA, which it lacks, is left out."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = to_llama_config(dataclasses.replace(config.model, xsa=False))
    with applied(config) as device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**settings, use_cache=False)
        ).to(device)
        body = [p for p in model.model.layers.parameters() if p.ndim == 2]
        rest = [p for name, p in model.named_parameters() if p.ndim != 2 or ".layers." not in name]
        muon_step, adamw = peer_muon_step(body), torch.optim.AdamW(rest, 3e-4, fused=True)
        compiled = torch.compile(model, dynamic=False)
        while True:
            ids = torch.randint(
                config.model.vocab_size, (config.batch_size, config.seq_len), device=device
            )
            with torch.autocast(config.device, torch.bfloat16, enabled=config.precision == "bf16"):
                loss = compiled(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            muon_step()
            adamw.step()
            model.zero_grad()
            after_step()


def _product_rate(device: str, dtype: torch.dtype) -> float:
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(50))
