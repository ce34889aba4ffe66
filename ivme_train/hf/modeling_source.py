"""The modelling file of an export, made from the source that trains the model."""

from __future__ import annotations

import ast
from pathlib import Path

NAME = "modeling_ivme.py"
PACKAGE = Path(__file__).parent.parent


def modeling_source() -> str:
    """One file that needs nothing but torch and transformers."""
    parts: dict[str, str] = {}
    _add_module("ivme_train.hf.modeling_ivme", parts)
    return "from __future__ import annotations\n\n" + "\n\n".join(parts.values())


def _add_module(name: str, parts: dict[str, str]) -> None:
    """After the model's files that it imports. Our other imports are only for annotations."""
    source = PACKAGE.joinpath(*name.split(".")[1:]).with_suffix(".py").read_text("utf-8")
    lines = dict(enumerate(source.splitlines(keepends=True), 1))
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and (module := node.module):
            if module.startswith("ivme_train.model.") and module not in parts:
                _add_module(module, parts)
            if module.startswith(("ivme_train", "__future__")):
                for number in range(node.lineno, (node.end_lineno or 0) + 1):
                    del lines[number]
    parts[name] = "".join(lines.values())
