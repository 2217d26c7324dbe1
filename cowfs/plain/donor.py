"""Share a file's blocks with its twin in another plain folder, where the disk has reflinks."""

import os
from contextlib import suppress

from cowfs.errors import Damaged
from cowfs.plain import files
from cowfs.plain.files import Stamps
from cowfs.plain.quiet import Files
from cowfs.system import calls
from cowfs.tree.inode import Inode
from cowfs.tree.sealed import SealedTree


class Donor:
    """A folder that held `tree` when last seen. Its stamps vouch for each file, unlocked."""

    def __init__(self, top: int, tree: SealedTree, stamps: Stamps) -> None:
        self._top, self._tree, self._stamps = top, tree, stamps
        self._files = Files("")
        self._able = True

    def fill(self, file: int, path: bytes, tree: SealedTree, inode: Inode) -> bool:
        """Give an empty file the content of `inode`. If that cannot be, it stays empty."""
        if not (self._able and inode.size):
            return False
        with suppress(OSError, Damaged):
            twin = self._tree.at(path)
            if twin and self._tree.same_layout(twin, tree, inode) and self._clone(file, path, twin):
                return True
        os.ftruncate(file, 0)
        return False

    def _clone(self, file: int, path: bytes, twin: Inode) -> bool:
        parent, _, name = path.rpartition(b"/")
        folder = files.open_below(self._top, parent)
        try:
            if not self._holds(found := os.lstat(name, dir_fd=folder), twin):
                return False
            source = self._files.open(folder, name, found)
        finally:
            os.close(folder)
        try:
            self._able = calls.reflink(source, file)
            return self._able and self._holds(os.fstat(source), twin)  # It may just have changed.
        finally:
            self._files.close(source)

    def _holds(self, found: os.stat_result, twin: Inode) -> bool:
        return Stamps.of(found, twin) in self._stamps.known
