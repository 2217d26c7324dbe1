"""What can be learnt about a tree's damage without reading its files."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from cowfs.errors import Damaged
from cowfs.text import quoted
from cowfs.tree.extents import LOST
from cowfs.tree.sealed import SealedTree, chunk_in, split_key
from cowfs_store import packs
from cowfs_store.chunks import Digest

_ITEMS = 2000
_BYTES_READ = 1 << 20
_NAMED = 5


def require_readable(old: SealedTree, new: SealedTree, checkpoint: str) -> None:
    """Refuse a switch from `old` that is seen to bring in damage. Its cost is bounded."""
    hint = "Nothing has changed. Run `cowfs fsck --repair`, or go on with --force."
    try:
        new.forest.node(new.root)
        inodes = set(islice(_damaged_inodes(old, new), _NAMED))
        paths = sorted(new.path_of(new.inode(ino).links[0]) for ino in inodes)
    except Damaged as error:
        raise Damaged(f"Checkpoint {checkpoint} is damaged. {error}", hint) from None
    if paths:
        names = ", ".join(map(quoted, paths))
        raise Damaged(f"Checkpoint {checkpoint} is damaged: {names} cannot be read.", hint)


def _damaged_inodes(old: SealedTree, new: SealedTree) -> Iterator[int]:
    objects, budget = new.forest.objects, _BYTES_READ
    if objects.elsewhere:  # What is absent here can be fetched.
        return
    pack_sizes: dict[int, int] | None = None
    for key, value in islice(_new_items(old, new), _ITEMS):
        if not (chunk := chunk_in(key, value)):
            continue
        if chunk.digest == LOST or not (location := objects.index.find(chunk.digest)):
            sound = False
        elif (budget := budget - chunk.size) >= 0:
            sound = objects.is_intact(chunk.digest)
        else:
            pack_sizes = pack_sizes or packs.sizes(objects.folder)
            sound = location.offset + location.size <= pack_sizes.get(location.pack, 0)
        # A second look, since gc may just have moved the chunk.
        if not sound and not objects.is_intact(chunk.digest):
            yield split_key(key)[0]


def _new_items(old: SealedTree, new: SealedTree) -> Iterator[tuple[bytes, bytes]]:
    """The items of `new` that `old` lacks. Damage in `old` is no obstacle."""
    forest = new.forest

    def is_shared(digest: Digest, level: int, key: bytes) -> bool:
        try:
            at, node = old.root, forest.node(old.root)
            while at != digest and node.level > level:
                at = node.values[bisect_right(node.keys, key, 1) - 1]
                node = node if at == digest else forest.node(at)
        except Damaged:
            return False
        return at == digest

    def below(digest: Digest) -> Iterator[tuple[bytes, bytes]]:
        node = forest.node(digest)
        for key, value in zip(node.keys, node.values, strict=True):
            if node.level:
                if not is_shared(value, node.level - 1, key):
                    yield from below(value)
                continue
            with suppress(Damaged):
                if forest.get(old.root, key) == value:
                    continue
            yield key, value

    return below(new.root) if new.root != old.root else iter(())
