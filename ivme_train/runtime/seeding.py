"""Random numbers for users' own models and optimizers, which a resumed run must draw again."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Inside, torch's generators follow from `numbers` alone. Afterwards they are as they were."""
    seed = zlib.crc32(b" ".join(b"%d" % number for number in numbers))
    on_gpu = device.type in ("cuda", "mps")
    with torch.random.fork_rng(
        [device] if on_gpu else [], device_type=device.type if on_gpu else "cuda"
    ):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
