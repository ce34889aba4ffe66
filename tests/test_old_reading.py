"""Runs of earlier releases read their files as those releases did."""

import bz2
import json

import pytest
from helpers import config_of, written
from test_files import zipped

from ivme_train.data.read.conversations import Conversation
from ivme_train.migrations.old_reading import OldCorpus, old_listing


def read(path, version):
    config = config_of().data
    corpus = OldCorpus(old_listing([path], "data.path", config, version), config, None, version)
    return [piece.text for piece in corpus.pieces(999, int)]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (1, ["about", " spaced", "plain"]),
        (2, ["comic", "packed", "spaced", "plain"]),
        (3, ["comic", "packed", "spaced", "plain"]),
    ],
)
def test_a_folder(version, expected):
    written("all/README.md", "about")
    written("all/a.cbz", zipped({"page.txt": "comic"}))
    written("all/b.txt.bz2", bz2.compress(b"packed"))
    written("all/c.csv", "id, text\n1, spaced\n")
    written("all/d.txt", "plain")
    assert read("all", version) == expected


def test_accents_were_composed():
    assert read(written("a.txt", "cafe\u0301"), 3) == ["caf\u00e9"]


def test_images_and_preferred_replies_were_passed_over():
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    written("a.jsonl", json.dumps({"messages": turns, "chosen": "b", "images": ["a.jpg"]}))
    assert read("a.jsonl", 3) == [json.dumps(turns)]


def test_version_2_knew_no_history_and_preferred_a_text_field():
    record = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    written("a.jsonl", json.dumps(record))
    written("b.jsonl", json.dumps(record | {"text": "joined"}))
    for version, contents in ((2, "cd"), (3, "abcd")):
        (text,) = read("a.jsonl", version)
        assert "".join(turn["content"] for turn in Conversation.from_json(text)) == contents
    assert read("b.jsonl", 2) == ["joined"]
    assert read("b.jsonl", 3) == read("a.jsonl", 3)
