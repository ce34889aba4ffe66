"""From what was asked for to what runs. It reads files, and writes only to the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ivme_train.config.checks import Call, check
from ivme_train.config.identity import THE_RUN
from ivme_train.config.ignored import idle_groups
from ivme_train.config.model import ModelConfig
from ivme_train.config.optim import GroupRule, OptimConfig
from ivme_train.config.roles import Role
from ivme_train.config.run import Config, RunSpec
from ivme_train.data.dataset import Dataset
from ivme_train.data.split.record import HeldOutRecord
from ivme_train.data.texts import in_source, with_own_keys
from ivme_train.data.tokenize.template import with_chatml
from ivme_train.data.tokenize.tokenizer import Tokenizer
from ivme_train.errors import InputError
from ivme_train.events import Listener
from ivme_train.planning import cost, lengths
from ivme_train.planning.sizing import sized, sized_as_before
from ivme_train.planning.sources import Sources, TokenCounts, locate_inputs
from ivme_train.runs import own_code
from ivme_train.runs.checkpoint import Checkpoint, Inputs
from ivme_train.runs.claim import output_path
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.history import schedule_of
from ivme_train.runs.run import Run
from ivme_train.runs.start import refuse_other_settings
from ivme_train.runtime.machine import Machine

# A fine-tune's automatic seq_len is never below the first, nor above the second for plain text.
SHORT_CONTEXT = 256
LONGEST_FOR_TEXT = 1024
DENSE_TEXT_FACTOR = 2  # code and other scripts take up to twice as many tokens as English

# What needs torch is imported late, so that preparing the data does not wait for it.


@dataclass(frozen=True)
class Earlier:
    """What an earlier command settled about a run. Resolving it again keeps those choices."""

    spec: RunSpec
    checkpoint: Checkpoint | None = None  # the newest one
    tokenizer: Tokenizer | None = None  # the run's own copy of the one that it was trained with

    @classmethod
    def read(cls, folder: RunFolder) -> Earlier | None:
        """Return what the run in this folder has settled, or None if it holds no run."""
        spec = folder.saved_spec()
        if spec is None:
            return None
        checkpoint = folder.newest_checkpoint()
        if checkpoint is None:
            return cls(spec)
        return cls(spec, checkpoint, folder.read_tokenizer(checkpoint.inputs.tokenizer_sha256))


def resolve(
    config: Config,
    sources: Sources,
    listener: Listener,
    earlier: Earlier | None = None,
    *,
    machine: Machine | None = None,
    resuming: bool = False,
) -> Run:
    """Make every choice that the config leaves open, and prepare the run's tokens.

    Without a `machine`, it measures this one, and checks that the run fits in its memory.
    `resuming` says that the config is the earlier run's own, perhaps with some keys changed.
    """
    saved = earlier.spec if earlier else None
    if earlier and earlier.checkpoint:  # Edited code could fail in any of the steps below.
        code = earlier.checkpoint.inputs.code_sha256
        own_code.refuse_changed_code(code, own_code.own_targets(config), Path(earlier.spec.out))
    must_fit = machine is None and not saved  # a run that has begun keeps its micro-batch
    if machine is None:
        from ivme_train.planning.this_machine import this_machine

        machine = this_machine(config, listener, saved)
    spec, tokenizer = choose_spec(config, sources, listener, machine, earlier, resuming, must_fit)
    _check_optimizers(spec)
    if saved and saved.out == spec.out:  # this refusal should not wait for tokenizing
        fixed = (Role.DEFINES,) if resuming else THE_RUN
        refuse_other_settings(RunFolder.of(spec), saved, spec, fixed)

    data = sources.dataset(spec, tokenizer, listener, _held_out(spec, earlier, listener))
    _refuse_short_text(data, spec.seq_len)
    tokens = TokenCounts.of(data)
    inputs = Inputs.of(data, spec.data, _parent_sha256(spec, sources, earlier))
    return Run(
        spec=spec,
        machine=machine,
        data=data,
        inputs=dataclasses.replace(inputs, code_sha256=own_code.code_hashes(spec)),
        expected_steps=lengths.expected_steps(spec, tokens, machine),
        most_steps=lengths.most_steps(spec, tokens),
        step_seconds=cost.step_seconds(spec, machine),
        steps_per_validation=cost.steps_per_validation(spec, tokens.validation),
    )


def resolve_data(
    config: Config, listener: Listener, machine: Machine | None
) -> tuple[RunSpec, Dataset, int]:
    """Return only the spec, the tokens and the expected steps, for which torch is seldom needed."""
    if machine is None:
        run = resolve(config, Sources(), listener)
        return run.spec, run.data, run.expected_steps
    sources = Sources()
    config = Config.of(config, eval_from=None)  # Choosing it would count the model's FLOPs.
    spec, tokenizer = choose_spec(config, sources, listener, machine)
    data = sources.dataset(spec, tokenizer, listener)
    _refuse_short_text(data, spec.seq_len)
    return spec, data, lengths.expected_steps(spec, TokenCounts.of(data), machine)


def choose_spec(
    config: Config,
    sources: Sources,
    listener: Listener,
    machine: Machine,
    earlier: Earlier | None = None,
    resuming: bool = False,
    must_fit: bool = False,
) -> tuple[RunSpec, Tokenizer | None]:
    """Return the spec with every choice made, and its tokenizer unless that has to be trained.

    It asks `sources` only for sizes, so it can plan for text that has not been downloaded.
    """
    saved = earlier.spec if earlier else None
    begun = earlier.checkpoint if earlier else None
    choices: dict[str, Any] = {"out": str(output_path(config.out))}
    choices |= locate_inputs(config, saved, listener)
    choices |= _runtime(config, machine)
    if saved and not resuming and not config.micro_batch_size:  # in a resume, null was typed
        choices["micro_batch_size"] = saved.micro_batch_size
    if begun and choices["init_from"] and not resuming:
        # Opening the parent shows whether it has changed. A run that has begun can do without it.
        with contextlib.suppress(InputError):
            sources.parent(choices["init_from"], listener)

    draft = Config.of(config, **choices)
    if config.auto and saved:
        draft = sized_as_before(draft, saved)
    elif config.auto:
        draft = sized(draft, sources, listener, machine)

    # The micro-batch and the length depend on the final model, so they come last.
    model, tokenizer = _model_and_tokenizer(draft, sources, listener, earlier)
    seq_len = _sequence_length(draft, model, tokenizer, sources, listener, saved)
    draft = Config.of(draft, model=model, seq_len=seq_len, optim=_optim_for(model, draft.optim))
    micro_batch_size = draft.micro_batch_size
    if must_fit:
        from ivme_train.planning import memory

        micro_batch_size = memory.checked_micro_batch(draft, machine)

    def count_tokens() -> TokenCounts:
        return sources.token_counts(draft, tokenizer, listener, _held_out(draft, earlier, listener))

    length = lengths.choose_length(draft, machine, saved, begun, count_tokens)
    return RunSpec.of(draft, micro_batch_size=micro_batch_size, **length), tokenizer


def _held_out(config: Config, earlier: Earlier | None, listener: Listener) -> HeldOutRecord | None:
    """Return the record of the text that the run has held out, if it has trained at all."""
    if earlier and earlier.checkpoint:
        return RunFolder.of(earlier.spec).held_out(config.data, listener)
    return None


def _runtime(config: Config, machine: Machine) -> dict[str, Any]:
    return {
        "device": machine.device,
        "precision": machine.precision,
        "compile": machine.compile,
        "threads": machine.threads,
        "tf32": config.tf32 and machine.device == "cuda",
    }


def _model_and_tokenizer(
    config: Config, sources: Sources, listener: Listener, earlier: Earlier | None
) -> tuple[ModelConfig, Tokenizer | None]:
    """Return the model with its final vocabulary, and the tokenizer if there is one already."""
    dropout = config.model.dropout  # the one setting of the model that a fine-tune may change

    # The run's own tokenizer comes first, because what it was made from may be gone.
    if earlier and earlier.checkpoint and earlier.tokenizer:
        trained = earlier.checkpoint.spec
        if (config.init_from, config.tokenizer.name) == (trained.init_from, trained.tokenizer.name):
            model = config.model
            if config.init_from:
                model = dataclasses.replace(trained.model, dropout=dropout)
            elif config.tokenizer.name:
                model = dataclasses.replace(model, vocab_size=trained.model.vocab_size)
            return model, earlier.tokenizer

    if config.init_from:
        parent = sources.parent(config.init_from, listener)
        model, tokenizer = parent.model, parent.tokenizer
        embedding_rows = parent.model.vocab_size
    elif config.tokenizer.name:
        model, tokenizer = config.model, sources.tokenizer(config.tokenizer.name)
        embedding_rows = 0
    else:
        return config.model, None
    if any(text.has_chats for text in sources.text_sizes(config.data, listener).values()):
        tokenizer = with_chatml(tokenizer)
    vocab_size = max(embedding_rows, tokenizer.size)
    return dataclasses.replace(model, vocab_size=vocab_size, dropout=dropout), tokenizer


def _sequence_length(
    config: Config,
    model: ModelConfig,
    tokenizer: Tokenizer | None,
    sources: Sources,
    listener: Listener,
    saved: RunSpec | None,
) -> int:
    """Return the given seq_len, the one that suits a fine-tune, or else the model's context."""
    if config.seq_len:
        if config.seq_len > model.context:
            fix = "" if config.init_from else f", or add model.context={config.seq_len}"
            raise InputError(
                f"seq_len={config.seq_len} is more than the model's context of {model.context}. "
                f"Lower it{fix}."
            )
        return config.seq_len
    if not config.inherit_seq_len:
        return model.context
    if not config.init_from:
        raise InputError("recipe=finetune needs a model to start from. Add init_from=RUN.")
    if saved:
        return saved.seq_len

    # A fine-tune takes its parent's context, unless that is long and the text has no use for it.
    context = sources.parent(config.init_from, listener).context
    if context <= SHORT_CONTEXT:
        return context
    assert tokenizer  # the parent's
    parts, needed = config.data.parts(), 0.0
    for name, text in sources.text_sizes(config.data, listener).items():
        if text.has_chats:
            with in_source(name):  # The last token of a window is only a target.
                needed = max(needed, sources.longest_conversation(parts[name], tokenizer) - 1)
        else:  # Plain text can be cut anywhere, and should fill a batch.
            one_row = text.tokens(model.vocab_size) / config.batch_size
            useful = DENSE_TEXT_FACTOR * min(text.longest_tokens(model.vocab_size), one_row)
            needed = max(needed, min(useful, LONGEST_FOR_TEXT))
    next_power_of_two = 1 << int(needed - 1).bit_length()
    return min(context, max(SHORT_CONTEXT, next_power_of_two))


