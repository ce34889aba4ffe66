"""Files of a Hugging Face dataset: hf://datasets/OWNER/NAME[@REVISION][/FILE, FOLDER or GLOB]."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, cast
from urllib.parse import unquote

import tenacity

from ivme_train.cache import cache_path
from ivme_train.config.data import DataConfig
from ivme_train.data.read import layout
from ivme_train.data.read.containers import data_suffix
from ivme_train.data.read.splits import split_word
from ivme_train.errors import InputError, IvmeError, import_extra
from ivme_train.events import Listener
from ivme_train.files import read_json, write_json

PREFIX = "hf://"
ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[^/]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?"
    r"(?:/(?P<pattern>.*))?"
)
NEVER_DATA = {".md", ".py", ".ipynb", ".yaml", ".yml", ".sh", ".png", ".jpg", ".pdf"}
RETRIES = 5


def _may_pass(error: BaseException) -> bool:
    """Return whether a request that failed with this error is worth another try."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    response = getattr(error, "response", None)
    if response is not None:
        return bool(response.status_code == 429 or response.status_code >= 500)
    # Xet, which serves most large files, reports a failed transfer without a response.
    is_transfer_error = isinstance(error, RuntimeError | ConnectionError | TimeoutError)
    return is_transfer_error and not isinstance(error, OfflineModeIsEnabled)


# huggingface_hub resumes a cut download and waits out most rate limits, but it gives up at once
# on Xet's errors, and on a server error during a download or a repository's look-up.
_retry = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(1 + RETRIES),
    reraise=True,
)


@dataclass(frozen=True)
class HubFile:
    """A file of a dataset, at one commit."""

    repo: str
    commit: str
    path: str
    named_by_user: bool
    size: int

    @property
    def name(self) -> str:
        """The file's address."""
        return f"hf://datasets/{self.repo}/{self.path}"

    def version(self) -> str:
        """Return the commit."""
        return self.commit

    def is_downloaded(self) -> bool:
        """Return whether the file is in Hugging Face's cache."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repo, self.path, None, self.commit, "dataset")
        return isinstance(found, str)

    def fetch(self) -> Path:
        """Download the file unless it is cached, and return its path.

        The reader calls this only when it reaches the file, so data.max_bytes limits downloads.
        """
        from huggingface_hub import hf_hub_download

        download = _retry(hf_hub_download)
        try:
            return Path(download(self.repo, self.path, repo_type="dataset", revision=self.commit))
        except Exception as error:
            raise IvmeError(
                f"Could not download {self.name}: {error}\n"
                "Run the command again. It keeps the files that are complete."
            ) from error


def model_file(repo: str, file: str, problem: str) -> Path:
    """Download a file of a model. `problem` says what else `repo` could have been, but is not."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(_retry(hf_hub_download)(repo, file))
    except Exception as error:
        raise InputError(
            f"{problem}, and its {file} could not be fetched from Hugging Face: {error}"
        ) from error


def list_files(address: str, config: DataConfig, listener: Listener) -> dict[str, HubFile]:
    """Return the data files at an address, by their paths below their common folder."""
    repo, revision, pattern = parse_address(address)
    found = find_files(repo, revision, pattern)
    data = [file for file in found if file.named_by_user or is_data(file.path, config)]
    if not data:
        raise InputError(
            f"No data file matches {address}. A * stays within one folder, and ** does not. "
            f"The files are listed at https://huggingface.co/datasets/{repo}/tree/{revision}"
        )
    files = by_relative_path(data)
    if "*" not in pattern:
        _refuse_several_configs(address.rstrip("/"), files, is_whole_repo=not pattern)
    if any(data_suffix(path) in (".parquet", ".arrow") for path in files):
        import_extra("pyarrow", "parquet")  # A missing extra should not wait for a download.
    _announce_download(address, files, config, listener)
    return files


