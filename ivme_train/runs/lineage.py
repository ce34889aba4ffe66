"""The runs that a model has been through, whose training text it has seen."""

from __future__ import annotations

import contextlib
import os

from ivme_train.data.past_runs import PastRun
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.runs.trained import find_weights, own_tokenizer


def lineage(model: str | os.PathLike[str] | None, listener: Listener) -> list[PastRun]:
    """Return the run at this path, its parent and so on, as far as they are runs of ours."""
    runs: dict[str, PastRun] = {}
    while model:
        try:
            folder, checkpoint = find_weights(model, Listener())
            spec, tokenizer = folder.spec(), own_tokenizer(folder, checkpoint)
        except InputError:
            break
        name = str(folder.path)
        if name in runs:
            break
        held_out = None
        with contextlib.suppress(InputError):  # An old run's record is lost with its text.
            held_out = folder.held_out(spec.data, listener)
        runs[name] = PastRun(name, spec.data, tokenizer, held_out, listener)
        model = spec.init_from
    return list(runs.values())
