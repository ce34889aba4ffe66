"""Writes the README.md of an export: what the model is, its data, and how to repeat the run.

A card gets published, so it names no folder of the author's disk. All text that a user chose
stands in code spans or blocks, where Markdown and HTML have no effect.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

import yaml

from ivme_train.config.run import RunSpec
from ivme_train.data import portable
from ivme_train.data.read import hub
from ivme_train.errors import InputError
from ivme_train.hf.export_hf import transformers_class
from ivme_train.hf.remote_code import CODE_FILE
from ivme_train.runs.records import Record
from ivme_train.runs.trained import Trained
from ivme_train.text import printable

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
RECIPE_KEYS = (
    *("lr", "adamw_lr", "lr_scale", "steps", "warmup", "decay_frac", "batch_size", "seq_len"),
    *("grad_clip", "softmax_samples", "seed", "precision", "model", "optim", "schedule"),
    "counts",
)
TEXT_KEYS = ("separator", "text_field")  # Their values may look like paths, and are not.


def public_settings(spec: RunSpec) -> dict[str, Any]:
    """Return a run's settings, with each local path cut to the last parts that tell it apart."""
    paths = {p for part in spec.data.parts().values() for p in part.path or ()}
    paths |= {p for part in spec.data.parts().values() for p in part.val_path or ()}

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: v if key in TEXT_KEYS else public(v) for key, v in value.items()}
        if isinstance(value, list | tuple):
            return [public(item) for item in value]
        # This flavour of path reads both kinds of separator, wherever the run was made.
        if not (isinstance(value, str) and PureWindowsPath(value).root):
            return value
        parts = PureWindowsPath(value).parts[1:]
        others = [PureWindowsPath(path).parts for path in paths - {value}]
        length = 2 if value.endswith(portable.SUFFIX) else 1  # Prepared tokens need their folder.
        while length < len(parts) and any(o[-length:] == parts[-length:] for o in others):
            length += 1
        return "/".join(parts[-length:])

    settings: dict[str, Any] = public(spec.to_dict())
    return settings


def model_card(trained: Trained, command: Sequence[str], gguf_name: str | None = None) -> str:
    """Return the card's text. `gguf_name` is the name of the file, if the export is a GGUF."""
    spec, step = trained.checkpoint.spec, trained.checkpoint.step
    settings = public_settings(spec)
    sources = settings["data"]["sources"] or {"": settings["data"]}
    for name, part in spec.data.parts().items():
        with contextlib.suppress(InputError):  # A prepared folder may be damaged by now.
            paths = [*(sources[name]["path"] or ()), *portable.hub_paths(part)]
            sources[name]["path"] = list(dict.fromkeys(paths))
    scores = next(
        (r for r in trained.folder.log.validations() if r["step"] == step and r["val_bpb"]), {}
    )
    recipe = {key: settings[key] for key in RECIPE_KEYS}
    sections = [
        f"---\n{_yaml(_metadata(spec, sources, scores, bool(gguf_name)))}\n---",
        "# An İvme language model",
        _origin(trained, settings["init_from"]),
        "## Use",
        _use(trained, gguf_name),
        "## Results",
        _results(trained, scores),
        "## Training data",
        _sources(sources, scores, step * spec.step_tokens),
        "## Recipe",
        "This command repeats the run. Local files appear by their names alone.",
        _block(shlex.join(command), "bash"),
        _block(_yaml(recipe), "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(
    spec: RunSpec, sources: dict[str, Any], scores: Record, is_gguf: bool
) -> dict[str, Any]:
    """Return the card's metadata, as in https://huggingface.co/docs/hub/model-cards."""
    metadata: dict[str, Any] = {
        "library_name": "gguf" if is_gguf else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["ivme-train"],
    }
    addresses = (hub.ADDRESS.fullmatch(p) for s in sources.values() for p in s["path"] or ())
    datasets = sorted({a[1] for a in addresses if a and HUB_NAME.fullmatch(a[1])})
    if datasets:
        metadata["datasets"] = datasets
    if spec.init_from and HUB_NAME.fullmatch(spec.init_from):  # A local parent's path is absolute.
        metadata["base_model"] = spec.init_from
    if scores:
        result = {
            "task": {"type": "text-generation"},
            "dataset": {"name": "The run's validation text", "type": "custom"},
            "metrics": [{"type": "bits_per_byte", "value": round(scores["val_bpb"], 4)}],
        }
        metadata["model-index"] = [{"name": "An İvme language model", "results": [result]}]
    return metadata


def _origin(trained: Trained, parent: str | None) -> str:
    """Return the opening sentences, which say what kind of model this is."""
    if trained.checkpoint.inputs.has_chats:
        start = f"fine-tuned from {_code(parent)}" if parent else "trained from scratch"
        return (
            f"A chat model, {start} with ivme-train, on conversations in which only the "
            "assistant's turns were scored. That is no safety tuning."
        )
    if not parent:
        return (
            "A base model trained with ivme-train. It continues text, and has had no instruction "
            "or safety tuning."
        )
    text = (
        f"{_code(parent)}, trained further on plain text with ivme-train. No instruction or "
        "safety tuning was added."
    )
    if trained.tokenizer.settings.chat_template:
        text += " It keeps that model's chat template, but may chat less well now."
    return text


def _use(trained: Trained, gguf_name: str | None) -> str:
    """Return the section on loading the model."""
    if gguf_name:
        return _block(shlex.join(["llama-server", "-m", gguf_name, "--jinja"]), "bash")
    stock = transformers_class(trained.model.config)
    if stock:
        text, trust = f"It needs no remote code, and loads as a stock {stock}.", ""
    else:
        text, trust = f"Loading it runs {CODE_FILE}.", ", trust_remote_code=True"
    code = (
        "from transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", "FOLDER_OR_HUB_NAME"{trust})\n'
        'print(generate("Once upon a time")[0]["generated_text"])'
    )
    return f"{text}\n\n{_block(code, 'python')}"


def _results(trained: Trained, scores: Record) -> str:
    """Return the table of sizes and scores, and how the scores were measured."""
    spec, step, summary = trained.checkpoint.spec, trained.checkpoint.step, trained.folder.summary()
    rows = [
        ["Parameters", f"{sum(p.numel() for p in trained.model.parameters()):,}"],
        ["Context", f"{trained.model.config.context:,} tokens"],
        ["Steps", f"{step:,}"],
        ["Tokens seen", f"{step * spec.step_tokens:,}"],
    ]
    if not scores:
        return _table(["", ""], rows) + "\n\nThese weights were not validated."
    rows.append(["Validation loss (nats per token)", f"{scores['val_loss']:.4f}"])
    rows.append(["Validation bits per byte", f"{scores['val_bpb']:.4f}"])
    for name, value in (
        ("Its standard error", scores.get("val_bpb_stderr")),
        ("The parent's bits per byte", summary.get("parent_val_bpb")),
    ):
        if isinstance(value, float):
            rows.append([name, f"{value:.4f}"])
    size = summary.get("data", {}).get("val_bytes")
    amount = f"{size:,} bytes of text" if size else "text"
    method = (
        f"The scores are the cross-entropy on {amount} held out for validation, in windows of "
        f"{spec.seq_len:,} tokens that do not overlap. Bits per byte divide its sum by the text's "
        "size in UTF-8, so they compare across tokenizers."
    )
    if trained.checkpoint.inputs.has_chats:
        method += " In a conversation, only the assistant's turns count."
    return f"{_table(['', ''], rows)}\n\n{method}"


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
