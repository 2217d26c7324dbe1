"""Which inodes and entries differ between two sealed trees."""

from typing import NamedTuple

from cowfs.tree.inode import Link
from cowfs.tree.sealed import ENTRY, SealedTree, split_key


class Touched(NamedTuple):
    inodes: set[int]
    entries: set[Link]


def touched(old: SealedTree, new: SealedTree) -> Touched:
    """Its cost follows the size of the difference, not of the trees."""
    result = Touched(set(), set())
    for key, _, _ in old.forest.differences(old.root, new.root):
        ino, kind, name = split_key(key)
        result.inodes.add(ino)
        if kind == ENTRY:
            result.entries.add((ino, name))
    return result
