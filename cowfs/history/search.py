"""Which checkpoints changed a path."""

import os
from collections.abc import Iterator

from cowfs.history.diff import Delta, equivalent, visible_deltas, within
from cowfs.settings.paths import matcher
from cowfs.tree.sealed import SealedTree


class PathSearch:
    """An empty path stands for all. One with `*`, `?` or `[` is also tried as a pattern."""

    def __init__(self, path: bytes, *, deleted: bool) -> None:
        self._path, self._deleted = path, deleted
        is_pattern = any(sign in path for sign in b"*?[")
        self._pattern = matcher([os.fsdecode(path)]) if is_pattern else None

    def between(self, old: SealedTree, new: SealedTree) -> Iterator[Delta]:
        return (d for d in self._changes(old, new) if d.new is None or not self._deleted)

    def _changes(self, old: SealedTree, new: SealedTree) -> Iterator[Delta]:
        path = self._path
        if old.root == new.root:
            return
        if self._pattern:
            for delta in visible_deltas(old, new):
                is_folder = any(inode and inode.is_folder for inode in delta[1:])
                if within(delta.path, path) or self._pattern(delta.path, is_folder):
                    yield delta
            return
        # For a file two look-ups settle it, however much else the checkpoint changed.
        before, after = old.at(path), new.at(path)
        if before is None and self._deleted:
            return
        if any(inode and inode.is_folder for inode in (before, after)):
            yield from visible_deltas(old, new, [path])
        elif not equivalent(old, before, new, after):
            yield Delta(path, before, after)
