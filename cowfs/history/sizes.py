"""How much larger one tree is than another, from their difference alone."""

from typing import NamedTuple

from cowfs.tree.extents import Chunk
from cowfs.tree.sealed import INODE, SealedTree, chunk_in, decode_inode, split_key


class Growth(NamedTuple):
    files: int
    bytes: int
    written: int
    """The size of the chunks that the changed files hold now, and did not before."""


def growth(old: SealedTree, new: SealedTree) -> Growth:
    files = size = 0
    chunks: dict[int, set[Chunk]] = {-1: set(), 1: set()}
    for key, before, after in old.forest.differences(old.root, new.root):
        for sign, value in (-1, before), (1, after):
            if value is None:
                continue
            if split_key(key)[1] == INODE and not (inode := decode_inode(value)).is_folder:
                files, size = files + sign, size + sign * inode.size
            if chunk := chunk_in(key, value):
                chunks[sign].add(chunk)
    return Growth(files, size, sum(chunk.size for chunk in chunks[1] - chunks[-1]))
