"""Take one entry of a plain folder into a tree, reusing what the tree already holds."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from stat import S_IFBLK, S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG, S_IRUSR

from msgspec import structs

from cowfs.errors import Damaged, Error
from cowfs.plain import databases
from cowfs.plain.files import Stamps
from cowfs.plain.quiet import Files
from cowfs.progress import Meter
from cowfs.system import calls
from cowfs.system.statx import birth_time
from cowfs.tree.editor import Editor, copy_attributes
from cowfs.tree.extents import Chunk
from cowfs.tree.fold import store_blocks
from cowfs.tree.inode import MAX_LINKS, TYPE_BITS, Inode, Link, clamp_time
from cowfs.tree.sealed import BLOCK, SealedTree
from cowfs_store.chunks import MIN_CHUNK

_Chunks = list[tuple[int, Chunk]]
ATTEMPTS = 4
WORTH_REREADING = 16 << 20
GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
# From a call that was meant for another type of entry, or for an xattr that has just gone.
CHANGED = (
    *GONE,
    errno.EINVAL,
    errno.EISDIR,
    errno.ESPIPE,
    errno.ENXIO,
    errno.ENODATA,
    errno.ESTALE,
)
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Unreadable(Exception):
    """The folder's failure, where an `OSError` might be the store's."""

    def __init__(self, code: int | None) -> None:
        self.code = code
        if code in _OUR_LIMITS:
            raise cannot_scan(code)


class Intake:
    """For one scan."""

    def __init__(self, editor: Editor, stamps: Stamps, opener: Files, meter: Meter) -> None:
        self._editor, self._objects = editor, editor.forest.objects
        self._stamps, self._files, self._meter = stamps, opener, meter
        self._linked: dict[tuple[int, ...], int] = {}  # From plain inodes with several names.
        self._claimed: set[int] = set()  # Ours with several names that a plain one has matched.
        self.is_copy = False
        """cowfs wrote the folder, so an owner that it could not give to an entry is no change."""
        self.fresh: set[int] = set()
        """The stamps that were found good, or given."""
        self.unstamped: set[int] = set()
        """Inodes whose next change may not show in their times."""
        self.restless: set[int] = set()
        """Inodes that have changed since the scan began."""
        self.with_writer: set[int] = set()
        self.live_databases: dict[bytes, _Chunks] = {}
        """Those without a stamp in the folder at hand, as they were last read."""
        self.shared_plain: set[int] = set()
        """Plain inodes that had to be read, and may have other names that the scan left out."""
        self.shared_links: set[Link] = set()
        """All the names of the tree's inodes that those, or files in their place, stand for."""

    def is_unchanged(self, found: os.stat_result, ino: int) -> bool:
        """A quick `take`, for what is no folder, has one name, and has a stamp."""
        if found.st_nlink > 1 or ino in self._claimed:
            return False
        old = self._editor.layer.inode(ino)
        if len(old.links) > 1 or old.is_folder or (old.mode ^ found.st_mode) & TYPE_BITS:
            return False
        if has_stamp := (stamp := Stamps.of(found, old)) in self._stamps.known:
            self.fresh.add(stamp)
        return has_stamp

    def take(self, fd: int, folder: int, name: bytes, found: os.stat_result, ino: int) -> int:
        """`ino` is what the tree has under the name, or 0. Returns what it has afterwards."""
        editor, kind = self._editor, found.st_mode & TYPE_BITS
        shared = found.st_nlink > 1 and kind != S_IFDIR
        if shared and (twin := editor.layer.find(self._linked.get(_link_key(found), 0))):
            if twin.ino != ino:
                if len(twin.links) >= MAX_LINKS:
                    raise Unreadable(errno.EMLINK)
                editor.unlink(folder, name)
                editor.link(folder, name, twin.ino)
            return twin.ino
        old = editor.layer.inode(ino) if ino and ino not in self._claimed else None
        if old and old.mode & TYPE_BITS != kind:
            old = None
        if old and kind == S_IFDIR:
            return ino
        if old and (stamp := Stamps.of(found, old)) in self._stamps.known:
            self.fresh.add(stamp)
            inode = old
        else:
            if shared or (old and len(old.links) > 1):
                self.shared_plain.add(found.st_ino)
                self.shared_links.update(old.links if old else ())
            listed = _version(found)
            if kind == S_IFREG:
                inode, found, steady = self._take_file(fd, folder, name, found, old)
            else:
                inode = self._place(folder, name, _special_like(fd, name, found), old)
                steady = self._files.is_settled(found)
            if kind == S_IFDIR:
                return inode.ino
            if steady:
                self.fresh.add(Stamps.of(found, inode))
            else:
                self.unstamped.add(inode.ino)
            # The kernel's clock is coarse, so an early change may seem to precede the scan.
            if self._files.is_restless(found) or _version(found) != listed:
                self.restless.add(inode.ino)
            if kind == S_IFREG and self._files.had_writer:
                self.with_writer.add(inode.ino)
        if shared:
            self._linked[_link_key(found)] = inode.ino
        if len(inode.links) > 1:
            self._claimed.add(inode.ino)
        return inode.ino

    def _take_file(
        self, fd: int, folder: int, name: bytes, found: os.stat_result, old: Inode | None
    ) -> tuple[Inode, os.stat_result, bool]:
        """Also returns how the file was last seen, and whether it may have a stamp."""
        try:
            file = self._files.open(fd, name, found)
        except OSError as error:
            # A mode-000 file that cowfs itself wrote out is known without reading it.
            if old and not old.mode & S_IRUSR and _outline(old) == _outline_of(found):
                return old, found, self._files.is_settled(found)
            raise Unreadable(error.errno) from error
        try:
            for attempts_left in reversed(range(ATTEMPTS)):
                steady = self._files.will_show_changes(file, found)
                try:
                    xattrs = calls.read_xattrs(file)
                except OSError as error:
                    raise Unreadable(error.errno) from error
                chunks, size = self._store_content(file, found)
                after = os.fstat(file)
                if unchanged := _version(after) == _version(found):
                    break
                if after.st_mode & TYPE_BITS != S_IFREG:
                    raise Unreadable(errno.ESTALE)
                # The start of a file that has grown is most likely a state that it was in.
                grown = after.st_size > size > 0 and after.st_ino == found.st_ino
                if grown or size > WORTH_REREADING or not attempts_left:
                    break
                found = after
            steady = steady and unchanged
            if not steady and _read(file, len(databases.MAGIC), 0) == databases.MAGIC:
                self.live_databases[name] = chunks
            like = inode_like(found, xattrs)
            found = found if unchanged else after
            like.birth = 0 if old else birth_time(file)
            if old and self._holds(old, like, file, chunks, size):
                return self.update(old.ino, like), found, steady
        finally:
            self._files.close(file)
        if old:
            self._keep_owner(old, like)
            copy_attributes(like, inode := self._editor.layer.own(old.ino))
        else:
            inode = self._place(folder, name, like, None)
        self._editor.fill(inode, chunks, size)
        return inode, found, steady

    def _place(self, folder: int, name: bytes, like: Inode, old: Inode | None) -> Inode:
        if old and (old.target, old.rdev) == (like.target, like.rdev):
            return self.update(old.ino, like)
        self._editor.unlink(folder, name)
        return self._editor.create(folder, name, like)

    def _holds(self, old: Inode, like: Inode, file: int, chunks: _Chunks, size: int) -> bool:
        layer = self._editor.layer
        if old.size != size or old.ino in layer.writes:  # Or this scan has filled it already.
            return False
        tree = layer.below
        assert isinstance(tree, SealedTree)
        if list(tree.chunks(old, 0, size)) == chunks:
            return True
        if old.mtime != like.mtime or old.allocated != size:
            return False
        with suppress(Damaged):  # A mount may have cut the same bytes differently.
            return all(
                _read(file, chunk.size, offset) == self._objects.get(chunk.digest)
                for offset, chunk in tree.chunks(old, 0, size)
            )
        return False

    def update(self, ino: int, like: Inode) -> Inode:
        """Reading and write-back alter atime and ctime, so neither counts as a change."""
        inode = self._editor.layer.inode(ino)
        self._keep_owner(inode, like)
        fields = ("mode", "uid", "gid", "mtime", "xattrs")
        if any(getattr(inode, field) != getattr(like, field) for field in fields):
            copy_attributes(like, inode := self._editor.layer.own(ino))
        return inode

    def _keep_owner(self, old: Inode, like: Inode) -> None:
        if self.is_copy and (old.uid, old.gid) != (like.uid, like.gid) and (user := os.geteuid()):
            could_give = old.uid == user and old.gid in (os.getegid(), *os.getgroups())
            if like.uid == user and not could_give:
                like.uid, like.gid = old.uid, old.gid

    def _store_content(self, file: int, found: os.stat_result) -> tuple[_Chunks, int]:
        """The chunks and the size, which is less than was found if the file has shrunk."""
        size = found.st_size
        if size <= MIN_CHUNK:
            data = _read(file, size, 0)
            self._meter.add(0, len(data))
            return [(0, Chunk(self._objects.put(data), len(data)))] if data else [], len(data)
        chunks: _Chunks = []
        for start, end in _data_ranges(file, size) if found.st_blocks * 512 < size else [(0, size)]:
            chunks += store_blocks(self._objects, start, self._blocks(file, start, end))
            if (reached := max(start, chunks[-1][0] + chunks[-1][1].size if chunks else 0)) < end:
                return chunks, reached
        return chunks, size

    def _blocks(self, file: int, start: int, end: int) -> Iterator[bytes]:
        while start < end and (block := _read(file, min(4 * BLOCK, end - start), start)):
            self._meter.add(0, len(block))
            start += len(block)
            yield block


