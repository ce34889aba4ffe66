"""Stores text that a Python caller passes in memory in the run's folder, so that it resumes."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ivme_train.config.overrides import quoted
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.files import file_sha256, partial_name, sync
from ivme_train.runs.claim import output_path, own_text_name, refuse_foreign
from ivme_train.runs.folder import RunFolder
from ivme_train.runs.sweep_index import is_search, is_sweep

# Strings, conversations or records, such as a list or a datasets.Dataset.
Documents = Iterable[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]]


@contextlib.contextmanager
def stored_with_the_run(
    config: Config, data: Documents | None, val_data: Documents | None
) -> Iterator[list[str]]:
    """Write the documents into the folder of a run or a sweep, and yield overrides that name them.

    If no run comes to use them, they are removed again, so a refused call leaves no trace.
    """
    if data is None and val_data is None:
        yield []
        return
    if data is not None and (config.data.path or config.data.sources):
        raise InputError("data= takes the place of data.path and data.sources. Give only one.")
    if val_data is not None and (config.data.val_path or config.data.sources):
        raise InputError("val_data= takes the place of data.val_path. Give only one.")
    out = output_path(config.out)
    if not (RunFolder(out).saved_spec() or is_sweep(out) or is_search(out)):
        refuse_foreign(out, "run")

    with contextlib.ExitStack() as afterwards:
        overrides = [f"out={quoted(str(out))}"]
        for key, name, documents in (("path", "data", data), ("val_path", "val_data", val_data)):
            if documents is not None:
                path = afterwards.enter_context(_stored(documents, out, name, config.dry_run))
                overrides.append(f"data.{key}={quoted(str(path))}")
        yield overrides


@contextlib.contextmanager
def with_more_text(config: Config, data: Documents | None) -> Iterator[Config]:
    """Yield the config of a resumed run with these documents stored and added to its data.path."""
    if data is None:
        yield config
        return
    if not config.data.path:
        raise InputError("data= adds to data.path, and this run has none. Use init_from instead.")
    with _stored(data, output_path(config.out), "data", config.dry_run) as path:
        yield config.changed({"data.path": list(dict.fromkeys([*config.data.path, str(path)]))})


@contextlib.contextmanager
def _stored(documents: Documents, folder: Path, name: str, dry_run: bool) -> Iterator[Path]:
    """Yield a file with the documents. Afterwards, remove whatever is new and no run has taken."""
    with contextlib.ExitStack() as afterwards:
        if dry_run:
            folder = Path(afterwards.enter_context(tempfile.TemporaryDirectory()))
        for parent in reversed([folder, *folder.parents]):
            if not parent.exists():
                afterwards.callback(_remove_if_empty, parent)
        known = set(folder.glob("*"))
        path = write_documents(documents, folder, name)
        if path not in known:
            afterwards.callback(_remove_if_unused, path)
        yield path


def write_documents(documents: Documents, folder: Path, name: str) -> Path:
    """Write documents into a folder as JSON lines, and return the file.

    The file is named by its content, so it never replaces another. `name` is the caller's argument.
    """
    partial = partial_name(folder / "text")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A lone surrogate becomes its JSON escape, which the reader knows what to do with.
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for index, document in enumerate(_checked(documents, name)):
                record = _as_record(document, f"{name}[{index}]")
                file.write(json.dumps(record, ensure_ascii=False, default=_plain) + "\n")
        if not partial.stat().st_size:
            raise InputError(f"{name}= is empty. Give it at least one document.")
        sync(partial)
        path = folder / own_text_name(file_sha256(partial))
        if not path.exists():
            partial.rename(path)
        return path
    except OSError as error:
        raise InputError(f"Cannot store {name}= in {folder}: {error}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _checked(documents: Any, name: str) -> Iterable[Any]:
    """Refuse what can be iterated, but would yield something other than its documents."""
    if isinstance(documents, str | bytes | os.PathLike):
        raise InputError(
            f"{name}= takes a list of documents. Put one text in a list, or name a file "
            "in the settings, as with data.path."
        )
    if isinstance(documents, Mapping):  # such as a datasets.DatasetDict
        first = next(iter(documents), "train")
        raise InputError(f"{name}= takes one split or column, such as {name}[{first!r}].")
    if hasattr(documents, "columns"):  # A table of pandas, polars or pyarrow yields its columns.
        raise InputError(f"{name}= takes a table's rows. Give it one column, or a list of dicts.")
    if isinstance(documents, set | frozenset):
        raise InputError(f"{name}= needs an order that repeats. Give it sorted({name}).")
    if not (isinstance(documents, Iterable) or hasattr(documents, "__getitem__")):
        raise InputError(
            f"{name}= takes strings, conversations or a Dataset, not {type(documents).__name__}."
        )
    return documents  # type: ignore[no-any-return]


def _as_record(document: Any, label: str) -> Any:
    """Return a document as a line of a JSONL file holds it."""
    if isinstance(document, str):
        return document
    if isinstance(document, Mapping):
        return dict(document)
    if isinstance(document, list | tuple) and all(isinstance(turn, Mapping) for turn in document):
        return {"messages": list(map(dict, document))}
    raise InputError(
        f"{label} is of type {type(document).__name__}. A document is a string, a dict, or a "
        "conversation as a list of dicts with role and content."
    )


def _plain(value: Any) -> Any:
    """Return an array as a list. Anything else that JSON lacks, such as an image, is no text."""
    return value.tolist() if hasattr(value, "tolist") else None


def _remove_if_unused(path: Path) -> None:
    """Remove stored text unless the settings saved beside it name it."""
    saved = [*path.parent.glob("*.yaml"), *path.parent.glob("*.json")]
    if not any(path.name.encode() in file.read_bytes() for file in saved):
        path.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
