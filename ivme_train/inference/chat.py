"""A conversation with a model, which forgets its oldest exchanges when the context fills."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ivme_train.data.read.conversations import Message
from ivme_train.data.tokenize.template import encode_chat
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.inference.sampling import Sampling, checked, stream_ids
from ivme_train.runs.trained import LanguageModel, stopping_after_replies
from ivme_train.text import command_line


class Chat:
    """Holds the messages so far, and gives the model's reply to each new one."""

    def __init__(
        self, opened: LanguageModel, sampling: Sampling, system: str | None = None
    ) -> None:
        if not opened.tokenizer.settings.chat_template:
            teach = ("recipe=finetune", f"init_from={opened.name}", "data.path=chats.jsonl")
            raise InputError(
                "This model has not learned to chat. Use ivme-train sample, or teach it: "
                + command_line("ivme-train", *teach)
            )
        self._model = opened.model
        self._tokenizer = stopping_after_replies(opened.tokenizer)
        self._sampling = sampling
        self._system = [{"role": "system", "content": checked(system)}] if system else []
        self.messages: list[Message] = []

    @classmethod
    def after(cls, opened: LanguageModel, sampling: Sampling, turns: list[Message]) -> Chat:
        """Return a chat in which these turns have been said. A system turn is never forgotten."""
        has_system = bool(turns) and turns[0]["role"] == "system"
        chat = cls(opened, sampling, turns[0]["content"] if has_system else None)
        chat.messages = list(turns[1:] if has_system else turns)
        return chat

    def reply(self, message: str, listener: Listener) -> Iterator[str]:
        """Yield the reply in parts. As much of it as the caller takes stays in the conversation."""
        model, tokenizer = self._model, self._tokenizer
        self.messages.append({"role": "user", "content": checked(message)})
        room = model.config.context - min(self._sampling.length, model.config.context // 4)
        count = len(self.messages)
        ids = self._prompt()
        while len(ids) > room and len(self.messages) > 1:
            del self.messages[:2]
            ids = self._prompt()
        if len(ids) >= model.config.context:
            listener.warning("The message is longer than the context. The model sees only its end.")
        elif len(self.messages) < count:
            listener.notice("The context is full, so the oldest exchange is forgotten.")
        answer = {"role": "assistant", "content": ""}
        self.messages.append(answer)
        sampling = self._sampling
        if sampling.seed is not None:  # Each reply gets other random numbers.
            sampling = dataclasses.replace(sampling, seed=sampling.seed + count - 1)
        for text in stream_ids(model, tokenizer, ids, sampling, starts_text=False):
            answer["content"] += text
            yield text

    def _prompt(self) -> list[int]:
        """Return the ids of the conversation so far, up to where the next reply begins."""
        tokenizer, messages = self._tokenizer, self._system + self.messages
        ids = encode_chat(tokenizer, messages, prompting=True)[0]
        if ids != encode_chat(tokenizer, messages)[0]:
            return ids
        # The template has no opening of its own for a reply, so take that of a made-up one.
        ids, scored = encode_chat(tokenizer, [*messages, {"role": "assistant", "content": "a"}])
        last = max((i for i in range(1, len(ids)) if scored[i] and not scored[i - 1]), default=None)
        return ids[:last]
