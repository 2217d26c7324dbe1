"""Read a plain folder straight into the store, reusing what an earlier tree already holds."""

import errno
import os
import time
from collections.abc import Collection, Iterator
from stat import S_IFBLK, S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG

from cowfs.errors import Error
from cowfs.mount import plain
from cowfs.mount.plain import Meter, Progress, Stamps
from cowfs.text import quoted
from cowfs.tree.editor import Editor, copy_attributes
from cowfs.tree.extents import Chunk
from cowfs.tree.fold import store_blocks
from cowfs.tree.inode import MAX_LINKS, ROOT, TYPE_BITS, Inode, clamp_time
from cowfs.tree.sealed import BLOCK, SealedTree, join
from cowfs_store.chunks import MIN_CHUNK

_Chunks = list[tuple[int, Chunk]]


class Scan:
    """Run inside `Objects.writing`. Nothing is skipped: what cannot be read is an error."""

    def __init__(
        self, top: int, tree: SealedTree, floor: int, stamps: Stamps, progress: Progress | None
    ) -> None:
        self._top, self._before = top, tree
        self._objects = tree.forest.objects
        self._editor = Editor(tree, floor)
        self._stamps, self._fresh = stamps, set[int]()
        self._meter = Meter("Reading", progress)
        self._started = time.time_ns()
        self._linked: dict[tuple[int, int], int] = {}  # From plain inodes with several names.
        self._claimed: set[int] = set()  # Ours with several names that a plain one has matched.

    def run(self, *, only: Collection[bytes] | None = None, own_top: bool = True) -> SealedTree:
        """`only` limits it to some top-level names. `own_top` reads the top's attributes too."""
        todo = [(b"", ROOT)]
        while todo:
            path, ino = todo.pop()
            try:
                fd = plain.open_below(self._top, path)
            except FileNotFoundError:  # Removed since its parent was listed.
                self._editor.unlink(*self._editor.layer.inode(ino).links[0])
                continue
            except OSError as error:
                raise _unreadable(path, error) from error
            try:
                if path or own_top:
                    self._update(ino, _inode_like(os.fstat(fd), plain.read_xattrs(fd)))
                todo += self._scan_folder(fd, path, ino, None if path else only)
            finally:
                os.close(fd)
        self._stamps.known = self._fresh
        return self._editor.finish()

    def _scan_folder(
        self, fd: int, path: bytes, folder: int, only: Collection[bytes] | None
    ) -> list[tuple[bytes, int]]:
        editor, subfolders = self._editor, []
        known = {name: ino for _, name, ino in editor.layer.listing(folder)}
        for name in sorted(map(os.fsencode, os.listdir(fd)) if only is None else only):
            editor.relieve()
            try:
                found = os.lstat(name, dir_fd=fd)
                ino = self._scan_entry(fd, folder, name, found, known.get(name, 0))
            except FileNotFoundError as error:
                if error.filename in (name, plain.by_descriptor(fd, name)):
                    continue
                raise
            except OSError as error:
                if error.filename is None:  # The store's failure, not the folder's.
                    raise
                raise _unreadable(join(path, name), error) from error
            known.pop(name, None)
            if found.st_mode & TYPE_BITS == S_IFDIR:
                subfolders.append((join(path, name), ino))
            self._meter.add(1, 0)
        for name in known:
            editor.unlink(folder, name)
        return subfolders[::-1]

    def _scan_entry(
        self, fd: int, folder: int, name: bytes, found: os.stat_result, ino: int
    ) -> int:
        editor, kind = self._editor, found.st_mode & TYPE_BITS
        shared = found.st_nlink > 1 and kind != S_IFDIR
        if shared and (twin := self._linked.get((found.st_dev, found.st_ino))):
            if len(editor.layer.inode(twin).links) >= MAX_LINKS:
                raise OSError(errno.EMLINK, f"it has more than {MAX_LINKS} hard links", name)
            if twin != ino:
                editor.unlink(folder, name)
                editor.link(folder, name, twin)
            return twin
        old = editor.layer.inode(ino) if ino and ino not in self._claimed else None
        if old and old.mode & TYPE_BITS != kind:
            old = None
        if old and kind == S_IFDIR:
            return ino
        if old and (stamp := Stamps.of(found, old)) in self._stamps.known:
            self._fresh.add(stamp)
            inode = old
        else:
            inode = self._take_in(fd, folder, name, found, old, bool(ino))
            if Stamps.is_settled(found, self._started):
                self._fresh.add(Stamps.of(found, inode))
        if shared:
            self._linked[found.st_dev, found.st_ino] = inode.ino
        if len(inode.links) > 1:
            self._claimed.add(inode.ino)
        return inode.ino

    def _take_in(
        self,
        fd: int,
        folder: int,
        name: bytes,
        found: os.stat_result,
        old: Inode | None,
        taken: bool,
    ) -> Inode:
        editor, kind = self._editor, found.st_mode & TYPE_BITS
        chunks: _Chunks = []
        if kind == S_IFREG:
            try:
                file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
            except PermissionError:
                # A mode-000 file that cowfs itself wrote out is no reason to stop.
                if old and _outline(old) == (found.st_mode, found.st_size, found.st_mtime_ns):
                    return old
                raise
            try:
                like = _inode_like(found, plain.read_xattrs(file))
                chunks = self._store_content(file, name, found)
            finally:
                os.close(file)
        elif kind == S_IFDIR:
            like = _inode_like(found, ())
        else:
            like = _inode_like(found, plain.read_xattrs(plain.by_descriptor(fd, name)))
            like.target = os.readlink(name, dir_fd=fd) if kind == S_IFLNK else b""
            like.rdev = found.st_rdev if kind in (S_IFCHR, S_IFBLK) else 0
        if old and (old.target, old.rdev) == (like.target, like.rdev):
            if kind == S_IFREG and not self._holds(old, chunks, found.st_size):
                copy_attributes(like, inode := editor.layer.own(old.ino))
                editor.fill(inode, chunks, found.st_size)
            return self._update(old.ino, like)
        if taken:
            editor.unlink(folder, name)
        inode = editor.create(folder, name, like)
        if kind == S_IFREG:
            editor.fill(inode, chunks, found.st_size)
        return inode

    def _holds(self, old: Inode, chunks: _Chunks, size: int) -> bool:
        return old.size == size and list(self._before.chunks(old, 0, size)) == chunks

    def _update(self, ino: int, like: Inode) -> Inode:
        """Reading and write-back alter atime and ctime, so neither counts as a change."""
        inode = self._editor.layer.inode(ino)
        fields = ("mode", "uid", "gid", "mtime", "xattrs")
        if any(getattr(inode, field) != getattr(like, field) for field in fields):
            copy_attributes(like, inode := self._editor.layer.own(ino))
        return inode

    def _store_content(self, file: int, name: bytes, found: os.stat_result) -> _Chunks:
        size = found.st_size
        if size <= MIN_CHUNK:
            data = _read(file, name, size, 0)
            self._meter.add(0, len(data))
            return [(0, Chunk(self._objects.put(data), len(data)))] if data else []
        ranges = _data_ranges(file, size) if found.st_blocks * 512 < size else [(0, size)]
        return [
            chunk
            for start, end in ranges
            for chunk in store_blocks(self._objects, start, self._blocks(file, name, start, end))
        ]

    def _blocks(self, file: int, name: bytes, start: int, end: int) -> Iterator[bytes]:
        while start < end and (block := _read(file, name, min(4 * BLOCK, end - start), start)):
            self._meter.add(0, len(block))
            start += len(block)
            yield block


def _read(file: int, name: bytes, size: int, offset: int) -> bytes:
    try:
        return os.pread(file, size, offset)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from error


def _data_ranges(file: int, size: int) -> list[tuple[int, int]]:
    ranges, end = [], 0
    while end < size:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            raise
        end = min(os.lseek(file, start, os.SEEK_HOLE), size)
        ranges.append((start, end))
    return ranges


def _outline(inode: Inode) -> tuple[int, int, int]:
    return inode.mode, inode.size, inode.mtime


def _inode_like(found: os.stat_result, xattrs: tuple[tuple[bytes, bytes], ...]) -> Inode:
    times = map(clamp_time, (found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns))
    inode = Inode(
        0, found.st_mode, found.st_uid, found.st_gid, next(times), next(times), next(times)
    )
    inode.xattrs = xattrs
    return inode


def _unreadable(path: bytes, error: OSError) -> Error:
    return Error(
        f"Cannot read {quoted(path or b'.')}: {error.strerror}.",
        hint="Make it readable or move it out of the workspace; cowfs skips nothing.",
    )