def _read(file: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(file, size, offset)
    except OSError as error:
        raise Unreadable(error.errno) from error


def _data_ranges(file: int, size: int) -> list[tuple[int, int]]:
    ranges, end = [], 0
    try:
        while end < size and (start := os.lseek(file, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(file, start, os.SEEK_HOLE), size)
            ranges.append((start, end))
    except OSError as error:
        if error.errno != errno.ENXIO:  # There is no more data.
            raise Unreadable(error.errno) from error
    return ranges


def _version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_ctime_ns, found.st_size


def version_at(folder: int, name: bytes) -> tuple[int, ...] | None:
    with suppress(OSError):
        return _version(os.lstat(name, dir_fd=folder))
    return None


def _link_key(found: os.stat_result) -> tuple[int, ...]:
    """With the time, since the number of a file that is deleted during the scan is used again."""
    return found.st_dev, found.st_ino, found.st_mtime_ns


def _outline(inode: Inode) -> tuple[int, ...]:
    return inode.mode, inode.uid, inode.size, inode.mtime


def _outline_of(found: os.stat_result) -> tuple[int, ...]:
    return found.st_mode, found.st_uid, found.st_size, found.st_mtime_ns


def _special_like(folder: int, name: bytes, found: os.stat_result) -> Inode:
    """For all but regular files. A folder's xattrs are read when it is entered."""
    if (kind := found.st_mode & TYPE_BITS) == S_IFDIR:
        return structs.replace(inode_like(found, ()), birth=birth_time(folder, name))
    try:
        like = inode_like(found, calls.read_xattrs(calls.by_descriptor(folder, name)))
        like.target = os.readlink(name, dir_fd=folder) if kind == S_IFLNK else b""
    except OSError as error:
        raise Unreadable(error.errno) from error
    like.birth = birth_time(folder, name)
    like.rdev = found.st_rdev if kind in (S_IFCHR, S_IFBLK) else 0
    return like


def inode_like(found: os.stat_result, xattrs: tuple[tuple[bytes, bytes], ...]) -> Inode:
    times = map(clamp_time, (found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns))
    inode = Inode(
        0, found.st_mode, found.st_uid, found.st_gid, next(times), next(times), next(times)
    )
    inode.xattrs = xattrs
    return inode


def cannot_scan(code: int | None) -> Error:
    return Error(
        f"Cannot read the workspace's folder: {os.strerror(code or errno.EIO)}.",
        hint="Check its permissions and this process's limits, then try again.",
    )
