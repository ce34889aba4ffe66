"""Random numbers for users' own models and optimizers, which a resumed run must draw again."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Seed torch's generators from `numbers` alone, and put them back as they were afterwards."""
    seed = zlib.crc32(b" ".join(b"%d" % number for number in numbers))
    on_gpu = device.type in ("cuda", "mps")
    with torch.random.fork_rng(
        [device] if on_gpu else [], device_type=device.type if on_gpu else "cuda"
    ):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
