"""Reads a Jupyter notebook as the text that its author typed."""

from __future__ import annotations

import json
import re

from ivme_train.data.read.records import BadRecord

_INLINE_DATA = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]+")  # a picture pasted into Markdown


def notebook_text(content: str) -> str:
    """Return the cells with a blank line between them. Their outputs are left out."""
    if not content.strip():
        return ""
    try:
        notebook = json.loads(content)
        sheets = notebook.get("worksheets", [notebook])  # Before 2015, cells lay in worksheets.
        cells = [cell for sheet in sheets for cell in sheet["cells"]]
        sources = ["".join(cell.get("source", cell.get("input", ""))) for cell in cells]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        line = getattr(error, "lineno", 1)
        raise BadRecord(line, f"broken notebook ({error}). Fix or remove it.") from error
    text = "\n\n".join(source.strip("\n") for source in sources if source.strip())
    return _INLINE_DATA.sub("", text)
