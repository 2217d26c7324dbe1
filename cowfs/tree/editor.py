"""Make a new sealed tree from an old one, with no log: for imports, restores and merges."""

import os
import time
from collections.abc import Iterable
from stat import S_IFDIR, S_IFREG

from cowfs.errors import Error
from cowfs.text import quoted
from cowfs.tree import sealed
from cowfs.tree.extents import Chunk
from cowfs.tree.fold import fold, store_blocks
from cowfs.tree.inode import ROOT, Inode
from cowfs.tree.layer import Layer
from cowfs.tree.sealed import SealedTree
from cowfs_store.btree import Forest

_INODES_IN_MEMORY = 30_000


def empty_tree(forest: Forest) -> SealedTree:
    root = Inode(ROOT, S_IFDIR | 0o755, os.getuid(), os.getgid(), 0, 0, 0)
    update = (sealed.inode_key(ROOT), sealed.encode_inode(root))
    with forest.objects.writing():
        return SealedTree(forest, forest.update(forest.empty(), [update]))


class Editor:
    """Use inside `Objects.writing`. Inodes that it returns are valid until the next `relieve`."""

    def __init__(self, tree: SealedTree, next_inode: int = 0) -> None:
        self.forest = tree.forest
        self.layer = Layer(tree, max(next_inode, tree.next_inode()))
        self.now = time.time_ns()
        self._copies: dict[object, int] = {}

    def finish(self) -> SealedTree:
        tree = fold(self.layer)
        self.layer = Layer(tree, self.layer.next_inode)
        return tree

    def relieve(self, most: int = _INODES_IN_MEMORY) -> None:
        """Keep memory flat over a long run of edits."""
        if len(self.layer.inodes) + len(self.layer.deleted) >= most:
            self.finish()

    # By inode

    def create(self, parent: int, name: bytes, like: Inode) -> Inode:
        """A new, empty inode with the attributes of `like`, under a name that is free."""
        inode = Inode(self.layer.next_inode, like.mode, like.uid, like.gid, 0, 0, 0)
        inode.target, inode.size, inode.rdev = like.target, len(like.target), like.rdev
        copy_attributes(like, inode)
        inode.birth = like.birth or like.ctime  # It surely existed by then.
        self.layer.add(inode)
        self.layer.attach(self.layer.own(parent), name, inode)
        return inode

    def link(self, parent: int, name: bytes, ino: int) -> None:
        self.layer.attach(self.layer.own(parent), name, self.layer.own(ino))

    def unlink(self, parent: int, name: bytes) -> None:
        """Remove a name, if it exists, with everything below it."""
        layer = self.layer
        stack = [(parent, name)] if layer.lookup(parent, name) else []
        while stack:
            parent, name = stack[-1]
            inode = layer.own(layer.lookup(parent, name))
            if inode.is_folder and inode.size:
                stack += [(inode.ino, child) for _, child, _ in layer.listing(inode.ino)]
                continue
            layer.detach(layer.own(parent), name, inode)
            if not inode.links:
                layer.discard(inode.ino)
            stack.pop()

    def fill(self, inode: Inode, chunks: Iterable[tuple[int, Chunk]], size: int) -> None:
        """Replace a file's content with stored chunks."""
        self.layer.resize(inode, 0)
        for offset, chunk in chunks:
            self.layer.lay(inode, (offset, offset + chunk.size, chunk, 0))
        inode.size = size

    # By path. These set the times of what they change to now, or builds would go stale.

    def at(self, path: bytes) -> Inode | None:
        return self.layer.at(path)

    def remove(self, path: bytes) -> None:
        parent, _, name = path.rpartition(b"/")
        if (folder := self.at(parent)) and self.layer.lookup(folder.ino, name):
            self.unlink(folder.ino, name)
            self.touch(folder.ino)

    def copy(self, path: bytes, source: SealedTree, inode: Inode, twin: int = 0) -> None:
        """Make `path` like one inode of another tree. A folder's entries are not copied.

        Missing parents are made like the source's. Hard links among the copies are kept.
        `twin` is an equal inode of this tree, to link to instead.
        """
        self.relieve()
        if inode.is_folder and (present := self.at(path)) and present.is_folder:
            copy_attributes(inode, self.layer.own(present.ino))
            self.touch(present.ino)
            return
        parent, name = self._vacate(path, source)
        identity = source.root, inode.ino, inode.mode, inode.uid, inode.gid, inode.xattrs
        if (twin := twin or self._copies.get(identity, 0)) and self.layer.find(twin):
            self.link(parent, name, twin)
            return
        made = self.create(parent, name, inode)
        if inode.kind == S_IFREG:
            self.fill(made, source.chunks(inode, 0, inode.size), inode.size)
        if len(inode.links) > 1:
            self._copies[identity] = made.ino
        self.touch(made.ino)

    def write(self, path: bytes, like: Inode, blocks: Iterable[bytes]) -> Inode:
        """Put a file with new content at `path`."""
        self.relieve()
        chunks = list(store_blocks(self.forest.objects, 0, blocks))
        made = self.create(*self._vacate(path, None), like)
        self.fill(made, chunks, sum(chunk.size for _, chunk in chunks))
        self.touch(made.ino)
        return made

    def _vacate(self, path: bytes, source: SealedTree | None) -> tuple[int, bytes]:
        *folders, name = path.split(b"/")
        parent = ROOT
        for depth, folder in enumerate(folders, 1):
            ino = self.layer.lookup(parent, folder)
            if not ino or not self.layer.inode(ino).is_folder:
                above = b"/".join(folders[:depth])
                if ino:
                    raise Error(
                        f"Cannot put back {quoted(path)}: {quoted(above)} is not a folder.",
                        hint=f"Move {quoted(above)} away, or name it as the path.",
                    )
                like = source.at(above) if source else None
                like = like if like and like.is_folder else self.layer.inode(parent)
                ino = self.create(parent, folder, like).ino
                self.touch(parent)
            parent = ino
        self.unlink(parent, name)
        self.touch(parent)
        return parent, name

    def touch(self, ino: int) -> None:
        inode = self.layer.own(ino)
        inode.mtime = inode.ctime = self.now


def copy_attributes(source: Inode, inode: Inode) -> None:
    inode.mode, inode.uid, inode.gid = source.mode, source.uid, source.gid
    inode.atime, inode.mtime, inode.ctime = source.atime, source.mtime, source.ctime
    inode.xattrs, inode.birth = source.xattrs, inode.birth or source.birth
