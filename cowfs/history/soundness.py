"""What can be learnt about a tree's damage without reading its files."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from cowfs.errors import Damaged
from cowfs.text import quoted
from cowfs.tree.extents import LOST, Chunk
from cowfs.tree.inode import Inode
from cowfs.tree.sealed import SealedTree, chunk_in, split_key
from cowfs.tree.touched import SAMPLE, Item
from cowfs_store import packs
from cowfs_store.btree import Forest, Node
from cowfs_store.chunks import Digest
from cowfs_store.replica.lazy import Elsewhere

_BYTES_READ = 1 << 20
_NAMED = 5
_HINT = "Nothing has changed. Run `cowfs fsck --repair`, or go on with --force."


def require_readable(
    old: SealedTree, new: SealedTree, checkpoint: str, arrivals: list[Item] | None = None
) -> None:
    """Refuse a switch from `old` that is seen to bring in damage. Its cost is bounded.

    `arrivals`, from `touched`, spare it a comparison of the two trees.
    """
    try:
        new.forest.node(new.root)
        items = islice(_new_items(old, new), SAMPLE) if arrivals is None else arrivals
        inodes = set(islice(_damaged_inodes(new, items), _NAMED))
        paths = sorted(new.path_of(new.inode(ino).links[0]) for ino in inodes)
    except Damaged as error:
        raise Damaged(f"Checkpoint {checkpoint} is damaged. {error}", _HINT) from None
    if paths:
        names = ", ".join(map(quoted, paths))
        raise Damaged(f"Checkpoint {checkpoint} is damaged: {names} cannot be read.", _HINT)


def departing(old: SealedTree, new: SealedTree, *, force: bool) -> SealedTree:
    """For a switch that met damage: `old`, read so that its damage is no obstacle to leaving it.

    Unless `force`, damage in the nodes that `new` would bring in is still an error.
    """
    try:
        deque(() if force else _new_items(old, new), maxlen=0)
    except Damaged as error:
        raise Damaged(f"The checkpoint is damaged. {error}", _HINT) from None
    return _Departing(old, new)


class _Departing(SealedTree):
    """What cannot be read counts as absent, but for folders that `new` has, which survive."""

    def __init__(self, old: SealedTree, new: SealedTree) -> None:
        super().__init__(_Forgiving(old.forest), old.root)
        self._strict, self._new = old, new

    def find(self, ino: int) -> Inode | None:
        try:
            return self._strict.find(ino)
        except Damaged:
            survivor = self._new.find(ino)
            return survivor if survivor and survivor.is_folder else None

    def chunks(self, inode: Inode, start: int, end: int) -> Iterator[tuple[int, Chunk]]:
        try:
            for offset, chunk in self._strict.chunks(inode, start, end):
                start = offset + chunk.size
                yield offset, chunk
        except Damaged:  # Not a hole, which whoever holds the file open would read as zeros.
            if start < inode.size:
                yield start, Chunk(LOST, inode.size - start)


class _Forgiving(Forest):
    def __init__(self, forest: Forest) -> None:
        super().__init__(forest.objects)
        self._strict = forest

    def node(self, digest: Digest) -> Node:
        try:
            return self._strict.node(digest)
        except Damaged:
            return Node(0, [], [])


def _damaged_inodes(new: SealedTree, items: Iterable[Item]) -> Iterator[int]:
    objects, budget = new.forest.objects, _BYTES_READ
    if isinstance(objects.elsewhere, Elsewhere) and objects.elsewhere.origins():
        return  # What is absent here can be fetched.
    pack_sizes: dict[int, int] | None = None
    for key, value in items:
        if not (chunk := chunk_in(key, value)) or objects.is_fresh(chunk.digest):
            continue
        if (budget := budget - chunk.size) >= 0:
            sound = objects.is_intact(chunk.digest)
        elif not (location := objects.index.find(chunk.digest)):
            sound = False
        else:
            pack_sizes = pack_sizes or packs.sizes(objects.folder)
            sound = location.offset + location.size <= pack_sizes.get(location.pack, 0)
        # A second look, since gc may just have moved the chunk.
        if not sound and not objects.is_intact(chunk.digest):
            yield split_key(key)[0]


def _new_items(old: SealedTree, new: SealedTree) -> Iterator[Item]:
    """The items of `new` that `old` lacks. Damage in `old` is no obstacle."""
    forest = new.forest

    def old_items(level: int, key: bytes) -> set[Item]:
        """Of the node at which `old` keeps `key`, on one level."""
        try:
            node = forest.node(old.root)
            while node.level > level:
                node = forest.node(node.values[bisect_right(node.keys, key, 1) - 1])
        except Damaged:
            return set()
        return set(zip(node.keys, node.values, strict=True))

    def below(digest: Digest) -> Iterator[Item]:
        node, known = forest.node(digest), set[Item]()
        for item in zip(node.keys, node.values, strict=True):
            if item not in known and item not in (known := old_items(node.level, item[0])):
                yield from below(item[1]) if node.level else [item]

    return below(new.root) if new.root != old.root else iter(())
