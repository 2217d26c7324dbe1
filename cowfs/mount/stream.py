"""Tell a stream, which is a long run of large writes, from an ordinary burst."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from cowfs.tree.branch import LiveBranch

_LEAST_BYTES, _LEAST_MEAN_WRITE = 512 << 20, 8 << 10
_LONGEST_GAP = 0.5


class Stream:
    def __init__(self, branch: LiveBranch) -> None:
        self._branch = branch
        self.is_on = False
        self._position = self._changes = 0  # When the present run began.
        self._seen = -math.inf

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Call as the log grows. The time for which the block holds the writer is no gap."""
        position, changes = self._branch.log.position, self._branch.files.changes
        if monotonic() - self._seen > _LONGEST_GAP:
            self._position, self._changes = position, changes
        least = max(_LEAST_BYTES, (changes - self._changes) * _LEAST_MEAN_WRITE)
        self.is_on = position - self._position >= least
        yield
        self._seen = monotonic()
