"""The model that a run trains: the configured one, a parent's, or the one that it began with."""

from __future__ import annotations

import dataclasses

from ivme_train.config.ignored import idle_groups
from ivme_train.config.model import ModelConfig
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.planning.sources import Sources
from ivme_train.runs.checkpoint import Checkpoint
from ivme_train.runs.folder import RunFolder

SHORT_CONTEXT, LONGEST_FOR_TEXT = 256, 1024
FEWEST_BYTES_A_TOKEN = 2  # English has about 4, but other scripts and code have fewer


def model_and_tokenizer(
    config: Config,
    folder: RunFolder,
    begun: Checkpoint | None,
    sources: Sources,
    listener: Listener,
) -> tuple[ModelConfig, Tokenizer | None]:
    model, names = config.model, (config.init_from, config.tokenizer.name)
    # The run's own copy comes first, because what it was made from may be gone.
    own = begun and folder.read_tokenizer(begun.inputs.tokenizer_sha256)
    if begun and own and names == (begun.spec.init_from, begun.spec.tokenizer.name):
        if config.init_from:
            return begun.spec.model, own
        size = (begun.spec.model if config.tokenizer.name else model).vocab_size
        return dataclasses.replace(model, vocab_size=size), own
    if config.init_from:
        parent = sources.parent(config.init_from, listener)
        model, tokenizer, rows = parent.model, parent.tokenizer, parent.model.vocab_size
    elif config.tokenizer.name:
        tokenizer, rows = sources.tokenizer(config.tokenizer.name), 0
    else:
        return model, None
    if config.data.version == 1:
        tokenizer = Tokenizer(tokenizer.json)
    elif sources.has_chats(config.data, listener):
        tokenizer = with_chatml(tokenizer)
    return dataclasses.replace(model, vocab_size=max(rows, tokenizer.size)), tokenizer


def finetune_length(
    config: Config, saved: RunSpec | None, sources: Sources, listener: Listener
) -> int:
    """The parent's context, unless it is long and the data has no use for that."""
    if not config.init_from:
        raise InputError("recipe=finetune needs a model to start from. Add init_from=RUN.")
    if saved:
        return saved.seq_len
    context = sources.parent(config.init_from, listener).context
    if context <= SHORT_CONTEXT or config.data.version < 3:
        return context
    tokens = sources.longest_bytes(config.data, listener) / FEWEST_BYTES_A_TOKEN
    if not sources.has_chats(config.data, listener):  # plain text can be cut anywhere
        in_all = sources.text_bytes(config.data, listener) / FEWEST_BYTES_A_TOKEN
        tokens = min(tokens, in_all / config.batch_size, LONGEST_FOR_TEXT)
    return min(context, max(SHORT_CONTEXT, 1 << int(tokens - 1).bit_length()))


def with_model(config: Config, model: ModelConfig) -> Config:
    """A rule that this model has no use for is no part of the run."""
    if config.seq_len and config.seq_len > model.context:
        fix = "" if config.init_from else f", or add model.context={config.seq_len}"
        raise InputError(
            f"seq_len={config.seq_len} is more than the model's context of {model.context}. "
            f"Lower it{fix}."
        )
    if model._target_:
        from ivme_train.model.build import empty_model
        from ivme_train.optim.groups import rules_for_any_model

        empty = empty_model(model)
        rules = rules_for_any_model(empty, empty.head, config.optim.groups)
    else:
        rules = {n: rule for n, rule in config.optim.groups.items() if n not in idle_groups(model)}
    return Config.of(
        config,
        seq_len=config.seq_len or model.context,
        model=dataclasses.replace(model, dropout=config.model.dropout),
        optim=dataclasses.replace(config.optim, groups=rules),
    )
