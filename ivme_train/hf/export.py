"""Writes an export and checks it, whole or not at all. It replaces only an earlier export."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path

from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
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
from ivme_train.hf.export_check import check_gguf, check_hf
from ivme_train.hf.export_gguf import companion_hashes, gguf_refusal, write_gguf
from ivme_train.hf.export_hf import hf_refusal, write_hf
from ivme_train.hf.model_card import NFC_LIMIT, model_card, worse_than_parent
from ivme_train.hf.modelfile import modelfile
from ivme_train.outputs import check_replaceable
from ivme_train.runs.trained import Trained, stopping_after_replies

# This file lists the hashes that each file of a folder had when we wrote it.
MANIFEST = ".ivme-export.json"


def export(
    trained: Trained, kind: str, target: Path, gguf_dtype: str, force: bool, listener: Listener
) -> list[Path]:
    """Export a model as "hf" or "gguf", and return the paths that were written.

    `force` allows an earlier export to be replaced.
    """
    _check_format(trained, kind)
    target = target.resolve()  # A link stays, and what it points at is written.
    earlier = _earlier_folder(target) if kind == "hf" else _earlier_gguf(target)
    if earlier and not force:
        raise InputError(f"{target} exists. Add --force to replace it.")
    if trained.checkpoint.inputs.has_chats:
        trained = dataclasses.replace(trained, tokenizer=stopping_after_replies(trained.tokenizer))
    card = model_card(trained, gguf_name=target.name if kind == "gguf" else None)
    regression = worse_than_parent(trained)
    if regression:
        listener.warning(f"{regression} Its card says so. Keep the parent, or try a lower lr.")
    if kind == "gguf" and trained.tokenizer.normalizes_to_nfc:
        listener.notice(NFC_LIMIT)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(target.parent, target.name)
        if kind == "gguf":
            return _write_gguf_and_companions(trained, target, gguf_dtype, card, earlier, listener)
        if target.is_dir():
            _write_into(trained, target, card, earlier, listener)
        else:
            with atomic(target) as partial:
                write_hf(trained, partial, card)
                check_hf(trained, partial, listener)
                write_json(partial / MANIFEST, _hashes(partial))
    except OSError as error:
        raise IvmeError(
            f"Cannot write {target}: {error.strerror or error}. Choose another --out."
        ) from error
    return [target]


def _check_format(trained: Trained, kind: str) -> None:
    """Refuse a model that this format cannot hold."""
    refusal = hf_refusal(trained.model.config)
    if refusal:
        raise InputError(f"This model cannot be exported: {refusal} Use it with ivme_train.load.")
    refusal = gguf_refusal(trained.model.config, trained.tokenizer) if kind == "gguf" else None
    if refusal:
        raise InputError(f"There is no GGUF of this model: {refusal} Use --format hf.")


def _earlier_folder(folder: Path) -> list[Path]:
    """Return the files of an earlier export in this folder. Refuse a folder that holds others."""
    if folder.exists() and not folder.is_dir():
        raise InputError(
            f"{folder} exists, and is not a folder. Give --out the name of a new folder."
        )
    present = sorted(path for path in folder.glob("[!.]*") if path.name != "lost+found")
    manifest = read_json(folder / MANIFEST)
    for path in present:
        if not (path.is_file() and file_sha256(path) in manifest.get(path.name, ())):
            raise InputError(
                f"{folder} holds other files, or files that were changed after the export "
                f"({path.name}). Move those away, or give --out a new folder."
            )
    return present


def _write_into(
    trained: Trained, folder: Path, card: str, earlier: list[Path], listener: Listener
) -> None:
    """Fill a folder that exists. It may be a mount point or a working folder, so it must stay."""
    remove_partials(folder)
    staged = partial_name(folder / "export")
    try:
        write_hf(trained, staged, card)
        check_hf(trained, staged, listener)
        old, new = _hashes(folder), _hashes(staged)
        # Until all files are in place, each may be the old one or the new one.
        either = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        write_json(folder / MANIFEST, either)
        for name in new:
            sync(staged / name)
        for path in earlier:  # A kill may leave too few files, but never those of two models.
            path.unlink()
        # config.json comes last, because other tools take it as the sign of a whole model.
        for name in sorted(new, key=lambda name: name == "config.json"):
            (staged / name).replace(folder / name)
        write_json(folder / MANIFEST, new)
    finally:
        remove(staged)


def _hashes(folder: Path) -> dict[str, list[str]]:
    """Return the manifest of the files that are in this folder now."""
    return {path.name: [file_sha256(path)] for path in folder.glob("[!.]*") if path.is_file()}


def _earlier_gguf(target: Path) -> list[Path]:
    """Return an earlier GGUF export at this path, and then its unedited companion files."""
    check_replaceable(target, _is_our_gguf, "a GGUF")
    if not (target.exists() and target.stat().st_size):
        return []
    hashes = companion_hashes(target) or ()
    beside = (path for name in ("Modelfile", "README.md") for path in _places(target, name))
    return [target, *(path for path in beside if path.is_file() and file_sha256(path) in hashes)]


def _is_our_gguf(path: Path) -> bool:
    return companion_hashes(path) is not None


def _places(gguf: Path, name: str) -> list[Path]:
    """Return the usual path of a companion file, and the one to use if that is taken."""
    return [gguf.with_name(name), gguf.with_name(f"{gguf.stem}.{name}")]


def _write_gguf_and_companions(
    trained: Trained, target: Path, dtype: str, card: str, earlier: list[Path], listener: Listener
) -> list[Path]:
    """Write the GGUF, and beside it the Modelfile and the card. Return the paths written."""
    contents = {"Modelfile": modelfile(trained, target.name).encode(), "README.md": card.encode()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    with atomic(target) as partial:
        write_gguf(trained, partial, dtype, list(hashes.values()))
        check_gguf(trained, partial, listener)
        for path in earlier[1:]:
            path.unlink()
    written = [target]
    for name, content in contents.items():
        for path in _places(target, name):
            is_taken = path.exists() or path.is_symlink()
            if not is_taken or (path.is_file() and file_sha256(path) == hashes[name]):
                remove_partials(path.parent, path.name)
                with atomic(path) as partial:
                    partial.write_bytes(content)
                written.append(path)
                break
    return written
