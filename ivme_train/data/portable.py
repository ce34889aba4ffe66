"""A `Dataset` as one folder, which trains on another machine without the text or a network.

- ivme-prepared.json has the sources with their weights and facts, and every file's checksum.
- tokenizer.json and tokenizer_settings.json are the tokenizer.
- NAME.tokens/ has a source's token files, as they are in the cache.
"""

from __future__ import annotations

import dataclasses
import functools
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ivme_train.cache import cache_path
from ivme_train.config.checks import check
from ivme_train.config.data import DataConfig, SourceConfig
from ivme_train.data.dataset import SPLITS, Dataset, Facts, Source
from ivme_train.data.held_out_text import VAL_TEXT
from ivme_train.data.read import hub
from ivme_train.data.read.layout import MANIFEST
from ivme_train.data.read.listing import LocalFile
from ivme_train.data.split.record import SourceRecord
from ivme_train.data.tokenize.template import for_chat_training
from ivme_train.data.tokenize.token_files import Tokens, token_dtype, write_checksums
from ivme_train.data.tokenize.tokenizer import Tokenizer, TokenizerSettings
from ivme_train.errors import InputError, IvmeError
from ivme_train.events import Listener
from ivme_train.files import (
    atomic,
    discard,
    file_sha256,
    read_json,
    remove_partials,
    sealed,
    unsealed,
    write_json,
)
from ivme_train.migrations import migrate, versioned
from ivme_train.migrations.complemented_chats import with_loss_masks
from ivme_train.outputs import check_only_ours

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_settings.json"
SUFFIX = ".tokens"
UNNAMED = "main"  # the source that data.path is
COPIED_TOKENS = 2**23  # at a time


def is_prepared(path: Path) -> bool:
    """Return whether this is a prepared folder, even one that was copied only in part."""
    signs = MANIFEST, f"*{SUFFIX}/*.crc", f"*{SUFFIX}/train.bin"
    return path.is_dir() and any(any(path.glob(sign)) for sign in signs)


def prepared_source(config: DataConfig) -> tuple[Prepared, str] | None:
    """Return the prepared folder and the source's name in it, if the path is FOLDER/NAME.tokens."""
    path, *more = map(Path, config.path or ["."])
    if more or path.suffix != SUFFIX or not is_prepared(path.parent):
        return None
    return Prepared(path.parent), path.stem


def hub_paths(config: DataConfig) -> list[str]:
    """Return where on the Hub a source's text is from, even if it has been prepared since."""
    if found := prepared_source(config):
        return list(found[0].entry(found[1])["hub_paths"])
    return [path for path in config.path or () if path.startswith(hub.PREFIX)]


