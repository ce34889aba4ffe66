"""What is shown of the prepared data."""

from __future__ import annotations

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset
from ivme_train.data.prepare import with_own_keys
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.reporting.terminal import Terminal, literal, plain_table
from ivme_train.runs.history import mixture_of


def show_data(terminal: Terminal, data: Dataset, spec: RunSpec, steps: int) -> None:
    facts = data.facts
    mixture = mixture_of(RunSpec.of(spec, steps=max(steps, spec.warmup), minutes=None), data)
    epochs = steps * spec.batch_size / sum(own.windows for own in mixture.batches.values())
    origin = "" if spec.data.path or spec.data.sources else " of Python's standard library"
    kind = (
        "conversations" if all(source.is_chat for source in data.sources.values()) else "documents"
    )
    terminal.notice(f"Data: {facts['documents']:,} {kind}, {facts['bytes']:,} bytes{origin}")
    terminal.notice(
        f"Tokens: {facts['train_tokens']:,} for training ({epochs:,.2f} epochs), "
        f"{facts['val_tokens']:,} for validation"
    )
    if spec.data.sources:
        _show_sources(terminal, data, mixture, steps)
    for name, source in data.sources.items():
        for show, lines in ((terminal.notice, source.notes), (terminal.warning, source.warnings)):
            for line in lines:
                show(f"{name}: " * bool(name) + with_own_keys(line, name))
    for name, repeats in mixture.epochs(steps).items():
        if repeats > MANY_EPOCHS and (name or not spec.model.dropout):
            what = f"the source {name}" if name else "the data"
            cure = "lower its weight" if name else "try model=auto" * (not spec.init_from)
            terminal.warning(
                f"The run repeats {what} {repeats:,.1f} times, so the model may memorise it. "
                f"Add text{', ' if cure else ' or '}shorten the run{f', or {cure}' * bool(cure)}."
            )
    if facts["val_duplicates"]:
        terminal.warning(
            f"{facts['val_duplicates']:,} of {facts['val_documents']:,} validation documents have "
            "exact duplicates in the training text, which flatters the validation loss."
        )


def _show_sources(terminal: Terminal, data: Dataset, mixture: Mixture, steps: int) -> None:
    table = plain_table(["source"], ["documents", "tokens", "share", "in the decay", "epochs"])
    for name, epochs in mixture.epochs(steps).items():
        sizes = (f"{data.sources[name].facts[key]:,}" for key in ("documents", "train_tokens"))
        shares = (f"{float(d.shares.get(name, 0)):.1%}" for d in (mixture.stable, mixture.decay))
        table.add_row(literal(name), *sizes, *shares, f"{epochs:,.2f}")
    terminal.console.print("", table, "")
