"""A conversation with a model, which forgets its oldest exchanges when the context fills."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ivme_train.data.read.conversations import Message
from ivme_train.data.tokenize.template import encode_chat
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.inference.sampling import Sampling, checked, stream_ids
from ivme_train.runs.trained import Trained


class Chat:
    def __init__(self, trained: Trained, sampling: Sampling, system: str | None = None) -> None:
        if not trained.tokenizer.settings.chat_template:
            raise InputError(
                "This model has not learned to chat. Use ivme-train sample, or teach it: "
                f"ivme-train recipe=finetune init_from={trained.folder.path} data.path=chats.jsonl"
            )
        self._trained, self._sampling = trained, sampling
        self._system = [{"role": "system", "content": checked(system)}] if system else []
        self.messages: list[Message] = []

    def reply(self, message: str, listener: Listener) -> Iterator[str]:
        """As much of the reply as the caller takes stays in the conversation."""
        model, tokenizer = self._trained.model, self._trained.tokenizer
        self.messages.append({"role": "user", "content": checked(message)})
        room = model.config.context - min(self._sampling.length, model.config.context // 4)
        count = len(self.messages)
        while len(ids := self._prompt()) > room and len(self.messages) > 1:
            del self.messages[:2]
        if len(ids) >= model.config.context:
            listener.warning("The message is longer than the context. The model sees only its end.")
        elif len(self.messages) < count:
            listener.notice("The context is full, so the oldest exchange is forgotten.")
        self.messages.append(answer := {"role": "assistant", "content": ""})
        seed = self._sampling.seed
        sampling = dataclasses.replace(
            self._sampling, seed=None if seed is None else seed + count - 1
        )
        for text in stream_ids(model, tokenizer, ids, sampling, starts_text=False):
            answer["content"] += text
            yield text

    def _prompt(self) -> list[int]:
        tokenizer, messages = self._trained.tokenizer, self._system + self.messages
        ids = encode_chat(tokenizer, messages, prompting=True)[0]
        if ids != encode_chat(tokenizer, messages)[0]:
            return ids
        # The template has no opening of its own for a reply, so take that of a made-up one.
        ids, scored = encode_chat(tokenizer, [*messages, {"role": "assistant", "content": "a"}])
        last = max((i for i in range(1, len(ids)) if scored[i] and not scored[i - 1]), default=None)
        return ids[:last]
