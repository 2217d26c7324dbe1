"""A scan is no snapshot, and a SQLite database read at another moment than its log is corrupt.

The two belong together if the database did not change until both had been read.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from stat import S_ISREG

from cowfs.errors import Damaged
from cowfs.history.diff import Delta, equivalent
from cowfs.plain.quiet import Files
from cowfs.tree.sealed import SealedTree
from cowfs_store import locks

MAGIC = b"SQLite format 3\0"
LOGS = (b"-journal", b"-wal")
_READ_MARKS = 123, 2  # In the -shm file: WAL_READ_LOCK(0) and (1) of sqlite.org/walformat.html.
_PATIENCE = 2.0


def with_logs(names: Iterable[bytes]) -> set[bytes]:
    return {name.rpartition(b"-")[0] for name in names if name.endswith(LOGS)}


def parts(name: bytes) -> tuple[bytes, ...]:
    """A database and its logs."""
    return name, *(name + log for log in LOGS)


def completed(folder: int, names: set[bytes]) -> set[bytes]:
    """With the other parts of each database that has a log, since they must be read together."""
    result = set(names)
    for base in names | with_logs(names):
        if any(_exists(folder, base + log) for log in LOGS):
            result.update(part for part in parts(base) if _exists(folder, part))
    return result


@contextmanager
def held_still(files: Files, folder: int, name: bytes) -> Iterator[None]:
    """Hold the locks of a reader in WAL mode. Writers go on, but only by adding to the log."""
    with ExitStack() as stack:
        with suppress(OSError):
            if S_ISREG((found := os.lstat(name + b"-shm", dir_fd=folder)).st_mode):
                index = files.open(folder, name + b"-shm", found)
                stack.callback(files.close, index)
                deadline = time.monotonic() + _PATIENCE
                while not _lock(index, fcntl.F_RDLCK) and time.monotonic() < deadline:
                    time.sleep(0.001)
                stack.callback(_lock, index, fcntl.F_UNLCK)
        yield


def to_renew(old: SealedTree, new: SealedTree, work: Iterable[Delta]) -> set[bytes]:
    """All three files of each WAL database that is in use, and whose content is to change.

    A writer that kept one of them would copy its own rows into the restored database.
    """
    renewed: set[bytes] = set()
    for path, before, after in work:
        if before and S_ISREG(before.mode):
            folder, name = before.links[0]
            if old.lookup(folder, name.removesuffix(b"-wal") + b"-shm"):
                with suppress(Damaged):
                    if equivalent(old, before, new, after):
                        continue
                base = path.removesuffix(b"-wal")
                renewed |= {base, base + b"-wal", base + b"-shm"}
    return renewed


def is_index(tree: SealedTree, path: bytes) -> bool:
    if not path.endswith(b"-shm"):
        return False
    base = path.removesuffix(b"-shm")
    return all(tree.at(base + ending) for ending in (b"", b"-wal"))


def _exists(folder: int, name: bytes) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)


def _lock(index: int, kind: int) -> bool:
    try:
        locks.lock_byte(index, kind, *_READ_MARKS)
    except BlockingIOError:
        return False
    return True
