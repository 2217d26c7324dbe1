"""Changes held in memory over a sealed tree, or over a layer that is being sealed.

One `apply` serves the mount, recovery and the sealer. It checks nothing: the filesystem has
done so before it logged the record.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import merge
from stat import S_IFDIR
from typing import Any

from cowfs.tree import acl, records
from cowfs.tree.extents import Chunk, Extent, Writes
from cowfs.tree.inode import TYPE_BITS, Inode, cookie
from cowfs.tree.sealed import Listed, SealedTree, Tree
from cowfs.tree.segments import Payload


class Layer(Tree):
    def __init__(self, below: "SealedTree | Layer", next_inode: int) -> None:
        self.below = below
        self.first_inode = next_inode
        """Inodes from this number on were born here, so nothing below knows them."""
        self.next_inode = next_inode
        self.inodes: dict[int, Inode] = {}
        self.deleted: set[int] = set()
        self.unnamed: set[int] = set()
        """Files that began here with no name. Their numbers may be older than the layer."""
        self.entries: dict[int, dict[bytes, int]] = {}  # 0 hides an entry below.
        self.writes: dict[int, Writes] = {}
        self.growth = 0
        """By about how many bytes the files' content has grown here, or shrunk."""
        self._listings: dict[int, list[tuple[int, bytes]]] = {}

    # Reading

    def find(self, ino: int) -> Inode | None:
        inode = self.inodes.get(ino)
        if inode is None and ino not in self.deleted:
            return self.below.find(ino)
        return inode

    def is_new(self, ino: int) -> bool:
        """Whether no sealed tree below has the inode."""
        return ino >= self.first_inode or ino in self.unnamed

    def lookup(self, parent: int, name: bytes) -> int:
        entries = self.entries.get(parent)
        if entries is not None and name in entries:
            return entries[name]
        return 0 if parent >= self.first_inode else self.below.lookup(parent, name)

    def listing(self, parent: int, after: int = 0) -> Iterator[Listed]:
        below = self.below.listing(parent, after) if parent < self.first_inode else iter(())
        entries = self.entries.get(parent)
        if not entries:
            return below
        if (order := self._listings.get(parent)) is None:
            order = self._listings[parent] = sorted((cookie(name), name) for name in entries)
        rest = (order[index] for index in range(bisect_left(order, (after + 1,)), len(order)))
        ours = ((at, name, entries[name]) for at, name in rest if entries[name])
        return merge(ours, (entry for entry in below if entry[1] not in entries))

    def extents(self, ino: int, start: int, end: int) -> Iterator[Extent]:
        """The data in a range of a file, in order. Holes are left out."""
        writes = self.writes.get(ino)
        if writes is None:
            if ino < self.first_inode:
                yield from self.below.extents(ino, start, end)
            return
        for extent in writes.between(start, end):
            if start < min(extent[0], writes.floor):
                yield from self.below.extents(ino, start, min(extent[0], writes.floor))
            if extent[2] is not None:
                yield extent
            start = extent[1]
        if start < min(end, writes.floor):
            yield from self.below.extents(ino, start, min(end, writes.floor))

    # Changing

    def own(self, ino: int) -> Inode:
        """This layer's copy of an inode, which may be changed."""
        inode = self.inodes.get(ino)
        if inode is None:
            inode = self.inodes[ino] = self.inode(ino).__copy__()  # type: ignore[attr-defined]
        return inode

    def add(self, inode: Inode) -> None:
        self.inodes[inode.ino] = inode
        if inode.ino >= self.next_inode:
            self.next_inode = inode.ino + 1

    def attach(self, folder: Inode, name: bytes, inode: Inode) -> None:
        """Give `inode` a name that is free. Both inodes must be this layer's own."""
        entries = self.entries.get(folder.ino)
        if entries is None:
            entries = self.entries[folder.ino] = {}
        if folder.ino in self._listings and name not in entries:
            insort(self._listings[folder.ino], (cookie(name), name))
        entries[name] = inode.ino
        inode.links += ((folder.ino, name),)
        folder.size += 1
        if inode.mode & TYPE_BITS == S_IFDIR:
            folder.subfolders += 1

    def detach(self, folder: Inode, name: bytes, inode: Inode) -> None:
        """Take a name away. The inode stays until `discard`."""
        entries = self.entries.setdefault(folder.ino, {})
        if folder.ino >= self.first_inode and folder.ino not in self._listings:
            del entries[name]
        else:
            if folder.ino in self._listings and name not in entries:
                insort(self._listings[folder.ino], (cookie(name), name))
            entries[name] = 0
        at = inode.links.index((folder.ino, name))
        inode.links = inode.links[:at] + inode.links[at + 1 :]
        folder.size -= 1
        if inode.mode & TYPE_BITS == S_IFDIR:
            folder.subfolders -= 1

    def discard(self, ino: int) -> None:
        self.growth -= self.inodes.pop(ino).allocated
        self.writes.pop(ino, None)
        self._listings.pop(ino, None)
        if self.is_new(ino):
            self.entries.pop(ino, None)
        else:
            self.deleted.add(ino)

    def content(self, inode: Inode) -> Writes:
        """This layer's changes to a file's content. Call it before changing the size."""
        writes = self.writes.get(inode.ino)
        if writes is None:
            floor = inode.size if inode.ino < self.first_inode else 0
            writes = self.writes[inode.ino] = Writes(floor)
        return writes

    def resize(self, inode: Inode, size: int) -> None:
        self.content(inode).truncate(size)
        inode.size = size
        self._allocate(inode, inode.allocated)

    def lay(self, inode: Inode, extent: Extent) -> None:
        """Put data, or a hole, over a range of a file, which grows to hold it."""
        (self.writes.get(inode.ino) or self.content(inode)).add(extent)
        start, end, source, _ = extent
        if end > inode.size:
            inode.size = end
        if source is not None:
            self._allocate(inode, inode.allocated + end - start)

    def _allocate(self, inode: Inode, wanted: int) -> None:
        allocated = wanted if wanted < inode.size else inode.size
        self.growth += allocated - inode.allocated
        inode.allocated = allocated

    # Records. Each loads all that it needs before it changes anything, since loading can fail.

    def apply(self, record: records.Record, payload: Payload | None = None) -> None:
        _APPLY[type(record)](self, record, payload)

    def _create(self, record: records.Create, _: None) -> None:
        folder, time = self.own(record.parent), record.time
        inode = Inode(record.ino, record.mode, record.uid, record.gid, time, time, time)
        inode.rdev, inode.target, inode.size = record.rdev, record.target, len(record.target)
        inode.xattrs, inode.birth = record.xattrs, time
        self.add(inode)
        self.attach(folder, record.name, inode)
        folder.mtime = folder.ctime = time

    def _unnamed(self, record: records.Unnamed, _: None) -> None:
        inode = record.inode.__copy__()  # type: ignore[attr-defined]
        self.add(inode)
        self.unnamed.add(inode.ino)
        self.writes[inode.ino] = Writes(0)

    def _hard_link(self, record: records.HardLink, _: None) -> None:
        folder, inode = self.own(record.parent), self.own(record.ino)
        self.attach(folder, record.name, inode)
        folder.mtime = folder.ctime = inode.ctime = record.time

    def _remove(self, record: records.Remove, _: None) -> None:
        folder, inode = self.own(record.parent), self.own(self.lookup(record.parent, record.name))
        self.detach(folder, record.name, inode)
        folder.mtime = folder.ctime = inode.ctime = record.time
        if not inode.links:
            self.discard(inode.ino)

    def _rename(self, record: records.Rename, _: None) -> None:
        source, destination = self.own(record.parent), self.own(record.new_parent)
        moved = self.own(self.lookup(record.parent, record.name))
        if occupant := self.lookup(record.new_parent, record.new_name):
            displaced = self.own(occupant)
            self.detach(destination, record.new_name, displaced)
            displaced.ctime = record.time
        self.detach(source, record.name, moved)
        self.attach(destination, record.new_name, moved)
        if record.exchange:
            self.attach(source, record.name, displaced)
        elif occupant and not displaced.links:
            self.discard(occupant)
        moved.ctime = source.mtime = source.ctime = record.time
        destination.mtime = destination.ctime = record.time

    def _set_attributes(self, record: records.SetAttributes, _: None) -> None:
        inode = self.own(record.ino)
        if record.size != inode.size:
            self.resize(inode, record.size)
        if inode.xattrs and record.mode != inode.mode:
            inode.xattrs = acl.after_chmod(inode.xattrs, record.mode)
        inode.mode, inode.uid, inode.gid = record.mode, record.uid, record.gid
        inode.atime, inode.mtime, inode.ctime = record.atime, record.mtime, record.ctime

    def _set_xattr(self, record: records.SetXattr, _: None) -> None:
        inode = self.own(record.ino)
        xattrs = [pair for pair in inode.xattrs if pair[0] != record.name]
        if record.value is not None:
            insort(xattrs, (record.name, record.value))
        inode.xattrs, inode.ctime = tuple(xattrs), record.time
        if record.mode is not None:
            inode.mode = record.mode

    def _write(self, record: records.Write, payload: Payload) -> None:
        inode = self.inodes.get(record.ino) or self.own(record.ino)
        self.lay(inode, (record.offset, record.offset + payload.size, payload, 0))
        inode.mtime = inode.ctime = record.time

    def _splice(self, record: records.Splice, _: None) -> None:
        inode = self.own(record.ino)
        self.lay(inode, (record.start, record.end, None, 0))
        for start, end, digest, size, skip in record.chunks:
            self.lay(inode, (start, end, Chunk(digest, size), skip))
        inode.mtime = inode.ctime = record.time


_APPLY: dict[type, Callable[[Layer, Any, Any], None]] = {
    records.Create: Layer._create,
    records.Unnamed: Layer._unnamed,
    records.HardLink: Layer._hard_link,
    records.Remove: Layer._remove,
    records.Rename: Layer._rename,
    records.SetAttributes: Layer._set_attributes,
    records.SetXattr: Layer._set_xattr,
    records.Write: Layer._write,
    records.Splice: Layer._splice,
    **dict.fromkeys((records.Scratch, records.Mark), lambda *_: None),
}
