"""What is shown before a run: its data, its groups and its schedule."""

from __future__ import annotations

from ivme_train.config.run import RunSpec
from ivme_train.data.prepare import Dataset
from ivme_train.model.size import parameter_count, table_parameters, training_bytes
from ivme_train.model.stock import stock_class
from ivme_train.planning.lengths import MANY_EPOCHS, SET_UP_SECONDS
from ivme_train.reporting.terminal import Terminal, duration, literal, plain_table
from ivme_train.runs.history import schedule_of
from ivme_train.training.listener import RunInfo

# Under this, most of a model's weights stay about as random as they began.
FEWEST_TOKENS_PER_PARAMETER = 0.25
PROCESS_BYTES = 500e6


def show_data(terminal: Terminal, data: Dataset, spec: RunSpec, steps: int) -> None:
    facts = data.facts
    epochs = steps * spec.batch_size / ((facts["train_tokens"] - 1) // spec.seq_len)
    origin = "" if spec.data.path else " of Python's standard library"
    terminal.notice(f"Data: {facts['documents']:,} documents, {facts['bytes']:,} bytes{origin}")
    terminal.notice(
        f"Tokens: {facts['train_tokens']:,} for training ({epochs:,.2f} epochs), "
        f"{facts['val_tokens']:,} for validation"
    )
    for note in data.notes:
        terminal.notice(note)
    if epochs > MANY_EPOCHS and not spec.model.dropout:
        terminal.warning(
            f"The run repeats the data {epochs:,.1f} times, so the model may memorise it. "
            "Add text, shorten the run, or try model=auto."
        )
    if facts["val_duplicates"]:
        terminal.warning(
            f"{facts['val_duplicates']:,} of {facts['val_documents']:,} validation documents have "
            "exact duplicates in the training text, which flatters the validation loss."
        )


def show_overview(terminal: Terminal, run: RunInfo) -> None:
    spec = run.spec
    show_data(terminal, run.data, spec, run.expected_steps)
    processes = run.hardware["processes"]
    terminal.notice(
        f"Device: {spec.device} ({run.hardware['name']}), {spec.precision}, "
        f"{'compiled' if spec.compile else 'eager'}, threads: {spec.threads}"
        + (f", processes: {processes}" if processes > 1 else "")
    )
    show_schedule(terminal, run)
    show_cost(terminal, run)
    show_exports(terminal, spec, run.data)
    table = plain_table(["group", "optimizer"], ["tensors", "parameters", "peak lr"])
    for group in run.groups:
        sizes = f"{len(group.parameters)}", f"{group.size:,}", f"{spec.peak_rates[group.name]:g}"
        table.add_row(literal(group.name), group.rule.optimizer, *sizes)
    tensors, size = sum(len(g.parameters) for g in run.groups), sum(g.size for g in run.groups)
    table.add_row("total", "", f"{tensors}", f"{size:,}", "", style="bold")
    if tables := table_parameters(spec.model):
        table.add_row("without tables", "", f"{tensors - 1}", f"{size - tables:,}", "")
    terminal.console.print("", table, "")


def show_cost(terminal: Terminal, run: RunInfo) -> None:
    from ivme_train.training.passes import plan_passes

    spec, processes = run.spec, run.hardware["processes"]
    lanes, rows = plan_passes(spec, -(-spec.batch_size // processes), processes)
    memory = PROCESS_BYTES + training_bytes(spec.model, lanes * rows * spec.seq_len)
    steps = max(0, run.expected_steps - run.start_step)
    seconds = SET_UP_SECONDS[spec.compile] + steps * run.step_seconds
    size = parameter_count(spec.model) - table_parameters(spec.model)
    tokens = run.expected_steps * spec.step_tokens
    terminal.notice(
        f"Estimated time {duration(seconds)}, "
        f"memory {memory / 1e9:,.1f} GB, {tokens / size:,.2f} tokens per parameter"
    )
    fed = min(tokens, MANY_EPOCHS * run.data.facts["train_tokens"])
    if fed < FEWEST_TOKENS_PER_PARAMETER * size and not spec.init_from:
        terminal.warning(
            f"The model is starved: {size:,} parameters are too many for "
            f"{min(tokens, run.data.facts['train_tokens']):,} different tokens. A smaller one "
            "learns more in the same time: try model=auto."
        )


def show_exports(terminal: Terminal, spec: RunSpec, data: Dataset) -> None:
    from ivme_train.interop.export_gguf import gguf_refusal

    stock, refusal = stock_class(spec.model), gguf_refusal(spec.model, data.tokenizer)
    hf = f"as a stock {stock.capitalize()}" if stock else "with its own modelling file"
    gguf = f". No gguf: {refusal}" if refusal else ", and gguf"
    terminal.notice(f"Exports: hf ({hf}){gguf}")


def show_schedule(terminal: Terminal, run: RunInfo) -> None:
    if (spec := run.spec).minutes:
        terminal.notice(
            f"Steps of {spec.batch_size} x {spec.seq_len} tokens: about {run.expected_steps:,} in "
            f"minutes={spec.minutes:g}, with warmup={spec.warmup}. The run fixes steps as it goes."
        )
        return
    schedule = schedule_of(spec)
    phases = {
        "warmup": (0, schedule.warmup),
        "stable": (schedule.warmup, schedule.decay_start),
        f"{schedule.shape} decay": (schedule.decay_start, schedule.steps),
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
