"""Keeps users' and models' text from acting as anything but text."""

from __future__ import annotations

import os
import re
import shlex
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters other than tab and newline."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def command_line(*words: str | os.PathLike[str]) -> str:
    """The words, quoted for this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(_quoted_for_windows(str(word)) for word in words)


def _quoted_for_windows(word: str) -> str:
    """Double quotes suit cmd and PowerShell alike, but both expand some characters inside them."""
    if re.fullmatch(r"[\w\\/:.=+-]+", word):
        return word
    if re.search(r'[$`"%!“”„]|\\$', word):  # PowerShell's single quotes expand nothing
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return f'"{word}"'


def with_line_ends(typed: str) -> str:
    """A line end is hard to type in a shell, so a backslash and an n stand for one."""
    return typed.replace(r"\n", "\n")
