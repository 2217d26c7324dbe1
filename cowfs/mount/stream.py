"""Tell a stream, which is a long run of large writes of new data, from an ordinary burst.

What is soon overwritten or deleted is no stream: sealed early, it would fill the store until gc.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from weakref import ref

from cowfs.tree.branch import LiveBranch

_LEAST_BYTES, _LEAST_MEAN_WRITE = 512 << 20, 8 << 10
_LONGEST_GAP, _LONGEST_SEAL = 0.5, 5.0


class Stream:
    def __init__(self, branch: LiveBranch) -> None:
        self._branch = branch
        self.is_on = False
        self._position = self._changes = 0  # When the present run began.
        self._growth = self._counted = 0  # During the run, and in the layer when last seen.
        self._layer = ref(branch.files.layer)
        self._seen, self._sealed, self._progressed = -math.inf, 0, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Call as the log grows. The time for which the block holds the writer is no gap."""
        branch, files, now = self._branch, self._branch.files, monotonic()
        layer = files.layer
        self._growth += layer.growth - (self._counted if layer is self._layer() else 0)
        self._layer, self._counted = ref(layer), layer.growth
        if now - self._seen > _LONGEST_GAP:
            self._position, self._changes, self._growth = branch.log.position, files.changes, 0
        written, changes = branch.log.position - self._position, files.changes - self._changes
        is_one = max(_LEAST_BYTES, changes * _LEAST_MEAN_WRITE) <= written <= 2 * self._growth
        if not is_one or branch.sealed != self._sealed:
            self._sealed, self._progressed = branch.sealed, now
        self.is_on = is_one and now - self._progressed < _LONGEST_SEAL  # gc may hold the sealer up.
        yield
        self._seen = monotonic()
