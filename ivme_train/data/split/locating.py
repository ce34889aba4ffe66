"""Finds the passages of a run's record in another text, by their hashes alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from ivme_train.data.split.hashing import HashSet
from ivme_train.data.split.record import Passage, passage_hash
from ivme_train.data.split.stretches import Stretch


def locate(passages: Iterable[Passage], stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    """Yield every exact copy of the passages in a text, in order and without overlap.

    A passage that is too short to have a window is found only where it is a whole document.
    """
    by_opening = defaultdict[int, dict[str, Passage]](dict)
    lengths, hashes = set(), set()
    for passage in passages:
        by_opening[passage.opening][passage.hash] = passage
        lengths.add(passage.stop - passage.start)
        hashes.add(passage.hash)
    openings = HashSet(np.array(list(by_opening), np.uint64))

    for stretch in stretches:
        if len(stretch) in lengths and passage_hash(stretch.content) in hashes:
            yield stretch
        elif not stretch.is_conversation:
            window_hashes, done = stretch.hashes(), 0
            for window in np.sort(openings.find(window_hashes)[0]).tolist():
                for passage in by_opening[int(window_hashes[window])].values():
                    start = stretch.offset_of(window) - passage.indent
                    stop = start + (passage.stop - passage.start) * stretch.WIDTH
                    if start >= done and passage_hash(stretch.content[start:stop]) == passage.hash:
                        yield stretch.part(start, stop)
                        done = stop