def _optim_for(model: ModelConfig, optim: OptimConfig) -> OptimConfig:
    """Return the optimizer's settings with only the split rules that this model has a use for."""
    if model._target_:
        from ivme_train.model.build import empty_model
        from ivme_train.optim.groups import rules_for_any_model

        empty = empty_model(model)
        rules = rules_for_any_model(empty, empty.head, optim.groups)
    else:
        idle = idle_groups(model)
        rules = {name: rule for name, rule in optim.groups.items() if name not in idle}
    return dataclasses.replace(optim, groups=rules)


def _parent_sha256(spec: RunSpec, sources: Sources, earlier: Earlier | None) -> str | None:
    """Return the hash of the parent's weights: as they are now, or else as the run began."""
    parent = sources.opened_parent(spec.init_from)
    if parent:
        return parent.sha256
    return earlier.checkpoint.inputs.parent_sha256 if earlier and earlier.checkpoint else None


def _refuse_short_text(data: Dataset, seq_len: int) -> None:
    for name, count in data.train_tokens.items():
        if count <= seq_len:
            message = (
                f"The training text has {count:,} tokens, but one window needs "
                f"{seq_len + 1:,}. Give data.path more text, or lower seq_len."
            )
            raise InputError(with_own_keys(message, name))


def _check_optimizers(spec: RunSpec) -> None:
    """Raise now if a split rule, a custom optimizer or a custom schedule would fail later."""
    _check_groups(spec.model, tuple(spec.optim.groups.items()), json.dumps(spec.optim.custom))
    if spec.optim.muon._target_:
        from ivme_train.model.build import empty_model
        from ivme_train.optim.groups import split_parameters
        from ivme_train.optim.hybrid import check_own_muon

        check_own_muon(split_parameters(empty_model(spec.model), spec.optim.groups), spec.optim)
    if spec.schedule.custom and spec.steps:
        schedule = schedule_of(spec)
        for step in {0, spec.steps // 2, spec.steps - 1}:
            schedule.multiplier(step)


@functools.lru_cache(maxsize=256)  # most jobs of a sweep have the same model and rules
def _check_groups(
    model: ModelConfig, rules: tuple[tuple[str, GroupRule], ...], custom_json: str
) -> None:
    from ivme_train.model.build import empty_model
    from ivme_train.optim.custom import check_resumes
    from ivme_train.optim.groups import split_parameters

    groups = split_parameters(empty_model(model), dict(rules))
    for name, call in json.loads(custom_json).items():
        own_groups = [group for group in groups if group.rule.optimizer == name]
        if own_groups:
            check_resumes(name, check(Call, call), own_groups)
