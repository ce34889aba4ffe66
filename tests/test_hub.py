"""Hugging Face datasets, through a local stand-in for the three endpoints that are used."""

import contextlib
import hashlib
import json
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from unittest import mock
from urllib.parse import unquote

import pytest
from helpers import config_of, exit_code, spawn
from test_data import DOCS, STORIES, parquet

from ivme_train.data.estimate import estimate_sources
from ivme_train.data.read.hub import HubFile
from ivme_train.errors import IvmeError

SPLITS = {"train": DOCS, "validation": DOCS[:2], "test": ["never"]}
FILES = {
    "roneneldan/TinyStories": {"TinyStoriesV2-GPT4-train.txt": STORIES.encode(), "README.md": b"."},
    "HuggingFaceFW/fineweb-edu": {f"sample/10BT/00{i}_00000.parquet": parquet() for i in range(3)},
    "a/wiki": {"LICENSE": b"no"}
    | {
        f"{c}/{s}-00000-of-00001.parquet": parquet(d)
        for c in ("v1", "v2")
        for s, d in SPLITS.items()
    },
}


def tree_of(files, folder, is_recursive):
    """Return the Hub's answer for a folder: its files and its folders."""
    entries = {}
    for name, content in files.items():
        path = PurePosixPath(name)
        entries[path] = {"type": "file", "size": len(content)}
        entries |= {parent: {"type": "directory", "size": 0} for parent in path.parents}
    return [
        entry | {"path": str(path), "oid": "b"}
        for path, entry in entries.items()
        if PurePosixPath(folder) in (path.parents if is_recursive else path.parents[:1])
    ]


@pytest.fixture
def prepare(tmp_path):
    requests, faults = [], {}  # the faults to come, by method and the end of the path

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = self.path.split("?")[0].strip("/").split("/")
            requests.append(unquote(parts[-1]))
            if "datasets" not in parts:
                self.send_error(404)
                return b""
            fault = (faults.get((self.command, parts[-1])) or [None]).pop(0)
            if isinstance(fault, int):
                self.send_response(fault)
                self.send_header("Retry-After", 0)
                self.send_header("Content-Length", 0)
                self.end_headers()
                return b""
            if parts[0] != "api":
                body = FILES["/".join(parts[1:3])]["/".join(parts[5:])]
            elif parts[4] == "tree":
                folder = unquote("/".join(parts[6:]))
                is_recursive = "recursive=true" in self.path.lower()
                requests.append(f"{'all of' if is_recursive else 'list'} /{folder}")
                tree = tree_of(FILES["/".join(parts[2:4])], folder, is_recursive)
                if not tree:
                    self.send_response(404)
                    self.send_header("X-Error-Code", "EntryNotFound")
                    self.send_header("Content-Length", 0)
                    self.end_headers()
                    return b""
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": "a/b", "sha": "a" * 40, "siblings": []}).encode()
            if wanted := self.headers["Range"]:
                requests.append(wanted)
                self.send_response(206)
                start = int(wanted.removeprefix("bytes=").removesuffix("-"))
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
                body = body[start:]
            else:
                self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{hashlib.sha256(self.path.encode()).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return body[:3000] if fault == "cut" else body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    def run(*overrides, code=0, prelude=None, failing=()):
        faults.update(failing)
        Path("log").write_text("")
        requests.clear()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        local |= {"HF_HOME": str(tmp_path / "hf"), "IVME_CACHE": str(tmp_path / "cache")}
        assert exit_code(spawn(["prepare", *overrides], "log", prelude, **local)) == code
        return Path("log").read_text(), set(requests)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def hide_module(name):
    sys.modules[name] = None


def impatient():
    from huggingface_hub import constants

    constants.DOWNLOAD_CHUNK_SIZE = 1000
    time.sleep = lambda seconds: None


@pytest.mark.integration
def test_a_download_survives_refusals_and_goes_on_from_a_cut(prepare):
    failing = {("GET", "main"): [429], ("GET", "TinyStoriesV2-GPT4-train.txt"): [503, 429, "cut"]}
    shown, asked = prepare("data=tinystories", failing=failing, prelude=impatient)
    assert "60 documents" in shown and "bytes=3000-" in asked


def test_a_glob_lists_only_its_own_folder(prepare):
    shown, asked = prepare("data.path=hf://datasets/a/wiki/v1/train*", "tokenizer.name=bytes")
    assert "60 documents" in shown and not {"all of /", "list /v2", "all of /v2"} & asked
    assert "No data file matches" in prepare("data.path=hf://datasets/a/wiki/*.parquet", code=2)[0]


@pytest.mark.parametrize(
    ("error", "tries"),
    [(RuntimeError("CAS"), 2), (ConnectionError("CAS"), 2), (OSError(28, "No space left"), 1)],
)
def test_a_failed_xet_transfer_is_retried(error, tries, monkeypatch):
    download = mock.Mock(side_effect=[error, "done"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with contextlib.nullcontext() if tries == 2 else pytest.raises(IvmeError, match="No space"):
        assert HubFile("a/b", "c", "d", True, 1).fetch() == Path("done")
    assert download.call_count == tries


WEB = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT"
MIXED = f"data.sources={{web:{{path:'{WEB}',weight:3}},own:{{path:own.txt,weight:1}}}}"


def write_estimate():
    estimate = estimate_sources(config_of(MIXED, "data.max_bytes=1000").data, 4000)["web"]
    Path("estimate").write_text(f"{estimate.download_bytes} {estimate.is_guess}")


def test_downloads_are_sized_by_tokens_times_weight(prepare):
    Path("own.txt").write_text(STORIES, encoding="utf-8")
    shown, asked = prepare(MIXED, "tokens=4000", "seq_len=8", prelude=write_estimate)
    assert "until 15,000 bytes" in " ".join(shown.split())  # which takes two of the three files
    assert {name[:3] for name in asked if ".parquet" in name} == {"000", "001"}
    assert Path("estimate").read_text() == f"{len(parquet())} False"


def test_a_hub_that_cannot_be_reached_gives_a_guess_from_the_weights(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    estimates = estimate_sources(config_of("data=ivme_v3").data, 15e9)
    assert all(estimate.is_guess for estimate in estimates.values())
    assert estimates["dclm"].text_bytes == pytest.approx(15e9 * 0.2778 * 5)


def test_ready_datasets_fetch_only_what_they_read(prepare):
    assert "60 documents" in prepare("data=tinystories")[0]
    shown, asked = prepare("data=fineweb_edu", "data.max_bytes=12000")
    assert "MB to download" in shown
    assert {name for name in asked if ".parquet" in name} == {
        f"00{i}_00000.parquet" for i in (0, 1)
    }


def test_splits_and_configs_are_kept_apart(prepare):
    root = "hf://datasets/a/wiki@refs/convert/parquet"
    shown, asked = prepare(f"data.path={root}", code=2)
    assert f"{root}/v2" in shown and "refs/convert/parquet" in asked
    shown, asked = prepare(f"data.path={root}/v2", code=2, prelude=partial(hide_module, "pyarrow"))
    assert "'parquet' extra" in shown and not any(".parquet" in name for name in asked)
    shown, asked = prepare(f"data.path={root}/v2")
    held_out = len("".join(SPLITS["validation"]).encode())
    assert "60 documents" in shown and f"Held out: {held_out:,} bytes" in shown
    assert {name.partition("-")[0] for name in asked if ".parquet" in name} == {
        "train",
        "validation",
    }
