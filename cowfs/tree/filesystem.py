"""POSIX rules over a branch's live layer. Refusals are `OSError`s.

Methods take node ids. The kernel has checked permissions already. Callers hold the branch's lock.
"""

import errno
import os
from collections import namedtuple
from collections.abc import Callable, Iterator
from stat import S_IFDIR, S_IFREG, S_ISGID, S_ISUID, S_IXGRP
from time import time_ns

from msgspec import structs

from cowfs.tree import acl, records
from cowfs.tree.extents import NOTHING, AtHand, Chunk, Extent, Reader, Writes
from cowfs.tree.inode import MAX_LINKS, MAX_NAME, MAX_XATTR_BYTES, ROOT, TYPE_BITS, Inode
from cowfs.tree.layer import Layer
from cowfs.tree.log import Log
from cowfs.tree.nodes import INODE_BITS, INODE_MASK, Nodes
from cowfs.tree.sealed import Listed, SealedTree
from cowfs.tree.segments import Payload
from cowfs_store.disk import Bytes

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
FALLOC_KEEP_SIZE, FALLOC_PUNCH_HOLE, FALLOC_ZERO_RANGE = 0x01, 0x02, 0x10
# Removing and truncating are never refused for space: they are how a user gets some back.
_GROWTH = (
    records.Create,
    records.Unnamed,
    records.HardLink,
    records.Write,
    records.SetXattr,
    records.Splice,
)
_COPY_AT_ONCE = 1 << 20
_SHARE_AT_ONCE = 256 << 20
_SHARED_CHUNKS = 32_768  # They must fit in one record.


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def without_privileges(mode: int) -> int:
    """Setgid without group execute is only a marker, and stays."""
    return mode & ~(S_ISUID | S_ISGID if mode & S_IXGRP else S_ISUID)


Room = namedtuple("Room", "f_blocks f_bfree f_bavail f_files f_ffree f_bsize f_namemax f_frsize")
"""As in `statvfs`, in the order of the kernel's protocol."""


