"""Writes the README.md of an export: what the model is, its data, and how to repeat the run.

A card gets published, so it says only what the run's files establish, and leaves out the rest. It
names no folder of the author's disk. All text that a user chose stands in code spans or blocks,
where Markdown and HTML have no effect.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from ivme_train.config.run import RunSpec
from ivme_train.data import portable
from ivme_train.data.read import hub
from ivme_train.errors import InputError
from ivme_train.hf.export_hf import transformers_class
from ivme_train.hf.remote_code import CODE_FILE
from ivme_train.hf.repeat import public_settings, repeating_command
from ivme_train.runs.records import Record
from ivme_train.runs.trained import Trained
from ivme_train.text import printable

TITLE = "A language model trained with ivme-train"
NFC_LIMIT = (
    "This model learned from text in Unicode's normal form NFC, and llama.cpp does not normalize. "
    "Bring prompts to NFC first if they may have combining marks or Indic scripts."
)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
RECIPE_KEYS = (
    *("lr", "adamw_lr", "lr_scale", "steps", "warmup", "decay_frac", "batch_size", "seq_len"),
    *("grad_clip", "softmax_samples", "seed", "precision", "model", "optim", "schedule"),
    *("counts", "weight_average"),
)


def model_card(trained: Trained, gguf_name: str | None = None) -> str:
    """Return the card's text. `gguf_name` is the name of the file, if the export is a GGUF."""
    spec, step = trained.checkpoint.spec, trained.checkpoint.step
    settings = public_settings(spec)
    sources = settings["data"]["sources"] or {"": settings["data"]}
    for name, part in spec.data.parts().items():
        with contextlib.suppress(InputError):  # A prepared folder may be damaged by now.
            paths = [*(sources[name]["path"] or ()), *portable.hub_paths(part)]
            sources[name]["path"] = list(dict.fromkeys(paths))
    scores = _scores(trained)
    sections = [
        f"---\n{_metadata(spec, sources, scores, bool(gguf_name)).to_yaml()}\n---",
        f"# {TITLE}",
        _origin(trained, settings["init_from"]),
        worse_than_parent(trained),
        "## Use",
        _use(trained, gguf_name),
        "## Results",
        _results(trained, scores),
        _method(trained, bool(gguf_name)) if scores else "These weights have no validation score.",
        "## Training data",
        _sources(sources, scores, step * spec.step_tokens),
        "The tokens of conversations include prompts and padding." if _has_chats(trained) else "",
        "## Recipe",
        _command(trained),
        "The run had these settings when it saved these weights.",
        _block(_yaml({key: settings[key] for key in RECIPE_KEYS if key in settings}), "yaml"),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def worse_than_parent(trained: Trained) -> str | None:
    """Return a sentence that says so if these weights score worse than the run's parent did."""
    score, parent_score = _scores(trained).get("val_bpb"), _parent_score(trained)
    if not (score and parent_score and score > parent_score):
        return None
    return (
        f"This model is worse than its parent on the validation text: {score:.4f} bits per byte "
        f"against {parent_score:.4f}."
    )


def _scores(trained: Trained) -> Record:
    """Return the validation of exactly these weights, which is empty if they have none."""
    validations = trained.folder.log.validations()
    return next(
        (r for r in validations if r["step"] == trained.checkpoint.step and r["val_bpb"]), {}
    )


def _parent_score(trained: Trained) -> float | None:
    """Return the parent's bits per byte, unless the validation text may have changed since."""
    progress = trained.checkpoint.progress
    may_have_gained_sources = trained.folder.spec().data.sources and not _is_repeatable(trained)
    return None if may_have_gained_sources else progress.parent_val_bpb


def _is_repeatable(trained: Trained) -> bool:
    """Return whether the run has kept the text and the settings that it began with."""
    checkpoint = trained.checkpoint
    same_sources = checkpoint.spec.data.sources.keys() == trained.folder.spec().data.sources.keys()
    return checkpoint.progress.repeatable and same_sources


def _has_chats(trained: Trained) -> bool:
    return bool(trained.checkpoint.inputs.has_chats)


def _metadata(
    spec: RunSpec, sources: dict[str, Any], scores: Record, is_gguf: bool
) -> ModelCardData:
    """Return what the Hub shows and searches by."""
    addresses = (hub.ADDRESS.fullmatch(p) for s in sources.values() for p in s["path"] or ())
    datasets = sorted({a[1] for a in addresses if a and HUB_NAME.fullmatch(a[1])})
    is_on_hub = spec.init_from and HUB_NAME.fullmatch(spec.init_from)  # A local path is absolute.
    results = None
    if scores:
        result = EvalResult(
            task_type="text-generation",
            dataset_type="custom",
            dataset_name="The run's validation text",
            metric_type="bits_per_byte",
            metric_value=round(scores["val_bpb"], 4),
        )
        results = [result]
    return ModelCardData(
        library_name="gguf" if is_gguf else "transformers",
        pipeline_tag="text-generation",
        tags=["ivme-train"],
        datasets=datasets or None,
        base_model=spec.init_from if is_on_hub else None,
        model_name=TITLE if results else None,
        eval_results=results,
    )


def _origin(trained: Trained, parent: str | None) -> str:
    """Return the opening sentences, which say what kind of model this is."""
    start = f"fine-tuned from {_code(parent)}" if parent else "trained from scratch"
    if _has_chats(trained):
        return (
            f"A chat model, {start} on data with conversations, in which it learned to give the "
            "assistant's replies. This run did nothing else to make it safe."
        )
    text = "A base model, trained from scratch to continue text like the data below."
    if parent:
        text = f"{_code(parent)}, trained further on plain text."
    if trained.tokenizer.settings.chat_template:
        text += " It has a chat template, but this run did not use it."
    return text


def _use(trained: Trained, gguf_name: str | None) -> str:
    """Return the section on loading the model."""
    if gguf_name:
        command = _block(shlex.join(["llama-server", "-m", gguf_name, "--jinja"]), "bash")
        return f"{command}\n\n{NFC_LIMIT}" if trained.tokenizer.normalizes_to_nfc else command
    stock = transformers_class(trained.model.config)
    if stock:
        text, trust = f"It needs no remote code, and loads as a stock {stock}.", ""
    else:
        text, trust = f"Loading it runs {CODE_FILE}.", ", trust_remote_code=True"
    prompt = (
        '[{"role": "user", "content": "Hello"}]' if _has_chats(trained) else '"Once upon a time"'
    )
    code = (
        "from transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", "FOLDER_OR_HUB_NAME"{trust})\n'
        f'print(generate({prompt})[0]["generated_text"])'
    )
    return f"{text}\n\n{_block(code, 'python')}"


