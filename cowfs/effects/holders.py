"""Who is carrying an effect out. Once they are gone, its outcome is unknown."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from cowfs.system import calls, proc, processes
from cowfs_store import disk, locks


class Holder(Struct, frozen=True, omit_defaults=True):
    """It is present for as long as each of the signs that it has still holds."""

    expires: datetime | None = None
    process: tuple[int, str] | None = None
    """An id, and what tells this process from a later one with that id."""
    lock: tuple[bytes, int] | None = None
    """A file, and the byte of it that is locked."""

    def present(self) -> bool:
        if self.expires and self.expires <= datetime.now(UTC):
            return False
        if self.process and birth(self.process[0]) != self.process[1]:
            return False
        return not self.lock or _is_locked(*self.lock)

    def lingers(self) -> bool:
        """Whether its command still runs. That may outlive a killed cowfs, and act yet."""
        return self.lock is not None and _is_locked(self.lock[0], self.lock[1] + 1)


def birth(pid: int) -> str | None:
    """When the process started, or None if it has ended."""
    if not calls.HAS_PROC:
        return "unknown" if processes.exists(pid) else None
    fields = proc.stat(pid)
    return f"{proc.boot()}:{int(fields[19])}" if fields and fields[0] not in b"ZX" else None


@contextmanager
def holding(store: Path) -> Iterator[Holder]:
    """A holder that is present until the block ends or the process dies."""
    lock = os.fsencode(store / "effects.lock"), int.from_bytes(os.urandom(7)) * 2
    with _locked(*lock):
        yield Holder(lock=lock)


def inheritable(holder: Holder) -> AbstractContextManager[int]:
    """A descriptor for the holder's command, which `Holder.lingers` while any process has it."""
    assert holder.lock
    return _locked(holder.lock[0], holder.lock[1] + 1)


@contextmanager
def _locked(path: bytes, offset: int) -> Iterator[int]:
    with ExitStack() as stack:
        with disk.explained("lock the effect"):
            fd = stack.enter_context(disk.opened(path, os.O_RDWR | os.O_CREAT, 0o600))
            locks.lock_byte(fd, fcntl.F_WRLCK, offset)
        yield fd


def _is_locked(path: bytes, offset: int) -> bool:
    try:
        with disk.opened(path) as fd:
            return locks.is_locked(fd, offset)
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # A clone, or a moved store.
        return False
