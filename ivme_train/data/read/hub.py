"""Files of a Hugging Face dataset: hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB]."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from ivme_train.config.data import DataConfig
from ivme_train.data.cache import cache_path
from ivme_train.data.read import layout
from ivme_train.data.read.containers import data_suffix
from ivme_train.errors import InputError, IvmeError, import_extra
from ivme_train.events import Listener
from ivme_train.files import write_json

PREFIX = "hf://"
ADDRESS = re.compile(
    r"hf://datasets/([^/]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?"
)
UNREAD_IN_VERSION_1 = {"README.md", "dataset_infos.json"}
NEVER_DATA = {".md", ".py", ".ipynb", ".yaml", ".yml", ".sh", ".png", ".jpg", ".pdf"}
RETRIES = 5

T = TypeVar("T")


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    path: str
    named_by_user: bool
    size: int

    @property
    def name(self) -> str:
        return f"hf://datasets/{self.repo}/{self.path}"

    def version(self) -> str:
        return self.commit

    def is_downloaded(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repo, self.path, None, self.commit, "dataset")
        return isinstance(found, str)

    def fetch(self) -> Path:
        """Called only when the reader reaches this file, so data.max_bytes limits downloads."""
        from huggingface_hub import hf_hub_download

        def download() -> str:
            return hf_hub_download(self.repo, self.path, repo_type="dataset", revision=self.commit)

        try:
            return Path(_retried(download))
        except Exception as error:
            raise IvmeError(
                f"Could not download {self.name}: {error}\n"
                "Run the command again. It keeps the files that are complete."
            ) from error


def model_file(repo: str, file: str, problem: str) -> Path:
    """From a model's repository. `problem` says what else the name could have been."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, file))
    except Exception as error:
        raise InputError(
            f"{problem}, and its {file} could not be fetched from Hugging Face: {error}"
        ) from error


def _retried(request: Callable[[], T]) -> T:
    """huggingface_hub resumes a cut download and waits out its rate limit, but no other refusal."""
    for attempt in range(RETRIES):
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", None)
            if response is None or not (response.status_code == 429 or response.status_code >= 500):
                raise
            # The Hub's RateLimit header gives the seconds until the limit resets, as t=SECONDS.
            reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            asked = reset[1] if reset else response.headers.get("Retry-After", "")
            is_asked = asked.isdigit() and (response.status_code == 429 or not reset)
            time.sleep(min(int(asked), 300) if is_asked else 2**attempt)
    return request()


def list_files(address: str, config: DataConfig, listener: Listener) -> dict[str, HubFile]:
    """By the path below their common folder."""
    parts = ADDRESS.fullmatch(address)
    if parts is None:
        raise InputError(f"{address} should read hf://datasets/OWNER/NAME/PATH.")
    repo, pattern = parts[1], (parts[3] or "*").rstrip("/")
    commit, sizes = _repository(repo, unquote(parts[2] or "main"))
    paths = [p for p in sizes if p == pattern or (_is_data(p, config) and _matches(p, pattern))]
    if not paths:
        raise InputError(
            f"Nothing matches {address}. Its files include: {', '.join([*sizes][:8])}."
        )
    common = posixpath.commonpath(list(map(posixpath.dirname, paths)))
    below = {posixpath.relpath(path, common or "."): path for path in paths}
    if config.version > 1 and "*" not in (parts[3] or ""):
        _refuse_several_configs(
            f"{address[: parts.end(2 if parts[2] else 1)]}/{common}", below, parts[3]
        )
    if any(data_suffix(path) in (".parquet", ".arrow") for path in paths):
        import_extra("pyarrow", "parquet")
    files = {name: HubFile(repo, commit, p, p == pattern, sizes[p]) for name, p in below.items()}
    wanted = (f for name, f in files.items() if layout.split_of(name) != "test" or len(files) == 1)
    if size := sum(file.size for file in wanted if not file.is_downloaded()):
        limit = f", until {config.max_bytes:,} bytes of text are read" if config.max_bytes else ""
        listener.notice(f"{address} has {size / 1e6:,.1f} MB to download, a file at a time{limit}.")
    return files


def _refuse_several_configs(root: str, paths: Collection[str], named: str | None) -> None:
    """A config is a folder with splits of its own, or any folder of a bare repository."""
    training = [path for path in paths if layout.split_of(path) == "train"]
    folders = (PurePosixPath(path).parts[:-1] for path in training or (() if named else paths))
    configs = {"/".join(itertools.takewhile(lambda p: not layout.split_of(p), f)) for f in folders}
    if len(configs) > 1:
        choices = "".join(f"\n  {root.rstrip('/')}/{name or '*'}" for name in sorted(configs)[:20])
        raise InputError(f"This dataset has {len(configs)} configs. Name one, such as:{choices}")


def _is_data(path: str, config: DataConfig) -> bool:
    if config.version == 1:
        return path not in UNREAD_IN_VERSION_1 and not Path(path).name.startswith(".")
    is_hidden = any(map(layout.is_hidden, PurePosixPath(path).parts))
    is_code = data_suffix(path) in NEVER_DATA and config.format != "text"
    return not (is_hidden or is_code or layout.is_note(path))


def _matches(path: str, pattern: str) -> bool:
    pattern = pattern.replace("**/", "*")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


def _repository(repo: str, revision: str) -> tuple[str, dict[str, int]]:
    """The commit and its files' sizes, pinned at first sight.

    A run then survives new commits to the dataset, and a prepared one needs no network.
    """
    from huggingface_hub import HfApi

    api, pinned = HfApi(), cache_path("hub", repo, revision)
    if not pinned.exists():
        try:
            commit = _retried(lambda: api.dataset_info(repo, revision=revision, timeout=30).sha)
            tree = _retried(
                lambda: [
                    *api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
                ]
            )
            sizes = {entry.path: entry.size for entry in tree if hasattr(entry, "size")}
        except Exception as error:
            raise InputError(
                f"Could not list the dataset {repo}: {error}\n"
                "Check its name and the network. A private dataset needs HF_TOKEN."
            ) from error
        write_json(pinned, [commit, sizes])
    pinned_commit, files = json.loads(pinned.read_bytes())
    return pinned_commit, files if isinstance(files, dict) else dict.fromkeys(files, 0)
