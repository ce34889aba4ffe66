"""Loads an export with the tool that it is for, and compares it with the run's own model."""

from __future__ import annotations

import contextlib
import importlib.metadata
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ivme_train.data.read import hub
from ivme_train.data.read.corpus import Corpus
from ivme_train.data.read.listing import list_files
from ivme_train.data.tokenize.template import render_chat
from ivme_train.errors import IvmeError
from ivme_train.events import Listener
from ivme_train.hf.gguf_tokenizer import prompt_style
from ivme_train.hf.loading import asking_transformers, import_transformers
from ivme_train.hf.remote_code import CODE_FILE
from ivme_train.runs.trained import Trained

SAMPLE_BYTES = 4000  # Of each source.
COMPARED_TOKENS = 128  # The logits of this many are compared.
# The largest difference that rounding explains, as a share of the logits' range.
LOGIT_TOLERANCE = 1e-3
# This is checked too, and stands in for the run's text if that is not at hand. Its accents and its
# Bengali letter are not in Unicode's normal form.
PROBE = "The 1984 cafe\u0301 didn't  open.\n\tif x >= 10: İz, \u09ac\u09bf\u09b7\u09df, 面包."


def check_hf(trained: Trained, folder: Path, listener: Listener) -> None:
    """Raise unless transformers gives the run's token ids and logits from this folder."""
    if not _has_current_transformers():
        listener.notice("The export was not checked, which needs transformers 5 or newer.")
        return
    text = _sample(trained)
    if trained.checkpoint.inputs.has_chats:  # The role markers must be read as markers.
        text += render_chat(trained.tokenizer, [{"role": "user", "content": "a"}], prompting=True)
    ids = trained.tokenizer.prompt_backend.encode(text).ids
    compared = torch.tensor([ids[: min(COMPARED_TOKENS, trained.model.config.context)]])
    with asking_transformers("the export"), torch.no_grad():
        module = _load_module(folder)
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            folder, config=module.config, trust_remote_code=False
        )
        their_ids = tokenizer(text).input_ids
        their_logits = module(compared).logits
    _compare_ids(trained, ids, their_ids, "transformers")
    with torch.no_grad():
        logits = trained.model(compared)
    difference = (logits - their_logits).abs().max()
    if not difference <= LOGIT_TOLERANCE * (logits.max() - logits.min()):
        raise IvmeError(
            f"The export's logits in transformers differ from the run's by {difference:.3g}, so it "
            "was not written. If the run has diverged, export an earlier --step. Otherwise try "
            "another version of transformers, and please report this."
        )
    listener.notice("Checked: transformers gives the same token ids and logits.")


def check_gguf(trained: Trained, path: Path, listener: Listener) -> None:
    """Raise unless llama.cpp gives the run's token ids from this file."""
    program = shutil.which("llama-tokenize")
    if not program:
        listener.notice("The export was not checked, because llama-tokenize is not on the PATH.")
        return
    tokenizer, text = trained.tokenizer, _sample(trained)
    if tokenizer.normalizes_to_nfc:  # llama.cpp cannot, and the export says so.
        text = unicodedata.normalize("NFC", text)
    expected = tokenizer.plain_ids(text)
    has_chats = bool(trained.checkpoint.inputs.has_chats)
    if (
        prompt_style(tokenizer, False).adds_space
        and not prompt_style(tokenizer, has_chats).adds_space
    ):
        text = f" {text}"  # This file is set up for conversations, which begin without a space.
    flags = ["--ids", "--no-bos", "--no-escape", "--no-parse-special"]
    with tempfile.TemporaryDirectory() as scratch:
        prompt = Path(scratch, "prompt")
        prompt.write_bytes(text.encode())
        result = subprocess.run([program, "-m", path, "-f", prompt, *flags], capture_output=True)
    try:
        their_ids = json.loads(result.stdout)
    except ValueError:
        cause = " ".join(result.stderr.decode(errors="replace").splitlines()[-3:])
        listener.warning(f"{program} cannot load the export, and may be too old: {cause}")
        return
    _compare_ids(trained, expected, their_ids, "llama.cpp")
    listener.notice("Checked: llama.cpp gives the same token ids.")


def _has_current_transformers() -> bool:
    """Return whether a transformers is installed that knows every architecture which we export."""
    try:
        return int(importlib.metadata.version("transformers").partition(".")[0]) >= 5
    except importlib.metadata.PackageNotFoundError:
        return False


def _load_module(folder: Path) -> Any:
    """Load the model. Our modelling file runs from where it is, so that no copy of it is cached."""
    loader = import_transformers().AutoModelForCausalLM
    if not (folder / CODE_FILE).exists():
        return loader.from_pretrained(folder, trust_remote_code=False)
    with _imported(folder / CODE_FILE) as code:
        return code.IvmeForCausalLM.from_pretrained(folder)


@contextlib.contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """Run a file as a module, without leaving compiled code beside it."""
    module = ModuleType("ivme_export")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # transformers looks its classes' modules up.
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        yield module
    finally:
        del sys.modules[module.__name__]


def _compare_ids(trained: Trained, ours: list[int], theirs: list[int], tool: str) -> None:
    if ours == theirs:
        return
    pairs = enumerate(itertools.zip_longest(ours, theirs))
    first = next(index for index, (one, other) in pairs if one != other)
    passage = trained.tokenizer.backend.decode(ours[max(0, first - 2) : first + 5])
    raise IvmeError(
        f"{tool} splits {passage!r} into other tokens than the run does, so the export would be a "
        f"worse model, and was not written. Try the other --format or another version of {tool}, "
        "and please report this."
    )


def _sample(trained: Trained) -> str:
    """Return PROBE and the beginning of each of the run's local sources that can still be read."""
    texts = [PROBE]
    for part in trained.folder.spec().data.parts().values():
        paths = part.path or ()
        if not paths or part.format == "tokens" or any(p.startswith(hub.PREFIX) for p in paths):
            continue
        with contextlib.suppress(IvmeError, OSError):
            corpus = Corpus(list_files(paths, "data.path", part, Listener()), part, SAMPLE_BYTES)
            pieces = corpus.pieces(SAMPLE_BYTES, lambda size: None)
            texts += [piece.text[:SAMPLE_BYTES] for piece in pieces]
    return "\n".join(reversed(texts)).strip()
