"""While a program reads a large file in order, other threads fetch and verify what comes next."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cowfs.tree.extents import first_met
from cowfs.tree.filesystem import Filesystem
from cowfs_store.chunks import Digest
from cowfs_store.disk import Bytes

_STRETCH, _LONGEST_LEAD, _THREADS = 1 << 20, 4 << 20, 2


class Sequential:
    """Chunks are kept by address, so no write or rollback can make them stale."""

    def __init__(self, files: Filesystem) -> None:
        self._files = files
        self._threads = ThreadPoolExecutor(_THREADS)
        self._stretches: deque[tuple[int, Future[dict[Digest, Bytes]]]] = deque()
        self._node = self._began = self._reached = self._planned = 0

    def chunks_for(self, node: int, start: int, end: int) -> dict[Digest, Bytes]:
        """Call for each read. Gives those of its chunks that were fetched ahead."""
        stretches, found = self._stretches, dict[Digest, Bytes]()
        if node != self._node or start != self._reached:
            stretches.clear()
            self._node, self._began, self._planned = node, start, 0
        self._reached = end
        if start - self._began >= _STRETCH:
            with suppress(Exception):  # If it matters, the real read will meet it too.
                self._plan(end, end + min(start - self._began, _LONGEST_LEAD))
        while stretches and stretches[0][0] < end:
            found |= stretches[0][1].result()
            if stretches[0][0] + _STRETCH > end:
                break
            stretches.popleft()
        return found

    def _plan(self, start: int, end: int) -> None:
        files = self._files
        for at in range(max(start, self._planned), end, _STRETCH):
            self._planned = at + _STRETCH
            if wanted := first_met(files.extents(self._node, at, self._planned)):
                fetch = self._threads.submit(files.reader.objects.at_hand, wanted)
                self._stretches.append((at, fetch))
