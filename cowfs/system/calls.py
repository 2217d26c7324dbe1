"""File calls that only Linux has, each with what stands in for it elsewhere, as on macOS."""

import ctypes
import errno
import fcntl
import os
import signal
import sys
import tempfile
from contextlib import suppress
from stat import S_IFIFO, S_IFMT, S_IMODE
from typing import IO

from cowfs.system.statx import HERE
from cowfs_store import disk

Xattrs = tuple[tuple[bytes, bytes], ...]
_libc = ctypes.CDLL(None, use_errno=True)

LINUX = sys.platform == "linux"
HAS_PROC = os.path.isdir("/proc/self/fd")
HAS_SYNCFS = hasattr(_libc, "syncfs")
_HAS_XATTRS = hasattr(os, "listxattr")

_NOREPLACE, _EXCHANGE = 1, 2
_FICLONE = 0x40049409
_NO_REFLINKS = errno.EOPNOTSUPP, errno.EXDEV, errno.ENOTTY, errno.ENOSYS, errno.EPERM
_MAC_GETPATH, _MAC_LONGEST_PATH = 50, 1024


def own_descriptors() -> list[int]:
    """One of them was the listing's own, and is closed."""
    return list(map(int, os.listdir("/proc/self/fd" if HAS_PROC else "/dev/fd")))


def by_descriptor(folder: int, name: bytes) -> bytes:
    """A path for the calls that take no `dir_fd`."""
    if HAS_PROC:
        return b"/proc/self/fd/%d/%s" % (folder, name)
    return fcntl.fcntl(folder, _MAC_GETPATH, bytes(_MAC_LONGEST_PATH)).rstrip(b"\0") + b"/" + name


def syncfs(fd: int) -> int:
    """Returns the errno, or 0. Without `HAS_SYNCFS`, the system need not wait for other files."""
    if HAS_SYNCFS:
        return ctypes.get_errno() if _libc.syncfs(fd) else 0
    os.sync()
    disk.empty_drive_cache(fd)
    return 0


def sync_filesystem(fd: int) -> None:
    if code := syncfs(fd):
        raise OSError(code, os.strerror(code))


def clean_pages(file: int) -> None:
    getattr(os, "fdatasync", os.fsync)(file)


def has_writer(file: int) -> bool | None:
    """None if no lease is to be had: the file is another's, or the system gives none."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return None
    try:
        # Whoever opens the file during the lease signals us. SIGIO kills; SIGURG is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError) or None
    with suppress(BlockingIOError):  # The kernel ends a lease that has kept an opener too long.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def read_xattrs(file: int | bytes) -> Xattrs:
    """A path is never followed."""
    follow = isinstance(file, int)
    try:
        listed = os.listxattr(file, follow_symlinks=follow) if _HAS_XATTRS else []
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return ()
    if not listed:
        return ()
    names = sorted(map(os.fsencode, listed))
    return tuple((name, os.getxattr(file, name, follow_symlinks=follow)) for name in names)


def set_xattr(file: int | bytes, name: bytes, value: bytes | None) -> None:
    """None removes it."""
    if not _HAS_XATTRS:
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
    if value is None:
        os.removexattr(file, name, follow_symlinks=isinstance(file, int))
    else:
        os.setxattr(file, name, value, follow_symlinks=isinstance(file, int))


def make_node(folder: int, name: bytes, mode: int, device: int) -> None:
    """macOS has no `mknodat`, and its `mknod` makes a pipe only for root."""
    if S_IFMT(mode) == S_IFIFO:
        os.mkfifo(by_descriptor(folder, name), S_IMODE(mode))
    else:
        os.mknod(by_descriptor(folder, name), mode, device)


def reflink(source: int, destination: int) -> bool:
    """Make one file share all the blocks of another. False if the filesystem never does."""
    if not LINUX:
        return False
    try:
        fcntl.ioctl(destination, _FICLONE, source)
    except OSError as error:
        if error.errno not in _NO_REFLINKS:
            raise
        return False
    return True


def rename_exactly(source: bytes, destination: bytes, *, exchange: bool) -> bool:
    """Exchange two names, or else replace none. False if the system cannot promise that."""
    if not (rename := getattr(_libc, "renameat2", None)):
        return False
    if not rename(HERE, source, HERE, destination, _EXCHANGE if exchange else _NOREPLACE):
        return True
    if (code := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(code, os.strerror(code), os.fsdecode(destination))
    return False


def nameless_file() -> IO[bytes]:
    """In memory where that can be, so that no copy of a secret is left on a disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("cowfs"), "wb")
    return tempfile.TemporaryFile()
