"""Standard streams that were closed before the program began."""

from __future__ import annotations

import os
import sys


def open_closed_streams() -> None:
    """Point any closed standard stream at the null device.

    Otherwise the next file to be opened, such as a checkpoint, would take the descriptor of
    stdout, and whatever a library printed would land in it.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # the lowest free descriptor
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None or stream.closed:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
