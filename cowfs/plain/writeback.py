"""Turn a plain folder that holds one tree into one that holds another.

It can be cut short at any point, since whoever resumes scans first. After a kill each file is
either old or new; after power loss a new one may be incomplete until the work is resumed.
"""

import errno
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from stat import S_IFLNK, S_IFREG, S_IMODE, S_IRWXU, S_ISDIR, S_ISREG

from cowfs.errors import Damaged
from cowfs.history.diff import Delta, deltas, equivalent
from cowfs.plain import databases, files, quiet
from cowfs.plain.displaced import Displaced
from cowfs.plain.donor import Donor
from cowfs.plain.files import Stamps
from cowfs.progress import Meter, Progress
from cowfs.system import calls, table
from cowfs.text import quoted
from cowfs.tree.inode import TYPE_BITS, Inode, clamp_time
from cowfs.tree.sealed import SealedTree, folders_above, join
from cowfs_store import disk

_NOT_ALLOWED = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.EINVAL)
_DENIED = (errno.EPERM, errno.EACCES, errno.EBUSY)
_RACED = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EEXIST, errno.ENOTEMPTY)


class WriteBack:
    def __init__(
        self, top: int, old: SealedTree, new: SealedTree, stamps: Stamps, progress: Progress | None
    ) -> None:
        self._top, self._old, self._new, self._stamps = top, old, new, stamps
        self._meter = Meter("Writing", progress)
        self._folder: tuple[bytes | None, int] = None, -1
        self._entered: set[bytes] = set()
        self._sync_each = self._may_stamp = True
        self._displaced: Displaced | None = None
        self._uncovered: set[bytes] = set()
        self._holding_uncovered: set[bytes] = set()
        self.donor: Donor | None = None
        self.stamped = 0
        self.incomplete: list[bytes] = []
        """Paths whose owner, xattrs or type this user or this filesystem cannot give them."""
        self.failed: dict[bytes, OSError] = {}
        """Paths that are not as they should be: uncovered, closed to this user, or contested."""

    @property
    def raced(self) -> bool:
        """Whether a program got in the way, so that another attempt may do better."""
        return any(error.errno not in _DENIED for error in self.failed.values())

    def run(
        self,
        *,
        own_top: bool = True,
        uncovered: Collection[bytes] = (),
        save: Callable[[Displaced], None] | None = None,
    ) -> None:
        """`uncovered` is left alone. `save` is given the replaced files that may have changed.

        With it, a path that fails is noted and the rest is done. Without, that is an error.
        """
        work = list(deltas(self._old, self._new))
        for path, _, new in work:
            # A clone's tree comes from a replica, which is not trusted.
            _require_inside(path)
            for link in new.links if new and len(new.links) > 1 else ():
                _require_inside(self._new.path_of(link))
        self._sync_each = len(work) <= files.FEW_FILES or not calls.HAS_SYNCFS
        filesystem, mounts = table.survey(self._top)
        self._uncovered, self._may_stamp = {*uncovered, *mounts}, filesystem not in quiet.IN_MEMORY
        self._holding_uncovered = {
            folder for path in self._uncovered for folder in folders_above(path)
        }
        displaced = self._displaced = Displaced(self._top) if save else None
        try:
            try:
                self._change_entries(work)
            finally:
                if save and displaced:
                    if displaced.paths:
                        save(displaced)
                    displaced.discard()
            # Deepest first: a folder may end up closed to us, and its mtime must be set last.
            for path in sorted(self._entered, reverse=True):
                if (folder := self._new.at(path)) and folder.is_folder:
                    with self._attempt(path):
                        self._finish_folder(path, folder, bool(path) or own_top)
            if self._sync_each:
                disk.empty_drive_cache(self._top)
            else:
                calls.sync_filesystem(self._top)
        finally:
            self._leave()

    def _change_entries(self, work: list[Delta]) -> None:
        for path, old, new in reversed(work):
            if old and (new is None or new.is_folder != old.is_folder):
                with self._attempt(path):
                    self._remove(path, old)
        shared: dict[int, Inode] = {}
        renewed = databases.to_renew(self._old, self._new, work)
        for path in sorted(renewed):
            old, new = self._old.at(path), self._new.at(path)
            if old and new and S_ISREG(new.mode) and len(new.links) == 1:
                with self._attempt(path):
                    self._replace(path, new)
                    self._stamp(path, new)
            else:
                renewed.remove(path)
        for path, old, new in work:
            if path in renewed:
                continue
            if new and len(new.links) > 1:
                shared[new.ino] = new
            elif new:
                with self._attempt(path):
                    self._put(path, old, new)
            self._meter.add(1, 0)
        for inode in shared.values():
            self._put_links(inode)

    def _finish_folder(self, path: bytes, folder: Inode, with_attributes: bool) -> None:
        fd = files.open_below(self._top, path)
        try:
            if with_attributes:
                self.set_attributes(fd, path, folder)
            if self._sync_each:
                os.fsync(fd)
        finally:
            os.close(fd)

    def set_attributes(self, file: int | bytes, path: bytes, inode: Inode) -> None:
        follow = isinstance(file, int)
        found = os.stat(file, follow_symlinks=follow)
        # In this order: chown clears setuid and capabilities, and xattrs need a writable file.
        if (found.st_uid, found.st_gid) != (inode.uid, inode.gid):
            with self._if_allowed(path):
                os.chown(file, inode.uid, inode.gid, follow_symlinks=follow)
        present, wanted = dict(calls.read_xattrs(file)), dict(inode.xattrs)
        for name in present.keys() - wanted.keys():
            with suppress(OSError):  # Labels that the system gives are not ours to remove.
                calls.set_xattr(file, name, None)
        # An ACL sets the mode, which may close the file to the other xattrs, so it comes last.
        for name, value in sorted(wanted.items() - present.items(), reverse=True):
            with self._if_allowed(path, errno.ENOSPC, errno.E2BIG, errno.ERANGE):
                calls.set_xattr(file, name, value)
        if inode.kind != S_IFLNK and (found.st_mode != inode.mode or inode.mode & 0o6000 or wanted):
            with self._if_allowed(path):
                os.chmod(file, S_IMODE(inode.mode))
        with self._if_allowed(path):
            os.utime(file, ns=(inode.atime, inode.mtime), follow_symlinks=follow)

    def _remove(self, path: bytes, old: Inode) -> None:
        if path in self._holding_uncovered:
            return
        with suppress(FileNotFoundError):
            self._clear(path, old)

    def _clear(self, path: bytes, old: Inode | None) -> None:
        """Remove whatever is at `path` by now."""
        folder, name = self._enter_parent(path)
        if (found := _lstat(folder, name)) is None:
            return
        if not S_ISDIR(found.st_mode):
            self._keep_if_changed(folder, path, found, old)
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            return
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or not self._displaced:
                raise
            for newcomer in map(os.fsencode, os.listdir(self._enter(path))):
                if failure := self.failed.get(join(path, newcomer)):
                    raise failure from None
                self._clear(join(path, newcomer), None)
            os.rmdir(name, dir_fd=self._enter_parent(path)[0])

    def _put(self, path: bytes, old: Inode | None, new: Inode) -> None:
        if new.is_folder:
            if path and not (old and old.is_folder):
                folder, name = self._enter_parent(path)
                if not ((found := _lstat(folder, name)) and S_ISDIR(found.st_mode)):
                    if found:
                        self._clear(path, None)
                    os.mkdir(name, S_IRWXU, dir_fd=folder)
            self._enter(path)
            return
        if old and len(old.links) == 1 and self._is_same(old, new):
            return
        if old and databases.is_index(self._old, path) and databases.is_index(self._new, path):
            return  # Readers alone change it, and all who use the database must share one.
        folder, name = self._enter_parent(path)
        found = _lstat(folder, name)
        # pnpm and uv hard-link files to the outside, so those are never changed in place.
        if (
            old
            and found
            and found.st_nlink == 1
            and (
                found.st_mode & 0o600 == 0o600
                or (found.st_mode & 0o400 and not old.xattrs + new.xattrs)
            )
            and _looks_like(found, old)
            and self._old.same_layout(old, self._new, new)
        ):
            # It gets no stamp: a program may have it mapped.
            if not self._is_same(old, new):
                self.set_attributes(calls.by_descriptor(folder, name), path, new)
                self._sync_each = not calls.HAS_SYNCFS
        elif self._replace(path, new):
            self._stamp(path, new)

    def _is_same(self, old: Inode, new: Inode) -> bool:
        with suppress(Damaged):
            return old.mtime == new.mtime and equivalent(self._old, old, self._new, new)
        return False

    def _put_links(self, inode: Inode) -> None:
        paths = list(map(self._new.path_of, inode.links))
        first, done = self._names_in_place(paths, inode)
        for path in paths:
            with self._attempt(path):
                if path in done:
                    continue
                if first is not None:
                    self._link(first, path)
                elif self._replace(path, inode):
                    first = path
        if first is not None and not done:
            self._stamp(first, inode)

    def _names_in_place(self, paths: list[bytes], inode: Inode) -> tuple[bytes | None, set[bytes]]:
        """One and all of the names that a file has already, if it needs only more of them."""
        for path in paths:
            if (old := self._old.at(path)) and self._is_same(old, inode):
                names = set(map(self._old.path_of, old.links))
                if not any(map(self._new.at, names.difference(paths))):
                    with suppress(OSError):
                        found = _lstat(*self._enter_parent(path))
                        # A link to a file that has names outside would let edits reach those.
                        if found and (names >= set(paths) or found.st_nlink <= len(names)):
                            return path, names
        return None, set()

    def _link(self, first: bytes, path: bytes) -> None:
        parent, _, first_name = first.rpartition(b"/")
        source = files.open_below(self._top, parent)
        try:
            with self._replacing(path) as (folder, temporary):
                os.link(
                    first_name,
                    temporary,
                    src_dir_fd=source,
                    dst_dir_fd=folder,
                    follow_symlinks=False,
                )
        finally:
            os.close(source)

    def _stamp(self, path: bytes, inode: Inode) -> None:
        """Not if it was edited already, or if the filesystem could not keep its time."""
        if inode.kind == S_IFREG and not self._may_stamp:
            return
        with suppress(OSError):
            if (found := _lstat(*self._enter_parent(path))) and _looks_like(found, inode):
                self._stamps.known.add(Stamps.of(found, inode))
                self.stamped += 1

    def _replace(self, path: bytes, inode: Inode) -> bool:
        try:
            with self._replacing(path) as (folder, temporary):
                if inode.kind == S_IFREG:
                    self._write_file(folder, temporary, path, inode)
                    return True
                if inode.kind == S_IFLNK:
                    os.symlink(inode.target, temporary, dir_fd=folder)
                else:
                    calls.make_node(folder, temporary, inode.kind | 0o600, inode.rdev)
                self.set_attributes(calls.by_descriptor(folder, temporary), path, inode)
        except PermissionError as error:
            if error.errno != errno.EPERM or inode.kind in (S_IFREG, S_IFLNK):
                raise
            self.incomplete.append(path)
            return False
        return True

    @contextmanager
    def _replacing(self, path: bytes) -> Iterator[tuple[int, bytes]]:
        """The block makes an entry under a temporary name, which then takes the place of `path`."""
        if path in self._holding_uncovered:
            raise _denied()
        folder, name = self._enter_parent(path)
        folder, temporary = os.dup(folder), files.TEMPORARY + os.urandom(6).hex().encode()
        try:
            yield folder, temporary
            # Only now, since writing a large file leaves time for an edit.
            old = self._old.at(path)
            if (found := _lstat(folder, name)) and S_ISDIR(found.st_mode):
                self._clear(path, None)
            elif found:
                self._keep_if_changed(folder, path, found, old)
            os.rename(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise
        finally:
            os.close(folder)

    def _write_file(self, folder: int, name: bytes, path: bytes, inode: Inode) -> None:
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        try:
            if inode.xattrs:  # A default ACL may have made it read-only.
                os.fchmod(file, 0o600)
            if not (self.donor and self.donor.fill(file, path, self._new, inode)):
                self._write_content(file, inode)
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

    def _write_content(self, file: int, inode: Inode) -> None:
        end = 0
        for offset, chunk in self._new.chunks(inode, 0, inode.size):
            disk.write(file, (self._new.forest.objects.get(chunk.digest),), chunk.size, offset)
            self._meter.add(0, chunk.size)
            end = offset + chunk.size
        if end != inode.size:
            disk.truncate(file, inode.size)

    def _keep_if_changed(
        self, folder: int, path: bytes, found: os.stat_result, old: Inode | None
    ) -> None:
        """The entry is about to go. Only a stamp proves that a file is still what was saved."""
        if old and Stamps.of(found, old) in self._stamps.known:
            return
        name, alike = path.rpartition(b"/")[2], old and _looks_like(found, old)
        if S_ISREG(found.st_mode) and not os.access(
            name, os.R_OK, dir_fd=folder, effective_ids=True
        ):
            if alike or _lstat(folder, name) is None:
                return
            raise _denied()
        if self._displaced:
            self._open_up(self._top, b"")
            try:
                self._displaced.add(folder, path)
                return
            except OSError as error:
                if _lstat(folder, name) is None:
                    return
                # In a btrfs subvolume, or on a full disk.
                if error.errno not in (errno.EXDEV, *disk.FULL, *_DENIED):
                    raise
        if not alike:
            raise OSError(errno.EEXIST, "it changed while cowfs was writing the folder")

    def _enter_parent(self, path: bytes) -> tuple[int, bytes]:
        if path in self._uncovered:
            raise _denied()
        parent, _, name = path.rpartition(b"/")
        return self._enter(parent), name

    def _enter(self, path: bytes) -> int:
        """A folder's descriptor, made writable for now. Its attributes are set at the end."""
        if self._folder[0] != path:
            if self._uncovered and not self._uncovered.isdisjoint((path, *folders_above(path))):
                raise _denied()
            self._leave()
            self._folder = path, files.open_below(self._top, path)
            self._open_up(self._folder[1], path)
        return self._folder[1]

    def _open_up(self, folder: int, path: bytes) -> None:
        self._entered.add(path)
        if (mode := os.fstat(folder).st_mode) & S_IRWXU != S_IRWXU:
            os.fchmod(folder, S_IMODE(mode) | S_IRWXU)

    def _leave(self) -> None:
        if self._folder[0] is not None:
            os.close(self._folder[1])
            self._folder = None, -1

    @contextmanager
    def _attempt(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = OSError(error.errno, error.strerror, os.fsdecode(path or b"."))
            if not self._displaced or error.errno not in _DENIED + _RACED:
                raise failure from error
            self.failed[path] = failure

    @contextmanager
    def _if_allowed(self, path: bytes, *also: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NOT_ALLOWED + also:
                raise
            self.incomplete.append(path)


def _lstat(folder: int, name: bytes) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def _looks_like(found: os.stat_result, inode: Inode) -> bool:
    outline = found.st_mode & TYPE_BITS, found.st_size, clamp_time(found.st_mtime_ns)
    return outline == (inode.kind, inode.size, inode.mtime)


def _require_inside(path: bytes) -> None:
    if path and (b"\0" in path or not {b"", b".", b".."}.isdisjoint(path.split(b"/"))):
        raise Damaged(
            f"The tree holds {quoted(path)}, which is not a path inside the workspace.",
            hint="Nothing was written. Roll back to a checkpoint without it.",
        )


def _denied() -> OSError:
    return OSError(errno.EACCES, "it is unreadable or another mount, or holds one")
