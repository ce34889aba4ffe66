"""Shows what a run is about to do: its data, its device, its schedule and its groups."""

from __future__ import annotations

from ivme_train.config.run import RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.model.size import body_matrices, parameter_count
from ivme_train.planning.cost import run_seconds
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.planning.memory import peak_bytes
from ivme_train.reporting.data_overview import show_data
from ivme_train.reporting.terminal import Terminal, duration, literal, plain_table
from ivme_train.runs.history import schedule_of
from ivme_train.runs.run import Run

# Under this, most of a model's weights stay about as random as they began.
FEWEST_TOKENS_PER_PARAMETER = 0.25
# Up to this length, a low adamw_lr leaves the embedding too little time to learn.
SHORT_RUN_STEPS = 5000
SHORT_RUN_MINUTES = 60


def show_overview(terminal: Terminal, run: Run) -> None:
    """Print all that is known about a run before its first step."""
    spec = run.spec
    show_data(terminal, run.data, spec, run.expected_steps)
    processes = run.hardware["processes"]
    terminal.notice(
        f"Device: {spec.device} ({run.hardware['name']}), {spec.precision}, "
        f"{'compiled' if spec.compile else 'eager'}, threads: {spec.threads}"
        + (f", micro_batch_size: {spec.micro_batch_size}" if spec.micro_batch_size else "")
        + (f", processes: {processes}" if processes > 1 else "")
    )
    show_schedule(terminal, run)
    show_cost(terminal, run)
    for warning in rate_warnings(spec):
        terminal.warning(warning)
    show_exports(terminal, spec, run.data)
    table = plain_table(["group", "optimizer"], ["tensors", "parameters", "peak lr"])
    for group in run.groups:
        sizes = f"{len(group.parameters)}", f"{group.size:,}", f"{spec.peak_rates[group.name]:g}"
        table.add_row(literal(group.name), literal(group.rule.optimizer), *sizes)
    tensors = sum(len(group.parameters) for group in run.groups)
    size = sum(group.size for group in run.groups)
    table.add_row("total", "", f"{tensors}", f"{size:,}", "", style="bold")
    terminal.console.print("", table, "")


def rate_warnings(spec: RunSpec) -> list[str]:
    """Return what is known to be wrong with a run's rates before it trains."""
    is_muons_scale = spec.optim.main == "muon" and spec.optim.muon.scale == "shape"
    if spec.init_from and spec.lr * spec.lr_scale >= (0.01 if is_muons_scale else 2e-3):
        return [
            f"lr={spec.lr:g} suits random weights, and may undo what the model from init_from has "
            "learned. recipe=finetune has rates for this."
        ]
    if is_muons_scale and not spec.init_from and _starves_the_embedding(spec):
        return [
            f"adamw_lr={spec.adamw_lr:g} starves the embedding in a run this short. "
            "Try adamw_lr=3e-3, or optim=muon_tuned."
        ]
    return []


def _starves_the_embedding(spec: RunSpec) -> bool:
    """Return whether a short run gives the embedding a rate far below Muon's."""
    rule = spec.optim.groups.get("embedding")
    if not rule or rule.optimizer != "adamw":
        return False
    is_short = (
        spec.steps <= SHORT_RUN_STEPS if spec.steps else (spec.minutes or 0) <= SHORT_RUN_MINUTES
    )
    return is_short and 0 < spec.peak_rate(rule) < min(3e-3, spec.lr * spec.lr_scale / 10)


def show_cost(terminal: Terminal, run: Run) -> None:
    """Print the estimated time and memory, and warn of a model that is too large for its text."""
    spec = run.spec
    memory = peak_bytes(spec, run.hardware["processes"])
    size = parameter_count(spec.model)
    tokens = run.expected_steps * spec.step_tokens
    terminal.notice(
        f"Estimated time {duration(run_seconds(run))}, "
        f"memory {memory / 1e9:,.1f} GB, {tokens / size:,.2f} tokens per parameter"
    )
    fed = min(tokens, MANY_EPOCHS * run.data.facts.train_tokens)
    if spec.counts.init:  # which has taught the embedding and the head
        size = body_matrices(spec.model)
    if fed < FEWEST_TOKENS_PER_PARAMETER * size and not spec.init_from:
        terminal.warning(
            f"The model is starved: {size:,} parameters are too many for "
            f"{min(tokens, run.data.facts.train_tokens):,} different tokens. A smaller one "
            "learns more in the same time: lower model.width or model.layers."
        )


def show_exports(terminal: Terminal, spec: RunSpec, data: Dataset) -> None:
    """Print the formats that this model can be exported to, and why not the others."""
    from ivme_train.hf.export_gguf import gguf_refusal
    from ivme_train.hf.export_hf import hf_refusal, transformers_class

    if refusal := hf_refusal(spec.model):
        terminal.notice(f"No exports: {refusal}")
        return
    stock, refusal = transformers_class(spec.model), gguf_refusal(spec.model, data.tokenizer)
    hf = f"as a stock {stock}" if stock else "with its own modelling file"
    gguf = f". No gguf: {refusal}" if refusal else ", and gguf"
    terminal.notice(f"Exports: hf ({hf}){gguf}")


def show_schedule(terminal: Terminal, run: Run) -> None:
    """Print the size of a step, and the steps of each phase."""
    spec = run.spec
    if spec.minutes:
        terminal.notice(
            f"Steps of {spec.batch_size} x {spec.seq_len} tokens: about {run.expected_steps:,} in "
            f"minutes={spec.minutes:g}, with warmup={spec.warmup}."
        )
        return
    if custom := spec.schedule.custom:
        size = f"{spec.batch_size} x {spec.seq_len}"
        terminal.notice(
            f"Steps of {size} tokens: {spec.steps:,}, at the rates of {custom['_target_']}"
        )
        return
    schedule = schedule_of(spec)
    phases = {
        "warmup": (0, schedule.warmup),
        "stable": (schedule.warmup, schedule.decay_start),
        f"{schedule.shape} decay": (schedule.decay_start, schedule.end),
    }
    spans = [
        f"{name} {start + 1:,}-{end:,}" for name, (start, end) in phases.items() if end > start
    ]
    terminal.notice(f"Steps of {spec.batch_size} x {spec.seq_len} tokens: {', '.join(spans)}")
    if spec.schedule.name == "wsd" and schedule.decay_is_delayed:
        terminal.notice(
            f"decay_frac={spec.decay_frac:g} reaches into the warm-up, so the decay starts "
            f"where the warm-up ends, after step {schedule.warmup:,}."
        )