def parse_address(address: str) -> tuple[str, str, str]:
    """Return the repository, the revision, and the pattern, which may be empty."""
    parts = ADDRESS.fullmatch(address)
    if parts is None:
        raise InputError(f"{address} should read hf://datasets/OWNER/NAME/PATH.")
    return parts["repo"], unquote(parts["revision"] or "main"), (parts["pattern"] or "").rstrip("/")


def find_files(repo: str, revision: str, pattern: str) -> list[HubFile]:
    """Return every file that the pattern matches, or that lies in a folder which it matches.

    The answer is cached, so a run whose files are downloaded needs no network.
    """
    try:
        commit = _pinned_commit(repo, revision)
        cached = cache_path("hub", repo, commit, pattern)
        sizes = read_json(cached)
        if not sizes:
            sizes = _retry(_glob)(repo, commit, pattern)
            write_json(cached, sizes)
    except Exception as error:
        raise InputError(
            f"Could not list the dataset {repo}: {error}\n"
            "Check its name and the network. A private dataset needs HF_TOKEN."
        ) from error
    return [HubFile(repo, commit, path, path == pattern, size) for path, size in sizes.items()]


def by_relative_path(files: Collection[HubFile]) -> dict[str, HubFile]:
    """Return the files by their paths below their common folder."""
    common = posixpath.commonpath([posixpath.dirname(file.path) for file in files])
    return {posixpath.relpath(file.path, common or "."): file for file in files}


def is_data(path: str, config: DataConfig) -> bool:
    """Return whether a repository's file is data, and not its card, licence or loading script."""
    is_code = data_suffix(path) in NEVER_DATA and config.format != "text"
    return not (is_code or layout.is_hidden(path) or layout.is_note(path))


def _pinned_commit(repo: str, revision: str) -> str:
    """Return the commit that the revision had when first seen, so a run survives later ones."""
    from huggingface_hub import HfApi

    pin = cache_path("hub", repo, revision)
    if not pin.exists():
        info = _retry(HfApi().dataset_info)(repo, revision=revision, timeout=30, expand=["sha"])
        write_json(pin, [info.sha])
    return str(json.loads(pin.read_bytes())[0])


def _glob(repo: str, commit: str, pattern: str) -> dict[str, int]:
    """Ask the Hub for the matching files, and return their sizes by their paths."""
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem(skip_instance_cache=True)
    root = f"datasets/{repo}@{commit}/"
    entries: list[dict[str, Any]] = []
    for name, entry in cast(Any, hub.glob(root + pattern, detail=True)).items():
        if entry["type"] == "directory":
            entries += cast(Any, hub.find(name, detail=True)).values()
        else:
            entries.append(entry)
    return {entry["name"].removeprefix(root): entry["size"] for entry in entries}


def _refuse_several_configs(address: str, files: dict[str, HubFile], is_whole_repo: bool) -> None:
    """Ask for one config: a folder with splits of its own, or any folder of a bare repository."""
    paths: Iterable[str] = [path for path in files if split_word(path) == "train"]
    if not paths and is_whole_repo:
        paths = files
    configs = set()
    for path in paths:
        folders = PurePosixPath(path).parts[:-1]
        above_split = itertools.takewhile(lambda folder: not split_word(folder), folders)
        common_folder = files[path].path.removesuffix(path)
        configs.add(common_folder + ("/".join(above_split) or "*"))
    if len(configs) > 1:
        root = address.removesuffix(parse_address(address)[2]).rstrip("/")
        choices = "".join(f"\n  {root}/{config}" for config in sorted(configs)[:20])
        raise InputError(f"This dataset has {len(configs)} configs. Name one, such as:{choices}")


def _announce_download(
    address: str, files: dict[str, HubFile], config: DataConfig, listener: Listener
) -> None:
    wanted = [f for path, f in files.items() if split_word(path) != "test" or len(files) == 1]
    size = sum(file.size for file in wanted if not file.is_downloaded())
    if size:
        limit = f", until {config.max_bytes:,} bytes of text are read" if config.max_bytes else ""
        listener.notice(f"{address} has {size / 1e6:,.1f} MB to download, a file at a time{limit}.")
