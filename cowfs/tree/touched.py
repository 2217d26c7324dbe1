"""Which inodes and entries differ between two sealed trees."""

from typing import NamedTuple

from cowfs.tree.inode import Link
from cowfs.tree.sealed import ENTRY, SealedTree, split_key

SAMPLE = 2000
Item = tuple[bytes, bytes]


class Touched(NamedTuple):
    inodes: set[int]
    entries: set[Link]


def touched(old: SealedTree, new: SealedTree, arrivals: list[Item] | None = None) -> Touched:
    """Its cost follows the size of the difference, not of the trees.

    `arrivals` gets the first `SAMPLE` items that only `new` has.
    """
    result = Touched(set(), set())
    for key, _, value in old.forest.differences(old.root, new.root):
        ino, kind, name = split_key(key)
        result.inodes.add(ino)
        if kind == ENTRY:
            result.entries.add((ino, name))
        if arrivals is not None and value is not None and len(arrivals) < SAMPLE:
            arrivals.append((key, value))
    return result
