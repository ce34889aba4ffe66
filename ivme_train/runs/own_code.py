"""The user's own code that a run names, such as a model class.

Weights mean something only together with the code that they were trained in. So a checkpoint
holds a hash of each file of that code, and the run's folder holds a copy to restore it from.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import io
import os
import sys
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from ivme_train import targets
from ivme_train.config.run import Config
from ivme_train.errors import InputError
from ivme_train.text import command_line

# For each target, the hash of each of its files.
CodeHashes = dict[str, dict[str, str]]

COPY_FOLDER = "code"  # in the run's folder
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def code_hashes(config: Config) -> CodeHashes:
    """Return the hashes of all the user's code that training imports."""
    return {target: file_hashes(target) for target in own_targets(config)}


def changed_file(then: CodeHashes, now: CodeHashes) -> str | None:
    """Return the name of a file that differs for a target that both have, or None."""
    for target in sorted(then.keys() & now.keys()):
        changed = [name for name in then[target] if then[target][name] != now[target].get(name)]
        if changed:
            return changed[0]
    return None


def refuse_changed_code(then: CodeHashes, names: Iterable[str], run: Path) -> None:
    """Raise InputError if one of the named targets has changed since `run` stored its hashes."""
    name = changed_file(then, {target: file_hashes(target) for target in names if target in then})
    if name:
        copies = run / COPY_FOLDER
        raise InputError(
            f"{name} has changed since the run {run} was trained with it. Restore it from "
            f"{copies / name}, or use that copy by setting PYTHONPATH={command_line(copies)}. "
            "To train with the new code, choose another out=."
        )


def own_targets(config: Config) -> list[str]:
    """Return the user's own classes and functions that a config names."""
    named = config.targets - set(map(os.path.abspath, config.watch.task_folders))
    return sorted(target for target in named if not targets.is_built_in(target))


def file_hashes(target: str) -> dict[str, str]:
    """Return the hash of each of a target's files. Comments and blank lines do not count."""
    return {
        name: hashlib.sha256(_without_comments(source).encode()).hexdigest()
        for name, source in source_files(target).items()
    }


def source_files(target: str) -> dict[str, str]:
    """Return the text of the file that defines a target, and of the user's files that it imports.

    The files are named relative to the folder that they are imported from.
    """
    found = targets.imported(target, "_target_")
    module = sys.modules.get(getattr(found, "__module__", ""))
    if module and module.__name__ == "__main__":
        # The rest of a script is its user's commands, which may change. A notebook has no file.
        try:
            return {"__main__.py": inspect.getsource(found)}
        except (OSError, TypeError):
            return {}
    file = getattr(module, "__file__", None)
    if not module or not file or not file.endswith(".py"):
        return {}

    path = Path(file).absolute()
    root = path.parents[module.__name__.count(".") + (path.name == "__init__.py")]
    sources: dict[str, str] = {}
    pending = [path]
    pending += [root / package / "__init__.py" for package in path.relative_to(root).parents[:-1]]
    while pending:
        path = pending.pop()
        name = path.relative_to(root).as_posix()
        if name in sources or not path.is_file():
            continue
        with tokenize.open(path) as opened:
            sources[name] = opened.read()
        if root.name not in _LIBRARY_FOLDERS:  # Beside a library lie all the other libraries.
            pending += _imported_paths(sources[name], path, root)
    return sources


def _imported_paths(source: str, path: Path, root: Path) -> Iterator[Path]:
    """Yield the paths under `root` that the imports of the file at `path` could refer to."""
    package = path.relative_to(root).parent.parts
    modules: list[tuple[str, ...]] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else ()
            parent += tuple(node.module.split(".")) if node.module else ()
            modules += [(*parent, alias.name) for alias in node.names]
    for parts in modules:
        if parts[0] == "ivme_train":
            continue
        for length in range(1, len(parts) + 1):
            stem = root.joinpath(*parts[:length])
            yield stem.with_name(f"{stem.name}.py")
            yield stem / "__init__.py"


def _without_comments(source: str) -> str:
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    return "\n".join(line.rstrip() for line in lines if line.strip())
