"""Turn a plain folder that holds one tree into one that holds another.

It can be cut short at any point, since whoever resumes scans first. After a kill each file is
either old or new; after power loss a new one may be incomplete until the work is resumed.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from stat import S_IFDIR, S_IFLNK, S_IFREG, S_IMODE, S_IRWXU

from cowfs.errors import Busy, Damaged
from cowfs.history.diff import Delta, deltas
from cowfs.mount import plain
from cowfs.mount.plain import Meter, Progress, Stamps
from cowfs.text import quoted
from cowfs.tree.inode import TYPE_BITS, Inode, clamp_time
from cowfs.tree.sealed import SealedTree
from cowfs_store import disk

_FEW_FILES = 64  # Up to here each file is synced; beyond, one sync of the filesystem is quicker.
_NOT_ALLOWED = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL)


class WriteBack:
    def __init__(
        self, top: int, old: SealedTree, new: SealedTree, stamps: Stamps, progress: Progress | None
    ) -> None:
        self._top, self._old, self._new, self._stamps = top, old, new, stamps
        self._meter = Meter("Writing", progress)
        self._folder: tuple[bytes | None, int] = None, -1
        self._entered: set[bytes] = set()
        self._sync_each = True
        self.incomplete: list[bytes] = []
        """Paths whose owner, xattrs or type this user or this filesystem cannot give them."""

    def run(self, *, own_top: bool = True) -> None:
        work = list(deltas(self._old, self._new))
        for path, _, new in work:
            # A clone's tree comes from a replica, which is not trusted.
            _require_inside(path)
            for link in new.links if new and len(new.links) > 1 else ():
                _require_inside(self._new.path_of(link))
        self._sync_each = len(work) <= _FEW_FILES
        path = b""
        try:
            for path, old, new in reversed(work):
                if old and (new is None or new.is_folder != old.is_folder):
                    self._remove(path, old)
            shared: dict[int, Inode] = {}
            for delta in work:
                path, _, new = delta
                if new and len(new.links) > 1:
                    shared[new.ino] = new
                elif new:
                    self._put(delta, new)
                self._meter.add(1, 0)
            for inode in shared.values():
                self._put_links(inode)
            # Deepest first: a folder may end up closed to us, and its mtime must be set last.
            for path in sorted(self._entered, reverse=True):
                if (folder := self._new.at(path)) and folder.is_folder:
                    fd = plain.open_below(self._top, path)
                    try:
                        if path or own_top:
                            self.set_attributes(fd, path, folder)
                        if self._sync_each:
                            os.fsync(fd)
                    finally:
                        os.close(fd)
            if not self._sync_each:
                plain.sync_filesystem(self._top)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fsdecode(path or b".")) from error
        finally:
            self._leave()

    def set_attributes(self, file: int | bytes, path: bytes, inode: Inode) -> None:
        follow = isinstance(file, int)
        found = os.stat(file, follow_symlinks=follow)
        # In this order: chown clears setuid and capabilities, and xattrs need a writable file.
        if (found.st_uid, found.st_gid) != (inode.uid, inode.gid):
            with self._if_allowed(path):
                os.chown(file, inode.uid, inode.gid, follow_symlinks=follow)
        present, wanted = dict(plain.read_xattrs(file)), dict(inode.xattrs)
        for name in present.keys() - wanted.keys():
            with suppress(OSError):  # Labels that the system gives are not ours to remove.
                os.removexattr(file, name, follow_symlinks=follow)
        for name, value in wanted.items() - present.items():
            with self._if_allowed(path, errno.ENOSPC, errno.E2BIG, errno.ERANGE):
                os.setxattr(file, name, value, follow_symlinks=follow)
        if inode.kind != S_IFLNK and (found.st_mode != inode.mode or inode.mode & 0o6000 or wanted):
            with self._if_allowed(path):
                os.chmod(file, S_IMODE(inode.mode))
        with self._if_allowed(path):
            os.utime(file, ns=(inode.atime, inode.mtime), follow_symlinks=follow)

    def _remove(self, path: bytes, old: Inode) -> None:
        folder, name = self._enter_parent(path)
        if self._check_unchanged(folder, path, old) is None:
            return
        try:
            (os.rmdir if old.is_folder else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise _changed(path) from error
            raise

    def _put(self, delta: Delta, new: Inode) -> None:
        path, old, _ = delta
        if new.is_folder:
            if not (old and old.is_folder):
                folder, name = self._enter_parent(path)
                self._check_unchanged(folder, path, None)
                os.mkdir(name, S_IRWXU, dir_fd=folder)
            self._enter(path)
            return
        folder, name = self._enter_parent(path)
        found = self._check_unchanged(folder, path, old)
        # pnpm and uv hard-link files to the outside, so those are never changed in place.
        alone = found is not None and found.st_nlink == 1 and found.st_mode & 0o600 == 0o600
        if old and alone and self._old.same_layout(old, self._new, new):
            self.set_attributes(plain.by_descriptor(folder, name), path, new)
            self._sync_each = False
        elif not self._replace(folder, name, path, new):
            return
        self._stamp(folder, name, new)

    def _put_links(self, inode: Inode) -> None:
        first, *others = map(self._new.path_of, inode.links)
        folder, first_name = self._enter_parent(first)
        if not self._replace(folder, first_name, first, inode):
            return
        source = os.dup(folder)
        try:
            for path in others:
                folder, name = self._enter_parent(path)
                self._check_unchanged(folder, path, self._old.at(path))
                temporary = _temporary_name()
                os.link(
                    first_name,
                    temporary,
                    src_dir_fd=source,
                    dst_dir_fd=folder,
                    follow_symlinks=False,
                )
                os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            self._stamp(source, first_name, inode)
        finally:
            os.close(source)

    def _stamp(self, folder: int, name: bytes, inode: Inode) -> None:
        """Not if it was edited already, or if the filesystem could not keep its time."""
        with suppress(FileNotFoundError):
            if _looks_like(found := os.lstat(name, dir_fd=folder), inode):
                self._stamps.known.add(Stamps.of(found, inode))

    def _replace(self, folder: int, name: bytes, path: bytes, inode: Inode) -> bool:
        temporary = _temporary_name()
        try:
            if inode.kind == S_IFREG:
                self._write_file(folder, temporary, path, inode)
            else:
                if inode.kind == S_IFLNK:
                    os.symlink(inode.target, temporary, dir_fd=folder)
                else:
                    try:
                        os.mknod(temporary, inode.kind | 0o600, inode.rdev, dir_fd=folder)
                    except PermissionError:
                        self.incomplete.append(path)
                        return False
                self.set_attributes(plain.by_descriptor(folder, temporary), path, inode)
            # Only now, since writing a large file leaves time for an edit.
            self._check_unchanged(folder, path, self._old.at(path))
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise
        return True

    def _write_file(self, folder: int, name: bytes, path: bytes, inode: Inode) -> None:
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            end = 0
            for offset, chunk in self._new.chunks(inode, 0, inode.size):
                disk.write(file, (self._new.forest.objects.get(chunk.digest),), chunk.size, offset)
                self._meter.add(0, chunk.size)
                end = offset + chunk.size
            if end != inode.size:
                disk.truncate(file, inode.size)
            self.set_attributes(file, path, inode)
            if self._sync_each:
                os.fsync(file)
        except Damaged as error:
            raise Damaged(
                f"Cannot write out {quoted(path)}. {error}",
                hint="Run `cowfs fsck --repair`. If that cannot heal it, delete the file in the "
                "mount, or roll back to a checkpoint without it.",
            ) from error
        finally:
            os.close(file)

    @staticmethod
    def _check_unchanged(folder: int, path: bytes, old: Inode | None) -> os.stat_result | None:
        """What is at `path` now. It must be what was saved, since it is about to go."""
        try:
            found = os.lstat(path.rpartition(b"/")[2], dir_fd=folder)
        except FileNotFoundError:
            return None
        kind = found.st_mode & TYPE_BITS
        if old is None or kind != old.kind:
            raise _changed(path)
        if kind != S_IFDIR and not _looks_like(found, old):
            raise _changed(path)
        return found

    def _enter_parent(self, path: bytes) -> tuple[int, bytes]:
        parent, _, name = path.rpartition(b"/")
        return self._enter(parent), name

    def _enter(self, path: bytes) -> int:
        """A folder's descriptor, made writable for now. Its attributes are set at the end."""
        if self._folder[0] != path:
            self._leave()
            fd = plain.open_below(self._top, path)
            self._folder = path, fd
            self._entered.add(path)
            if (mode := os.fstat(fd).st_mode) & S_IRWXU != S_IRWXU:
                os.fchmod(fd, S_IMODE(mode) | S_IRWXU)
        return self._folder[1]

    def _leave(self) -> None:
        if self._folder[0] is not None:
            os.close(self._folder[1])
            self._folder = None, -1

    @contextmanager
    def _if_allowed(self, path: bytes, *also: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NOT_ALLOWED + also:
                raise
            self.incomplete.append(path)


def _looks_like(found: os.stat_result, inode: Inode) -> bool:
    return (found.st_size, clamp_time(found.st_mtime_ns)) == (inode.size, inode.mtime)


def _require_inside(path: bytes) -> None:
    if path and (b"\0" in path or not {b"", b".", b".."}.isdisjoint(path.split(b"/"))):
        raise Damaged(
            f"The tree holds {quoted(path)}, which is not a path inside the workspace.",
            hint="Nothing was written. Roll back to a checkpoint without it.",
        )


def _temporary_name() -> bytes:
    return plain.TEMPORARY + os.urandom(6).hex().encode()


def _changed(path: bytes) -> Busy:
    return Busy(
        f"{quoted(path)} changed while cowfs was writing the folder.",
        hint="Stop the program that writes there; the next cowfs command finishes the work.",
    )