class Filesystem:
    def __init__(self, tree: SealedTree, next_inode: int, log: Log, nodes: Nodes) -> None:
        self.layer = Layer(tree, next_inode)
        self.log = log
        self.nodes = nodes
        self.reader = Reader(tree.forest.objects)
        self.changes = 0
        """How many records have changed the tree."""
        self.read_only = False
        self.signpost: Callable[[int], Inode | None] | None = None
        """Where the top has no `.git`: the one that a process, given by its id, finds there."""
        self.admitted = 1 << 64
        """The log position up to which there is known to be room."""
        self.admit: Callable[[int], None] = lambda size: None
        """Asked before that is passed. It raises ENOSPC, or moves `admitted` on."""
        self.unfinished: tuple[records.Write, Payload | None] | None = None
        self._orphans = self.nodes.orphans.inodes

    # Reading

    def inode(self, node: int) -> Inode:
        layer, ino = self.layer, node & INODE_MASK
        inode = self._orphans.get(node) or layer.inodes.get(ino) or layer.find(ino)
        if inode is None:
            raise refusal(errno.ESTALE)
        return inode

    def lookup(self, parent: int, name: bytes) -> Inode | None:
        if len(name) > MAX_NAME:
            raise refusal(errno.ENAMETOOLONG)
        if parent in self._orphans:
            return None
        ino = self.layer.lookup(parent & INODE_MASK, name)
        return self.layer.inode(ino) if ino else None

    def listing(self, node: int, after: int = 0) -> Iterator[Listed]:
        return iter(()) if node in self._orphans else self.layer.listing(node & INODE_MASK, after)

    def read(self, node: int, offset: int, size: int) -> bytes:
        return b"".join(self.read_pieces(node, offset, size))

    def read_pieces(
        self, node: int, offset: int, size: int, at_hand: AtHand = NOTHING
    ) -> list[Bytes]:
        inode = self.inode(node)
        end = min(offset + size, inode.size)
        if offset >= end:
            return []
        return self.reader.pieces(self.extents(node, offset, end), offset, end, at_hand)

    def extents(self, node: int, start: int, end: int) -> Iterator[Extent]:
        home = self.nodes.orphans if node in self._orphans else self.layer
        return home.extents(self.inode(node).ino, start, end)

    def seek(self, node: int, offset: int, whence: int) -> int:
        """SEEK_DATA and SEEK_HOLE."""
        inode = self.inode(node)
        if offset >= inode.size:
            raise refusal(errno.ENXIO)
        for start, end, _, _ in self.extents(node, offset, inode.size):
            if whence == os.SEEK_DATA:
                return start
            if start > offset:
                break
            offset = end
        if whence == os.SEEK_DATA:
            raise refusal(errno.ENXIO)
        return offset

    def statfs(self) -> Room:
        disk, inodes = os.statvfs(self.log.folder), 1 << INODE_BITS
        blocks, free = (disk.f_blocks, disk.f_bfree, disk.f_bavail), inodes - self.layer.next_inode
        return Room(*blocks, inodes, free, disk.f_bsize, MAX_NAME, disk.f_frsize)

    def path_of(self, node: int) -> bytes:
        """One of the node's paths, for messages."""
        links = self.inode(node).links
        return self.layer.path_of(links[0]) if links else b""

    # Names

    def create(
        self,
        parent: int,
        name: bytes,
        mode: int,
        uid: int,
        gid: int,
        rdev: int = 0,
        target: bytes = b"",
        umask: int = 0,
    ) -> Inode:
        folder = self._vacant(parent, name)
        mode, xattrs = acl.inherited(folder.xattrs, mode, umask)
        if folder.mode & S_ISGID:
            gid = folder.gid
            if mode & TYPE_BITS == S_IFDIR:
                mode |= S_ISGID
        ino, now = self.layer.next_inode, time_ns()
        self._commit(
            records.Create(folder.ino, name, ino, mode, uid, gid, now, rdev, target, xattrs)
        )
        return self.layer.inodes[ino]

    def create_unnamed(self, parent: int, mode: int, uid: int, gid: int, umask: int = 0) -> Inode:
        """O_TMPFILE. It is an orphan, which no checkpoint holds, until `link` names it."""
        folder, now = self.inode(parent), time_ns()
        mode, xattrs = acl.inherited(folder.xattrs, S_IFREG | mode & 0o7777, umask)
        gid = folder.gid if folder.mode & S_ISGID else gid
        inode = Inode(
            self.layer.next_inode, mode, uid, gid, now, now, now, xattrs=xattrs, birth=now
        )
        self._commit(records.Unnamed(inode))
        self.nodes.invent(inode, linkable=True)
        return inode

    def link(self, node: int, parent: int, name: bytes) -> Inode:
        folder, inode = self._vacant(parent, name), self.inode(node)
        if node in self.nodes.linkable:
            self._log_content(inode)
        elif node in self._orphans:
            raise refusal(errno.ESTALE if node in self.nodes.stale else errno.ENOENT)
        if inode.is_folder:
            raise refusal(errno.EPERM)
        if len(inode.links) >= MAX_LINKS:
            raise refusal(errno.EMLINK)
        self._commit(records.HardLink(folder.ino, name, inode.ino, time_ns()))
        if node in self.nodes.linkable:
            self.nodes.drop(node)
        return self.layer.inodes[inode.ino]

    def remove(self, parent: int, name: bytes, *, folder: bool) -> None:
        inode = self.lookup(parent, name)
        if inode is None:
            raise refusal(errno.ENOENT)
        orphan = self._displace(inode, folder)
        self._commit(records.Remove(parent & INODE_MASK, name, time_ns()))
        if orphan:
            self.nodes.adopt(*orphan)

    def rename(
        self, parent: int, name: bytes, new_parent: int, new_name: bytes, flags: int = 0
    ) -> None:
        if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
            raise refusal(errno.EINVAL)
        exchange = flags == RENAME_EXCHANGE
        moved, occupant = self.lookup(parent, name), self.lookup(new_parent, new_name)
        if moved is None or new_parent in self._orphans or (exchange and occupant is None):
            raise refusal(errno.ENOENT)
        parent, new_parent, orphan = parent & INODE_MASK, new_parent & INODE_MASK, None
        self._refuse_cycle(moved, new_parent)
        if occupant:
            if flags == RENAME_NOREPLACE:
                raise refusal(errno.EEXIST)
            if occupant.ino == moved.ino:
                return
            if exchange:
                self._refuse_cycle(occupant, parent)
            else:
                orphan = self._displace(occupant, moved.is_folder)
        self._commit(records.Rename(parent, name, new_parent, new_name, exchange, time_ns()))
        if orphan:
            self.nodes.adopt(*orphan)

    # Attributes

    def set_attributes(
        self,
        node: int,
        mode: int | None = None,
        uid: int | None = None,
        gid: int | None = None,
        size: int | None = None,
        atime: int | None = None,
        mtime: int | None = None,
    ) -> Inode:
        inode, now = self.inode(node), time_ns()
        if size is not None:
            self._require_file(inode)
            mtime = now if mtime is None else mtime
        record = records.SetAttributes(
            inode.ino,
            inode.mode if mode is None else inode.mode & TYPE_BITS | mode & 0o7777,
            inode.uid if uid is None else uid,
            inode.gid if gid is None else gid,
            inode.size if size is None else size,
            inode.atime if atime is None else atime,
            inode.mtime if mtime is None else mtime,
            now,
        )
        self._change(node, record)
        return self.inode(node)

    def drop_privileges(self, node: int) -> None:
        mode = self.inode(node).mode
        if mode & (S_ISUID | S_ISGID) and without_privileges(mode) != mode:
            self.set_attributes(node, without_privileges(mode))

    def get_xattr(self, node: int, name: bytes) -> bytes | None:
        xattrs = self.inode(node).xattrs
        return dict(xattrs).get(name) if xattrs else None

    def set_xattr(self, node: int, name: bytes, value: bytes | None, flags: int = 0) -> None:
        """A value of None removes the attribute."""
        inode = self.inode(node)
        present = name in dict(inode.xattrs)
        if value is not None and not name.startswith((b"user.", b"trusted.", b"security.")):
            # That includes ACLs: `cp` and `install` skip chmod if they can set one.
            raise refusal(errno.EOPNOTSUPP)
        if present and flags & os.XATTR_CREATE:
            raise refusal(errno.EEXIST)
        if not present and (value is None or flags & os.XATTR_REPLACE):
            raise refusal(errno.ENODATA)
        self._store_xattr(node, name, value)

    def set_acl(
        self, node: int, name: bytes, value: bytes | None, *, drop_setgid: bool = False
    ) -> None:
        """Only for a driver whose kernel checks ACLs and enforces them. None removes one."""
        inode, mode = self.inode(node), None
        if value and name == acl.ACCESS:
            mode = inode.mode & ~(0o777 | (S_ISGID if drop_setgid else 0)) | acl.mode_of(value)
            value = value if acl.says_more_than_a_mode(value) else None
        if value or mode is not None or name in dict(inode.xattrs):
            self._store_xattr(node, name, value or None, mode)

    def _store_xattr(
        self, node: int, name: bytes, value: bytes | None, mode: int | None = None
    ) -> None:
        inode = self.inode(node)
        used = sum(len(key) + len(held) for key, held in inode.xattrs if key != name)
        if value is not None and used + len(name) + len(value) > MAX_XATTR_BYTES:
            raise refusal(errno.ENOSPC)
        self._change(node, records.SetXattr(inode.ino, name, value, time_ns(), mode))

    # Content

    def write(self, node: int, offset: int, data: Bytes) -> None:
        inode = self.inode(node)
        if inode.mode & TYPE_BITS != S_IFREG:
            self._require_file(inode)
        if data:
            self._change(node, records.Write(inode.ino, offset, time_ns()), data)

    def begin_write(self, node: int, offset: int, data: Bytes) -> None:
        """`write`, up to the point from which it cannot fail or be lost.

        The caller may report success, and must then `finish_write` before it lets go of the lock.
        """
        log, inode = self.log, self.layer.inodes.get(node & INODE_MASK)
        if (
            inode is None
            or inode.mode & TYPE_BITS != S_IFREG
            or node in self._orphans
            or self.read_only
            or not 0 < len(data) < self.admitted - log.position
        ):
            self.write(node, offset, data)
        else:
            record = records.Write(inode.ino, offset, time_ns())
            self.unfinished = record, log.append(record, data)

    def finish_write(self) -> None:
        if self.unfinished:
            self.layer.apply(*self.unfinished)
            self.unfinished = None
            self.changes += 1

    def allocate(self, node: int, offset: int, length: int, mode: int) -> None:
        """fallocate. No space is set aside: every write of a copy-on-write file needs new space."""
        inode, end = self.inode(node), offset + length
        self._require_file(inode)
        if mode & ~(FALLOC_KEEP_SIZE | FALLOC_PUNCH_HOLE | FALLOC_ZERO_RANGE):
            raise refusal(errno.EOPNOTSUPP)
        if mode & FALLOC_KEEP_SIZE:
            end = min(end, inode.size)
        if mode & (FALLOC_PUNCH_HOLE | FALLOC_ZERO_RANGE) and offset < end:
            self._change(node, records.Splice(inode.ino, offset, end, time_ns()))
        elif end > inode.size:
            self.set_attributes(node, size=end)

    def copy_range(self, node: int, start: int, to_node: int, to_start: int, size: int) -> int:
        """copy_file_range. Sealed chunks are shared, not copied. Returns the bytes done."""
        source, destination = self.inode(node), self.inode(to_node)
        self._require_file(destination)
        end = min(start + min(size, _SHARE_AT_ONCE), source.size)
        shift = to_start - start
        chunks: list[tuple[int, int, bytes, int, int]] = []
        # The branch's sealed root is what keeps shared chunks from gc until this layer is
        # sealed. An orphan's are not in that root, and a seal in progress is replacing it.
        if node in self._orphans or not isinstance(self.layer.below, SealedTree):
            end = start
        for first, last, chunk, skip in self.layer.extents(source.ino, start, end):
            if not isinstance(chunk, Chunk) or len(chunks) == _SHARED_CHUNKS:
                end = first
                break
            chunks.append((first + shift, last + shift, chunk.digest, chunk.size, skip))
        if end > start:
            splice = records.Splice(destination.ino, to_start, end + shift, time_ns(), (*chunks,))
            self._change(to_node, splice)
            return end - start
        data = self.read(node, start, min(size, _COPY_AT_ONCE))
        self.write(to_node, to_start, data)
        return len(data)

    # The one way in which anything changes

    def _commit(self, record: records.Change, data: Bytes = b"") -> None:
        if self.read_only:
            raise refusal(errno.EROFS)
        log = self.log
        position = log.position
        if position + len(data) >= self.admitted and isinstance(record, _GROWTH):
            self.admit(len(data))
        payload = log.append(record, data)
        try:
            self.layer.apply(record, payload)
        except BaseException:
            log.retract(position)  # The caller gets an error, so recovery must not replay it.
            raise
        self.changes += 1

    def _change(self, node: int, record: records.Change, data: Bytes = b"") -> None:
        if node not in self._orphans:
            self._commit(record, data)
        elif node in self.nodes.stale:
            raise refusal(errno.ESTALE)
        elif self.read_only:
            raise refusal(errno.EROFS)
        else:
            if data and self.log.position + len(data) >= self.admitted:
                self.admit(len(data))
            payload = self.log.append(records.Scratch(), data) if data else None
            self.nodes.change(record, payload)

    def _log_content(self, orphan: Inode) -> None:
        """Nothing replays an orphan's changes, so they are logged again before it gets a name."""
        ino = orphan.ino
        self._commit(records.Unnamed(structs.replace(orphan, size=0, allocated=0)))
        runs: list[list[int]] = []
        for start, end, _, _ in self.nodes.orphans.extents(ino, 0, orphan.size):
            if runs and runs[-1][1] == start:
                runs[-1][1] = end
            else:
                runs.append([start, end])
        for start, end in runs:
            for at in range(start, end, _COPY_AT_ONCE):
                data = self.read(ino, at, min(_COPY_AT_ONCE, end - at))
                self._commit(records.Write(ino, at, orphan.mtime), data)
        owner, times = (orphan.uid, orphan.gid), (orphan.atime, orphan.mtime, orphan.ctime)
        self._commit(records.SetAttributes(ino, orphan.mode, *owner, orphan.size, *times))

    def _vacant(self, parent: int, name: bytes) -> Inode:
        """The folder, if `name` can be created in it."""
        if self.lookup(parent, name):
            raise refusal(errno.EEXIST)
        folder = self.inode(parent)
        if folder.mode & TYPE_BITS != S_IFDIR:
            raise refusal(errno.ENOTDIR)
        if parent in self._orphans:
            raise refusal(errno.ESTALE if parent in self.nodes.stale else errno.ENOENT)
        return folder

    def _displace(self, inode: Inode, as_folder: bool) -> tuple[Inode, Writes] | None:
        """Check that `inode` may lose a name. Returns its orphan, if it will become one."""
        if (inode.mode & TYPE_BITS == S_IFDIR) != as_folder:
            raise refusal(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and inode.size:
            raise refusal(errno.ENOTEMPTY)
        orphan = self.nodes.copy_out(self.layer, inode) if len(inode.links) == 1 else None
        if orphan:
            self.nodes.foresee(*orphan)
        return orphan

    def _refuse_cycle(self, moved: Inode, destination: int) -> None:
        # The kernel checks too, but just after a rollback its picture may be out of date.
        while moved.is_folder and destination != ROOT:
            if destination == moved.ino:
                raise refusal(errno.EINVAL)
            destination = self.layer.inode(destination).links[0][0]

    @staticmethod
    def _require_file(inode: Inode) -> None:
        if inode.kind != S_IFREG:
            raise refusal(errno.EISDIR if inode.is_folder else errno.EINVAL)
