"""Pieces of HTML. Whatever goes into them stays text."""

from __future__ import annotations

import html

from ivme_train.text import printable


def escaped(value: object) -> str:
    return html.escape(printable(str(value)))


def table(headings: list[str], cells: list[list[str]]) -> str:
    """A row whose rank is 1 stands out."""
    lines = ["<tr>", *(f"<th>{escaped(heading)}</th>" for heading in headings), "</tr>"]
    for row in cells:
        lines.append('<tr class="best">' if (headings[0], row[0]) == ("rank", "1") else "<tr>")
        lines += [*(f"<td>{escaped(cell)}</td>" for cell in row), "</tr>"]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'
