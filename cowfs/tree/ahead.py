"""While a program is busy with one sealed file, decode those that follow it in the tree."""

from collections import deque
from collections.abc import Iterator
from stat import S_IFDIR

from cowfs.tree.filesystem import Filesystem
from cowfs.tree.inode import ROOT, TYPE_BITS, Inode, cookie
from cowfs.tree.nodes import INODE_MASK
from cowfs.tree.sealed import SealedTree
from cowfs.tree.sequential import Sequential
from cowfs_store.disk import Bytes

_LARGEST_FILE = 512 << 10  # In larger ones, the kernel reads ahead by itself.
_WIDEST_WINDOW = 2 << 20
_BATCH = 32 << 10  # A request waits for a batch, and its program for the request.
_COST_OF_A_FILE = 8 << 10
_BARREN = 256  # So many entries with no content in a row end a walk.


class ReadAhead:
    """It works only for programs that are seen to walk in listing order, as grep and tar do."""

    def __init__(self, files: Filesystem) -> None:
        self._files, self._large = files, Sequential(files)
        self.is_due = False
        """Whether `advance` has something to do."""
        self._tree: SealedTree | None = None
        self._walk: Iterator[Inode] = iter(())
        self._expected: deque[tuple[Inode, bytes]] = deque()
        self._ino, self._content = 0, b""
        self._window = self._held = 0

    def read(self, node: int, offset: int, size: int) -> list[Bytes]:
        files, ino = self._files, node & INODE_MASK
        layer = files.layer
        if ino not in layer.inodes and node not in files.nodes.orphans.inodes:
            if not offset and isinstance(layer.below, SealedTree):
                self._follow(layer.below, ino)
            if ino == self._ino and self._content and layer.below is self._tree:
                return [memoryview(self._content)[offset : offset + size]]
        return files.read_pieces(
            node, offset, size, self._large.chunks_for(node, offset, offset + size)
        )

    def advance(self) -> None:
        """Expect a few more files. Until a guess has come true, their content is left alone."""
        batch, self.is_due = [], False
        enough = min(self._window, self._held + _BATCH)
        try:
            for inode in self._walk:
                batch.append(inode)
                self._held += _cost(inode)
                if self._held >= enough:
                    self.is_due = self._held < self._window
                    break
            self._expected += self._decoded(batch)
        except Exception:  # If it matters, the real read will meet it too.
            self.is_due = False

    def _follow(self, tree: SealedTree, ino: int) -> None:
        self._ino = ino
        if self._expected and self._expected[0][0].ino == ino and tree is self._tree:
            inode, self._content = self._expected.popleft()
            self._held -= _cost(inode)
            self._window = min(2 * self._window + _COST_OF_A_FILE, _WIDEST_WINDOW)
            self.is_due = self._held + _BATCH < self._window or not self._expected
        else:
            self._expected.clear()
            self._tree, self._walk, self._content = tree, _files_after(tree, ino), b""
            self._window = self._held = 0
            self.is_due = True

    def _decoded(self, batch: list[Inode]) -> Iterator[tuple[Inode, bytes]]:
        """Each file's whole content, or none of it."""
        assert self._tree
        largest = _LARGEST_FILE if self._window else 0
        layouts = [self._tree.digests(inode) if inode.size <= largest else [] for inode in batch]
        wanted = [digest for layout in layouts for digest in layout]
        found = self._files.reader.objects.at_hand(wanted) if wanted else {}
        for inode, layout in zip(batch, layouts, strict=True):
            content = b"".join([found.get(digest, b"") for digest in layout])
            yield inode, content if len(content) == inode.size else b""


def _cost(inode: Inode) -> int:
    return _COST_OF_A_FILE + (inode.size if inode.size <= _LARGEST_FILE else 0)


def _files_after(tree: SealedTree, ino: int) -> Iterator[Inode]:
    """The files with content that a depth-first walk meets after `ino`."""
    barren = 0
    while ino != ROOT and (barren := barren + 1) <= _BARREN:  # Damaged links may form a circle.
        ino, name = tree.inode(ino).links[0]
        listings = [tree.listing(ino, cookie(name))]
        while listings:
            if (entry := next(listings[-1], None)) is None:
                listings.pop()
            elif (barren := barren + 1) > _BARREN:
                return
            elif (inode := tree.inode(entry[2])).mode & TYPE_BITS == S_IFDIR:
                listings.append(tree.listing(inode.ino))
            elif inode.allocated:
                barren = 0
                yield inode