class Prepared:
    """A folder that `prepare out=` wrote. Each of its files is checked before it is used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        stored = unsealed(read_json(folder / MANIFEST))
        if not stored:
            raise _damaged(folder / MANIFEST, "is missing or damaged")
        self._manifest = migrate("prepared", stored, folder)
        self.seq_len: int | None = self._manifest["seq_len"]  # that conversations are packed for

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer that made the tokens."""
        self._verify([TOKENIZER, SETTINGS], Listener())
        path = self.folder / SETTINGS
        settings = check(TokenizerSettings, migrate("tokenizer_settings", read_json(path), path))
        text = (self.folder / TOKENIZER).read_bytes().decode()
        return Tokenizer(text, settings, self._manifest.get("nfc_text", False)).for_new_run()

    def entry(self, name: str) -> dict[str, Any]:
        """Return what the manifest says of a source: its weights, dtype, facts and origin."""
        sources = self._manifest["sources"]
        if name not in sources:
            raise InputError(f"{self.folder} has no source {name}. It has: {', '.join(sources)}.")
        return dict(sources[name])

    def config(self, given: DataConfig) -> DataConfig:
        """Return `given` with each source pointing at its tokens in this folder.

        The sources that `given` lists keep their own weights.
        """

        def source(name: str) -> SourceConfig:
            stored = {key: self.entry(name)[key] for key in ("weight", "decay_weight")}
            weights = {key: getattr(given.sources.get(name), key, w) for key, w in stored.items()}
            own: SourceConfig = check(SourceConfig, weights | {"path": str(self._tokens(name))})
            return own

        sources = {name: source(name) for name in given.sources or self._manifest["sources"]}
        config = dataclasses.replace(given, special_tokens=self.tokenizer.settings.reads_special)
        if self._manifest["is_mixture"] or given.sources:
            return dataclasses.replace(config, path=None, sources=sources)
        return dataclasses.replace(config, path=sources[UNNAMED].path)

    def source(self, name: str, tokenizer: Tokenizer, seq_len: int, listener: Listener) -> Source:
        """Return a source, if it was prepared for this tokenizer and this length."""
        entry = self.entry(name)
        source = Source(self._tokens(name), entry["dtype"], Facts(**entry["facts"]), is_cache=False)
        if _rules(tokenizer, source.is_chat) != _rules(self.tokenizer, source.is_chat):
            raise InputError(
                f"{self.folder} was prepared with another tokenizer than this run's. Prepare it "
                "again with this run's init_from or tokenizer.name."
            )
        if source.is_chat and seq_len != self.seq_len:
            raise InputError(
                f"The conversations in {self.folder} are packed for another length. Use "
                f"seq_len={self.seq_len}, or prepare them again."
            )
        files = [file for file in self._manifest["files"] if file.startswith(f"{name}{SUFFIX}/")]
        self._verify(files, listener)
        record = SourceRecord.from_json(entry["held_out"])
        return dataclasses.replace(
            with_loss_masks(source, entry, seq_len),
            text_sha256=record.text_sha256,
            passages=record.passages,
            overlap=record.overlap,
            scored_whole=record.scored_whole,
        )

    def _tokens(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def _verify(self, names: list[str], listener: Listener) -> None:
        """Check files against the manifest. Each is read once, and again only if it changes."""

        def verify(name: str) -> int:
            path = self.folder / name
            size, sha256 = self._manifest["files"][name]
            if not path.is_file():
                raise _damaged(path, "is missing")
            if path.stat().st_size != size:
                raise _damaged(path, f"has {path.stat().st_size:,} bytes, not {size:,}")
            verified = cache_path("verified", str(path), LocalFile(str(path)).version(), sha256)
            if not verified.exists():
                if file_sha256(path) != sha256:
                    raise _damaged(path, "fails its checksum")
                verified.touch()
            return int(size)

        total = sum(self._manifest["files"][name][0] for name in names)
        try:
            with (
                listener.task("Checking the tokens", total) as advance,
                ThreadPoolExecutor() as pool,
            ):
                for size in pool.map(verify, names):
                    advance(size)
        except OSError as error:
            raise InputError(f"Cannot use {error.filename}: {error.strerror}.") from error


def _rules(tokenizer: Tokenizer, is_chat: bool) -> tuple[object, ...]:
    """Return all of a tokenizer that decides the tokens of a source."""
    template = None
    if is_chat and tokenizer.settings.chat_template:
        template = for_chat_training(tokenizer).settings.chat_template
    definition = tokenizer.definition_apart_from_nfc() | {"post_processor": None}
    return definition, tokenizer.begin_ids, tokenizer.end_id, template


def _damaged(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}. Copy it again from where the data was prepared.")


def refuse_occupied(folder: Path) -> None:
    """Raise if writing a prepared folder here would replace anything else."""
    listed = read_json(folder / MANIFEST).get("files")
    ours = {MANIFEST, *listed} if isinstance(listed, dict) else set()

    def is_ours(path: Path) -> bool:
        return path.relative_to(folder).as_posix() in ours

    check_only_ours(folder, is_ours, "prepared data", "out=")


def write_prepared(data: Dataset, config: DataConfig, seq_len: int, folder: Path) -> None:
    """Write the dataset as a prepared folder.

    A folder with the same data is written again, which mends it. One with other data is refused.
    """
    folder = folder.resolve()  # A link stays, and what it points at is written.
    refuse_occupied(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        remove_partials(folder.parent, folder.name)
        with atomic(folder) as partial:
            partial.mkdir()
            manifest = _write(data, config, seq_len, partial)
            refuse_occupied(folder)  # A file may have appeared meanwhile.
            if is_prepared(folder) and read_json(folder / MANIFEST) != manifest:
                raise InputError(f"{folder} holds other data. Give out= a new folder.")
            if folder.exists():
                discard(folder)
    except OSError as error:
        raise IvmeError(f"Cannot write {folder}: {error.strerror}. Choose another out=.") from error


def _write(data: Dataset, config: DataConfig, seq_len: int, folder: Path) -> dict[str, Any]:
    """Fill an empty folder, and return its manifest."""
    (folder / TOKENIZER).write_bytes(data.tokenizer.json.encode())
    write_json(folder / SETTINGS, dataclasses.asdict(data.tokenizer.settings))
    sources = {}
    for name, filtered in data.sources.items():
        source = filtered.unfiltered or filtered
        dtype = token_dtype(data.tokenizer.size)
        own = folder / f"{name or UNNAMED}{SUFFIX}"
        own.mkdir()
        for split in SPLITS:
            _copy(functools.partial(source.tokens, split), dtype, own / f"{split}.bin")
            _copy(functools.partial(source.loss_mask, split), "u1", own / f"{split}_mask.bin")
            _copy(functools.partial(source.starts, split), "u1", own / f"{split}_starts.bin")
        if not source.shards and (source.folder / VAL_TEXT).exists():
            shutil.copyfile(source.folder / VAL_TEXT, own / VAL_TEXT)
        weights = {
            k: getattr(config.sources.get(name), k, None) for k in ("weight", "decay_weight")
        }
        sources[name or UNNAMED] = weights | {
            "dtype": dtype,
            "facts": source.facts.to_dict(),
            "held_out": source.record.to_json(),
            "hub_paths": hub_paths(config.parts()[name]),
        }
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = {
        "seq_len": seq_len if data.has_chats else None,
        "is_mixture": bool(config.sources),
        "sources": sources,
        "files": {
            path.relative_to(folder).as_posix(): [path.stat().st_size, file_sha256(path)]
            for path in files
        },
    }
    stored = sealed(versioned(manifest))
    write_json(folder / MANIFEST, stored)
    return stored


def _copy(open_tokens: Callable[[], Tokens | None], dtype: str, path: Path) -> None:
    """Copy tokens, if there are any, into a file with checksums.

    They are opened anew for each part, so that their mapped pages do not add up in memory.
    """
    count = len(open_tokens() or ())
    if not count:
        return
    with path.open("wb") as file:
        for start in range(0, count, COPIED_TOKENS):
            tokens = open_tokens()
            assert tokens
            file.write(tokens[start : start + COPIED_TOKENS].astype(dtype).data)
    write_checksums(path, dtype)
