"""Recognising a purged file: its versions, their copies, and texts that quote them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from stat import S_IFREG

from blake3 import blake3

from cowfs.errors import Damaged
from cowfs.history.diff import deltas
from cowfs.tree.extents import LOST
from cowfs.tree.inode import Inode
from cowfs.tree.reach import Search
from cowfs.tree.sealed import INODE, SealedTree, chunk_in, decode_inode, split_key
from cowfs_store.btree import Forest
from cowfs_store.chunks import MAX_CHUNK, Digest

Fingerprint = tuple[int, Digest]
"""A file's size, and a digest of which chunks it has where."""

_SHORTEST_QUOTE, _SHORTEST_LINE = 8, 16
_QUOTED_FILES = 1000
_FILE_OF_LINES = 4 << 10


class Traces:
    def __init__(self, forest: Forest, known: Iterable[Fingerprint] = ()) -> None:
        """`known` comes from an earlier purge, whose files history no longer has."""
        self.forest = forest
        self.fingerprints = set(known)
        self.chunks = {digest for _, digest in self.fingerprints}
        self._versions: dict[int, dict[Digest, tuple[SealedTree, Inode]]] = defaultdict(dict)

    def add_versions(self, roots: Iterable[Digest], path: bytes) -> bool:
        """Learn every file that these trees have at or below `path`. False if they lack it."""
        previous = None
        for root in roots:
            tree = SealedTree(self.forest, root)
            if not (top := tree.at(path)):
                continue
            if previous:
                for delta in deltas(previous, tree, [path]):
                    self.add(tree, delta.new)
            else:
                for _, inode in tree.walk(top):
                    self.add(tree, inode)
            previous = tree
        return previous is not None

    def add(self, tree: SealedTree, inode: Inode | None) -> None:
        if inode and inode.kind == S_IFREG and inode.allocated:
            size, digest = _fingerprint(tree, inode)
            if digest not in self._versions[size]:
                self._versions[size][digest] = SealedTree(self.forest, tree.root), inode
                self.fingerprints.add((size, digest))
                self.chunks.update(chunk.digest for _, chunk in tree.chunks(inode, 0, size))
                self.chunks.discard(LOST)

    def copy_search(self) -> Search[Inode]:
        """Finds the files that are worth giving to `is_copy`."""
        sizes = {size for size, _ in self.fingerprints}

        def inspect(key: bytes, value: bytes) -> Inode | None:
            inode = decode_inode(value) if key[8] == INODE else None
            if not inode or inode.kind != S_IFREG or inode.size not in sizes:
                return None
            return inode if not inode.chunk or inode.chunk in self.chunks else None

        return Search(self.forest, inspect)

    def is_copy(self, tree: SealedTree, inode: Inode) -> bool:
        if _fingerprint(tree, inode) in self.fingerprints:
            return True
        for other, version in self._versions[inode.size].values():
            with suppress(Damaged):  # The same bytes may have been cut in other places.
                if tree.same_content(inode, other, version):
                    return True
        return False

    def chunk_search(self) -> Search[int]:
        """Finds the inodes that share any chunk with a version."""

        def inspect(key: bytes, value: bytes) -> int | None:
            chunk = chunk_in(key, value)
            return split_key(key)[0] if chunk and chunk.digest in self.chunks else None

        return Search(self.forest, inspect)

    def quotes(self, *, lines: bool) -> set[bytes]:
        """What to look for in other data: the small versions and, with `lines`, their lines."""
        found = set()
        for text, _ in zip(self._small_texts(), range(_QUOTED_FILES), strict=False):
            found.add(text.strip())
            if lines and len(text) <= _FILE_OF_LINES:
                stripped = (line.strip() for line in text.splitlines())
                found.update(line for line in stripped if len(line) >= _SHORTEST_LINE)
        return {quote for quote in found if len(quote) >= _SHORTEST_QUOTE}

    def _small_texts(self) -> Iterator[bytes]:
        for size in sorted(size for size in self._versions if size <= MAX_CHUNK):
            for tree, inode in self._versions[size].values():
                with suppress(Damaged):
                    yield tree.read(inode)


def _fingerprint(tree: SealedTree, inode: Inode) -> Fingerprint:
    if inode.chunk and inode.chunk != LOST:
        return inode.size, inode.chunk
    layout = blake3()
    for offset, chunk in tree.chunks(inode, 0, inode.size):
        layout.update(offset.to_bytes(8) + chunk.digest)
    return inode.size, layout.digest()
