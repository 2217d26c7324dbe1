"""While a program is busy with one file of a folder, decode the next."""

from contextlib import suppress
from itertools import islice

from cowfs.tree.filesystem import Filesystem
from cowfs.tree.inode import cookie

_BYTES = 256 << 10
_ENTRIES = 4  # Looked at to find a file with content.


class ReadAhead:
    """It works only for programs that are seen to follow the listing, as grep and tar do."""

    def __init__(self, files: Filesystem) -> None:
        self._files = files
        self._expected = 0
        self._trust = 0

    def after(self, node: int) -> None:
        """A program has begun to read `node`."""
        files = self._files
        with suppress(Exception):  # If it matters, the real read will meet it too.
            inode = files.inode(node)
            # A walk that enters or leaves a subfolder misses once.
            self._trust = 2 if inode.ino == self._expected else max(self._trust - 1, 0)
            for parent, name in inode.links[:1]:
                for _, _, ino in islice(files.layer.listing(parent, cookie(name)), _ENTRIES):
                    if (following := files.layer.inode(ino)).allocated:
                        self._expected = ino
                        if self._trust:
                            end = min(following.size, _BYTES)
                            files.reader.prepare(files.layer.extents(ino, 0, end))
                        return
