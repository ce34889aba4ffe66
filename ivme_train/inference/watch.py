"""Samples and benchmark scores during training. They leave the run exactly as it would be."""

from __future__ import annotations

import contextlib
import io
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ivme_train import targets
from ivme_train.config.watch import WatchConfig
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.inference.chat import Chat
from ivme_train.inference.sampling import Sampling, stream_text
from ivme_train.model.protocol import Model
from ivme_train.runs.trained import LanguageModel
from ivme_train.runtime.seeding import seeded

if TYPE_CHECKING:
    from ivme_train.inference.harness import Tasks


class Watcher:
    """Does what the `watch` settings ask. Making it checks the tasks, so make it early."""

    def __init__(self, config: WatchConfig, listener: Listener) -> None:
        self._config = config
        self._listener = listener
        self._tasks: Tasks | None = None
        for folder in sorted(config.task_folders):
            if not targets.is_allowed(folder):
                raise InputError(
                    f"watch.tasks names {folder}, whose definitions can run code. If you trust "
                    "them, resume with --trust."
                )
        if config.tasks:
            from ivme_train.inference import harness

            self._tasks = harness.Tasks(config.tasks)

    def __call__(
        self, model: Model, tokenizer: Tokenizer, window: int, as_chat: bool = False
    ) -> dict[str, Any]:
        """Return the samples and the tasks' scores. A failure is only a warning.

        With `as_chat`, each prompt is a user's message.
        """
        opened = LanguageModel("the run", model, tokenizer, window)
        samples: list[dict[str, str]] = []
        scores: dict[str, dict[str, float]] = {}
        with _undisturbed(model):
            try:
                for prompt in self._config.prompts or ():
                    samples.append(
                        {"prompt": prompt, "text": self._sample(opened, prompt, as_chat)}
                    )
            except Exception as error:
                self._listener.warning(f"Sampling for watch.prompts failed: {error}")
            try:
                scores = self._scores(opened)
            except Exception as error:
                self._tasks = None  # A download that fails can take minutes each time.
                self._listener.warning(f"watch.tasks is off until the run is resumed. {error}")
        return {"samples": samples, "tasks": scores}

    def _sample(self, opened: LanguageModel, prompt: str, as_chat: bool) -> str:
        sampling = Sampling(self._config.length, seed=0)
        if as_chat:
            return "".join(Chat(opened, sampling).reply(prompt, Listener()))
        return "".join(stream_text(opened.model, opened.tokenizer, prompt, sampling))

    def _scores(self, opened: LanguageModel) -> dict[str, dict[str, float]]:
        if not self._tasks:
            return {}
        # The harness's progress bars would break up the run's display.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return self._tasks.run(opened, self._config.limit, with_errors=False)


@contextlib.contextmanager
def _undisturbed(model: Model) -> Iterator[None]:
    """Put the model in eval mode. Afterwards, restore it and the generators that lm-eval seeds."""
    was_training = model.training
    python, numpy = random.getstate(), np.random.get_state()
    model.eval()
    try:
        with seeded(model.head.device, 0):
            yield
    finally:
        model.train(was_training)
        random.setstate(python)
        np.random.set_state(numpy)
