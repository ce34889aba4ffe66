"""Hugging Face datasets, through a local stand-in for the three endpoints that are used."""

import hashlib
import json
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from helpers import exit_code, spawn
from test_data import DOCS, STORIES, parquet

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


@pytest.fixture
def prepare(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = self.path.split("?")[0].strip("/").split("/")
            requests.append(unquote(parts[-1]))
            if "datasets" not in parts:
                self.send_error(404)
                return b""
            if parts[0] != "api":
                body = FILES["/".join(parts[1:3])]["/".join(parts[5:])]
            elif parts[4] == "tree":
                files = FILES["/".join(parts[2:4])].items()
                tree = [{"type": "file", "oid": "b", "path": n, "size": len(c)} for n, c in files]
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": "a/b", "sha": "a" * 40, "siblings": []}).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{hashlib.sha256(self.path.encode()).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    def run(*overrides, code=0, prelude=None):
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
    assert "'parquet' extra" in shown and not asked
    shown, asked = prepare(f"data.path={root}/v2")
    assert "60 documents" in shown and "2 of 2 validation documents" in shown
    assert {name.partition("-")[0] for name in asked if ".parquet" in name} == {
        "train",
        "validation",
    }
