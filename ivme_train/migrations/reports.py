"""Recognizes the reports and leaderboards of earlier releases, which a new one may replace."""

from __future__ import annotations

# Columns that leaderboard.csv has had, and may not have today.
RETIRED_COLUMNS = ("val_bpb_stderr",)

_START = b'<!doctype html>\n<html lang="en"><head>'
_LEAD = b"Ranked by validation bits per byte. Lower is better."


def is_unsealed_report(content: bytes) -> bool:
    """Return whether this is a report.html of a release that put no checksum in it."""
    return content.startswith(_START) and _LEAD in content and content.endswith(b"</html>\n")
