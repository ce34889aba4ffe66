"""Keeps users' and models' text from acting as anything but text."""

from __future__ import annotations

import os
import re
import shlex
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with its control characters spelled out, other than tab and newline."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def command_line(*words: str | os.PathLike[str]) -> str:
    """Join the words into a command, quoted for this system's shell."""
    if sys.platform != "win32":
        return shlex.join(map(str, words))
    return " ".join(_quoted_for_windows(str(word)) for word in words)


def _quoted_for_windows(word: str) -> str:
    """Quote a word for cmd and PowerShell. Both expand some characters inside double quotes."""
    if re.fullmatch(r"[\w\\/:.=+-]+", word):
        return word
    if re.search(r'[$`"%!“”„]|\\$', word):  # PowerShell's single quotes expand nothing
        return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"
    return f'"{word}"'


def with_line_ends(typed: str) -> str:
    """Turn each backslash and n into a line end, which is hard to type in a shell."""
    return typed.replace(r"\n", "\n")
