"""Every write and sync that cowfs makes to a file, LMDB's aside.

Call these as `disk.sync(...)`: the power-loss and fault tests replace them in this module.
"""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from cowfs_store.errors import NoSpace, StorageFailed

Bytes = bytes | bytearray | memoryview
FULL = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def closing(fd: int) -> Iterator[int]:
    """Close a descriptor when the block ends."""
    try:
        yield fd
    finally:
        os.close(fd)


def opened(
    path: str | bytes | Path, flags: int = os.O_RDONLY, mode: int = 0o777, dir_fd: int | None = None
) -> AbstractContextManager[int]:
    """`os.open` for the length of a block."""
    return closing(os.open(path, flags, mode, dir_fd=dir_fd))


def create(path: Path) -> int:
    """Open a new, private file. Its name is durable only after `sync_folder`."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def write(fd: int, parts: Sequence[Bytes], size: int, offset: int) -> None:
    """Write all `size` bytes of `parts` at `offset`."""
    done = os.pwritev(fd, parts, offset)
    while done < size:  # A short write hides its cause; the next one raises it.
        done += os.pwrite(fd, b"".join(parts)[done:], offset + done)


def read(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset)


def truncate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def sync(fd: int) -> None:
    if hasattr(os, "fdatasync") and not hasattr(fcntl, "F_FULLFSYNC"):
        os.fdatasync(fd)
    else:
        sync_whole(fd)


def sync_whole(fd: int) -> None:
    """A file or a folder, with its attributes."""
    os.fsync(fd)
    empty_drive_cache(fd)


def empty_drive_cache(fd: int) -> None:
    """On macOS, `fsync` only hands the data to the drive. Some filesystems can do no more."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise


def allocate(fd: int, size: int) -> None:
    """Make a file at least this long. Its new part takes room on the disk."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size)
    elif (short := size - (end := os.fstat(fd).st_size)) > 0:
        write(fd, (bytes(short),), short, end)


def read_ahead(fd: int, offset: int, size: int) -> None:
    """Only a hint. A size of 0 means all the rest."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_WILLNEED)


def write_ahead(fd: int, offset: int, size: int) -> None:
    """Start writing dirty pages out, so that a sync has little left to do. Drop the clean ones."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def sync_folder(path: Path) -> None:
    sync_file(path)


def sync_file(path: Path) -> None:
    with opened(path) as fd:
        sync_whole(fd)


def copies_on_write(file: int | Path) -> bool:
    """Whether overwriting a file can need new blocks, as on btrfs and ZFS.

    Neither is one device, btrfs counts no inodes, and ZFS has large blocks. Unlike the
    filesystem's type, these signs show through an overlay.
    """
    if os.major(os.stat(file).st_dev):
        return False
    found = os.statvfs(file)
    return not found.f_files or found.f_bsize > os.sysconf("SC_PAGESIZE")


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def rename(source: Path, destination: Path) -> None:
    os.rename(source, destination)


def make_folder(path: Path) -> None:
    """Create a private folder and any missing parents, durably."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_folder(path.parent)


def replace(path: Path, data: bytes) -> None:
    """After a crash `path` holds its old content or `data`, whole."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    fd = create(temporary)
    try:
        write(fd, (data,), len(data), 0)
        sync(fd)
        rename(temporary, path)
    except OSError:
        remove(temporary)
        raise
    finally:
        os.close(fd)
    sync_folder(path.parent)


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn the disk's refusals into errors for the user."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL:
            raise NoSpace(f"Cannot {doing}: the disk is full.") from error
        place = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str) else ""
        raise StorageFailed(
            f"Cannot {doing}: {error.strerror}{place}.",
            hint="Check the disk and its permissions, then try again.",
        ) from error
