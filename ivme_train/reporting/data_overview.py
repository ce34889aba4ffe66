"""Shows the prepared data: its sizes, its warnings, and records as the model is given them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from ivme_train.config.run import RunSpec
from ivme_train.data.batch.mixture import Mixture
from ivme_train.data.dataset import Dataset, Facts, MaskedTokens, Source
from ivme_train.data.texts import with_own_keys
from ivme_train.planning.lengths import MANY_EPOCHS
from ivme_train.reporting.terminal import Terminal, literal, plain_table
from ivme_train.runs.history import mixture_of
from ivme_train.text import printable

# Below this, the standard error of a score is more than about 3% of it.
FEWEST_VALIDATION_BYTES = 2000


def show_data(terminal: Terminal, data: Dataset, spec: RunSpec, steps: int) -> None:
    """Print the sizes of the data for a run of `steps`, and warn of too little or repeated text."""
    facts = data.facts
    mixture = mixture_of(RunSpec.of(spec, steps=max(steps, spec.warmup), minutes=None), data)
    epochs = steps * spec.batch_size / sum(own.windows for own in mixture.batches.values())
    origin = "" if spec.data.path or spec.data.sources else " of Python's standard library"
    kind = "conversations" if all(s.is_chat for s in data.sources.values()) else "documents"
    terminal.notice(f"Data: {facts.documents:,} {kind}, {facts.bytes:,} bytes{origin}")
    terminal.notice(
        f"Tokens: {facts.train_tokens:,} for training ({epochs:,.2f} epochs), "
        f"{facts.val_tokens:,} for validation"
    )
    terminal.notice(f"Held out: {_held_out(data, spec)}")
    if spec.data.sources:
        _show_sources(terminal, data, mixture, steps)
    for name, source in data.sources.items():
        for show, lines in ((terminal.notice, source.notes), (terminal.warning, source.warnings)):
            for line in lines:
                show(f"{name}: {with_own_keys(line, name)}" if name else line)
    for name, repeats in mixture.epochs(steps).items():
        if repeats > MANY_EPOCHS and (name or not (spec.model.dropout or spec.repeats.dropout)):
            what, fix = "the data", "Add text, shorten the run, or try model=auto"
            if name:
                what, fix = f"the source {name}", "Add text, shorten the run, or lower its weight"
            elif spec.init_from or spec.auto:
                fix = "Add text or shorten the run"
            terminal.warning(
                f"The run repeats {what} {repeats:,.1f} times, so the model may memorise it. {fix}."
            )
    if 0 < facts.val_bytes < FEWEST_VALIDATION_BYTES:
        fix = "give it more validation text"
        if not any(
            part.val_path or part.val_fraction == 0.5 for part in spec.data.parts().values()
        ):
            fix = "add text or raise data.val_fraction"
        if spec.data.val_max_bytes < FEWEST_VALIDATION_BYTES:
            fix = "raise data.val_max_bytes"
        terminal.warning(
            f"Only {facts.val_bytes:,} bytes are scored, too little text for a reliable "
            f"score, so {fix}."
        )
    for name, source in data.sources.items():
        _show_overlap(terminal, name, source)


def _held_out(data: Dataset, spec: RunSpec) -> str:
    """Return how much of the data is kept from training."""
    facts = Facts.total([(own.unfiltered or own).facts for own in data.sources.values()])
    if data.has_chats and not spec.data.sources:
        count = facts.val_documents
        return f"{facts.val_bytes:,} bytes of replies, from {count:,} of the conversations"
    share = facts.val_tokens / (facts.val_tokens + facts.train_tokens)
    return f"{facts.val_bytes:,} bytes, {share:.2%} of the tokens"


def _show_overlap(terminal: Terminal, name: str, source: Source) -> None:
    """Say how much of a source's held-out text was or will be trained on."""
    facts, prefix = source.facts, f"{name}: " if name else ""
    amount = f"{facts.overlap_bytes:,} of the {facts.held_out_bytes:,} held-out bytes"
    if not facts.val_bytes:
        message = (
            "There will be no validation score, because all the text that could be held out "
            "overlaps what this run or its parent trains on. Add new text as data.val_path."
        )
        terminal.warning(prefix + with_own_keys(message, name))
    elif source.clean:
        rest = "A score without them is given beside it."
        terminal.warning(
            f"{prefix}{amount} overlap the training text, which flatters the score. "
            + (rest if source.clean.facts.val_bytes else "Nothing else is left to score.")
        )
    elif facts.overlap_bytes:
        terminal.notice(
            f"{prefix}Left out of the score: {amount}, which repeat or overlap a training text."
        )


def _show_sources(terminal: Terminal, data: Dataset, mixture: Mixture, steps: int) -> None:
    table = plain_table(["source"], ["documents", "tokens", "share", "in the decay", "epochs"])
    for name, epochs in mixture.epochs(steps).items():
        sizes = (
            f"{getattr(data.sources[name].facts, key):,}" for key in ("documents", "train_tokens")
        )
        shares = (f"{float(d.shares.get(name, 0)):.1%}" for d in (mixture.stable, mixture.decay))
        table.add_row(literal(name), *sizes, *shares, f"{epochs:,.2f}")
    terminal.console.print("", table, "")


def show_records(terminal: Terminal, data: Dataset, seq_len: int, count: int) -> None:
    """Print the first `count` records of each source, with their scored tokens marked.

    It decodes the training tokens themselves, so it shows what the model is given.
    """
    for name, source in data.sources.items():
        records = _documents(source, seq_len + 1, data.tokenizer.end_id)
        if source.is_chat:
            records = _conversations(source)
        for number, (ids, loss_mask) in enumerate(itertools.islice(records, count), 1):
            scored, shown = loss_mask.sum(), Text()
            pairs = zip(ids.tolist(), loss_mask.tolist(), strict=True)
            for is_scored, run in itertools.groupby(pairs, lambda pair: pair[1]):
                tokens = [token for token, _ in run]
                text = printable(data.tokenizer.backend.decode(tokens, skip_special_tokens=False))
                shown.append(f"«{text}»" if is_scored else text, "green" if is_scored else "dim")
            title = f"Record {number} of {name}" if name else f"Record {number}"
            terminal.notice(f"\n{title}: {len(ids):,} tokens, {scored:,} of them «scored»")
            terminal.console.print(shown, soft_wrap=True)


def _conversations(source: Source) -> Iterator[MaskedTokens]:
    """Yield the training conversations, each up to its last scored token."""
    for ids, loss_mask in source.conversations("train"):
        stop = np.flatnonzero(loss_mask)[-1] + 1
        yield MaskedTokens(ids[:stop], loss_mask[:stop])


def _documents(source: Source, size: int, end_id: int) -> Iterator[MaskedTokens]:
    """Yield the first `size` tokens of each training document."""
    tokens, document = source.tokens("train"), list[int]()
    for start in range(0, len(tokens), 2**16):
        for position, token in enumerate(tokens[start : start + 2**16].tolist(), start + 1):
            if len(document) < size:
                document.append(token)
            if token == end_id or position == len(tokens):
                yield MaskedTokens(np.array(document), np.ones(len(document), bool))
                document = []