def _results(trained: Trained, scores: Record) -> str:
    """Return the table of sizes and scores."""
    step = trained.checkpoint.step
    rows = [
        ["Parameters", f"{sum(p.numel() for p in trained.model.parameters()):,}"],
        ["Context", f"{trained.model.config.context:,} tokens"],
        ["Steps", f"{step:,}"],
        ["Tokens in their batches", f"{step * trained.checkpoint.spec.step_tokens:,}"],
    ]
    figures = {
        "Validation loss (nats per token)": scores.get("val_loss"),
        "Validation bits per byte": scores.get("val_bpb"),
        "Its standard error": scores.get("val_bpb_stderr"),
        "Bits per byte on the part that is not in the training text": scores.get("clean_val_bpb"),
        "The parent's bits per byte": _parent_score(trained) if scores else None,
    }
    rows += [[name, f"{value:.4f}"] for name, value in figures.items() if value is not None]
    return _table(["", ""], rows)


def _method(trained: Trained, is_gguf: bool) -> str:
    """Return the paragraph that says how the scores were measured, and on what."""
    spec = trained.checkpoint.spec
    facts = trained.folder.summary().get("data", {})
    amount = f"{facts['val_bytes']:,} bytes of " if facts.get("val_bytes") else ""
    sentences = [
        f"The scores are the cross-entropy on {amount}validation text, of which the model read at "
        f"most {spec.seq_len:,} tokens at once."
    ]
    # We take overlap out of the text that we hold out ourselves. A val_path is scored as it is.
    parts = spec.data.parts().values()
    was_given = any(part.val_path for part in parts)
    if was_given and facts.get("overlap_bytes"):
        sentences.append(
            "Validation text is also in the training text, which can flatter the model."
        )
    elif _is_repeatable(trained) and facts.get("held_out_bytes"):
        sentences.append("That text was held out of this run's training.")
    sentences.append(
        "Bits per byte divide the total by the text's size in UTF-8, so they compare across "
        "tokenizers."
    )
    if _has_chats(trained):
        sentences.append("In a conversation, only the assistant's replies count.")
    if is_gguf:
        sentences.append("The scores were measured before the weights were rounded for this file.")
    return " ".join(sentences)


def _command(trained: Trained) -> str | None:
    """Return the command that repeats the run, if a fresh run would take the same steps."""
    spec, step = trained.checkpoint.spec, trained.checkpoint.step
    if spec.minutes:  # The run may have fixed its steps since.
        spec = trained.folder.spec()
    words = repeating_command(spec) if _is_repeatable(trained) and spec.steps else None
    if not words:
        return None
    version = trained.folder.summary().get("versions", {}).get("ivme-train")
    program = f"ivme-train {_code(version)}" if version else "the same ivme-train"
    text = (
        f"Given the same files and {program}, this command repeats the run up to rounding. Local "
        "files appear without their folders."
    )
    if step != spec.steps:
        text += f" These weights are from its step {step:,}."
    return f"{text}\n\n{_block(shlex.join(words), 'bash')}"


def _sources(sources: dict[str, Any], scores: Record, tokens: int) -> str:
    """Return the table of the training data, with a row for each source."""
    rows = []
    for name, source in sources.items():
        own = scores.get("sources", {}).get(name, {}) if name else scores | {"tokens_seen": tokens}
        weight = "by size" if source.get("weight") is None else f"{source['weight']:g}"
        if source.get("decay_weight") is not None:
            weight += f", then {source['decay_weight']:g} in the decay"
        seen, bits = own.get("tokens_seen"), own.get("val_bpb")
        rows.append(
            [
                _code(name) if name else "all",
                ", ".join(map(_code, source["path"] or ())) or "Python's standard library",
                weight if name else "1",
                f"{seen:,}" if isinstance(seen, int) else "-",
                f"{bits:.4f}" if bits else "-",
            ]
        )
    return _table(["Source", "Files", "Weight", "Tokens seen", "Bits per byte"], rows)


def _yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True).rstrip()


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def _fence(text: str, least: int) -> str:
    """Return more backticks than the text has in a row, so that the text cannot close them."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    line = printable(text).replace("\n", r"\n")
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{printable(text)}\n{fence}"
