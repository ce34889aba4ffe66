"""Writes an export whole or not at all, and replaces only what an earlier export wrote."""

from __future__ import annotations

import re
from pathlib import Path

from ivme_train.errors import InputError, IvmeError
from ivme_train.files import (
    atomic,
    file_sha256,
    partial_name,
    read_json,
    remove,
    remove_partials,
    sync,
    write_json,
)
from ivme_train.interop.export_gguf import gguf_refusal, is_our_gguf, write_gguf
from ivme_train.interop.export_hf import write_hf
from ivme_train.runs.trained import Trained

# The hashes that each file of a folder had when we wrote it.
MANIFEST = ".ivme-export.json"
# A folder without a manifest is known by its untouched model card.
_UNTOUCHED_CARD = re.compile(
    r"---\n.{,80}# An İvme language model\n\nA base model trained with ivme-train\..{,150}"
    r"\n## Results\n\n(\|[^\n]*\n){5,7}\n## Recipe\n\n(    [^\n]*\n)+",
    re.DOTALL,
)
_WITH_THE_CARD = re.compile(r"README\.md|model\.safetensors|tokenizer\.json|(\w+_)?config\.json")


def export(trained: Trained, kind: str, target: Path, gguf_dtype: str, force: bool) -> None:
    if kind == "gguf" and (refusal := gguf_refusal(trained.model.config, trained.tokenizer)):
        raise InputError(f"There is no GGUF of this model: {refusal} Use --format hf.")
    target = target.resolve()  # a link stays, and what it points at is written
    earlier = _earlier_export(kind, target)
    if earlier and not force:
        raise InputError(f"{target} exists. Add --force to replace it.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(target.parent, target.name)
        if target.is_dir():
            _write_into(trained, target, earlier)
            return
        with atomic(target) as partial:
            if kind == "hf":
                write_hf(trained, partial)
                write_json(partial / MANIFEST, _hashes(partial))
            else:
                write_gguf(trained, partial, gguf_dtype)
    except OSError as error:
        raise IvmeError(
            f"Cannot write {target}: {error.strerror or error}. Choose another --out."
        ) from error


def _earlier_export(kind: str, target: Path) -> list[Path]:
    """The files to replace. Raises if one of them may be the user's own work."""
    if not target.exists():
        return []
    if not (target.is_dir() if kind == "hf" else target.is_file()):
        needed = "folder" if kind == "hf" else "file"
        raise InputError(
            f"{target} exists, and is not a {needed}. Give --out the name of a new {needed}."
        )
    if kind == "gguf":
        if target.stat().st_size and not is_our_gguf(target):
            raise InputError(f"{target} exists, and is not our export. Give --out a new file.")
        return [target] if target.stat().st_size else []
    held = sorted(path for path in target.glob("[!.]*") if path.name != "lost+found")
    manifest, card = read_json(target / MANIFEST), target / "README.md"
    has_our_card = card.is_file() and _UNTOUCHED_CARD.fullmatch(card.read_text("utf-8", "replace"))
    for path in held:
        if manifest:
            ours = path.is_file() and file_sha256(path) in manifest.get(path.name, ())
        else:
            ours = bool(has_our_card and _WITH_THE_CARD.fullmatch(path.name))
        if not ours:
            raise InputError(
                f"{target} holds other files, or files that were changed after the export "
                f"({path.name}). Move those away, or give --out a new folder."
            )
    return held


def _write_into(trained: Trained, folder: Path, earlier: list[Path]) -> None:
    """The folder itself stays, because it may be a mount point or someone's working folder."""
    remove_partials(folder)
    staged = partial_name(folder / "export")
    try:
        write_hf(trained, staged)
        old, new = _hashes(folder), _hashes(staged)
        # Until all are in place, a file may be either.
        write_json(folder / MANIFEST, {n: old.get(n, []) + new.get(n, []) for n in old | new})
        for name in new:
            sync(staged / name)
        for path in earlier:  # a kill may leave too few files, but never those of two models
            path.unlink()
        for name in sorted(new, key=lambda name: name == "config.json"):
            (staged / name).replace(folder / name)
        write_json(folder / MANIFEST, new)
    finally:
        remove(staged)


def _hashes(folder: Path) -> dict[str, list[str]]:
    return {path.name: [file_sha256(path)] for path in folder.glob("[!.]*") if path.is_file()}
