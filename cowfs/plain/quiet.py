"""Read files that programs may be using, and tell whether their times would show the next change.

Only the first store to a clean mapped page moves a file's times. So they can be trusted if nobody
has the file mapped for writing, which a lease proves, or once its pages have been made clean.
"""

import errno
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from stat import S_ISREG
from typing import NamedTuple

from cowfs.plain import files
from cowfs.system import calls

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_TICK, _SECOND = 10_000_000, 1_000_000_000
# By whether it has a writer. A write sets the times as it begins, so it is given long to end.
_MARGINS = {False: _TICK, None: 2 * _SECOND, True: 60 * _SECOND}
# Their pages are never cleaned, and one that was read first is stored to without a fault.
IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")

_Identity = tuple[int, int]
_parked: dict[_Identity, int] = {}
"""Closing any descriptor of a file drops this process's POSIX locks on it, such as SQLite's.
So those of files that the calling program has open stay here, until it has closed them."""


class Version(NamedTuple):
    """Enough of a `stat_result` to tell whether a file has changed."""

    st_dev: int
    st_ino: int
    st_ctime_ns: int
    st_size: int


_Found = os.stat_result | Version


class Files:
    """Opens the files of one scan."""

    def __init__(self, filesystem: str, started: int = 0) -> None:
        self.filesystem, self.started = filesystem, started or time.time_ns()
        self.may_have_stamps = filesystem not in IN_MEMORY
        self._no_atime = getattr(os, "O_NOATIME", 0)  # Or each read would cost the disk a write.
        self._flushes, self._own = 0, set[int]()
        self.had_writer = False
        """Whether the file that was last asked about is open for writing."""
        self._may_lease = signal.getsignal(signal.SIGURG) in (signal.SIG_DFL, signal.SIG_IGN)
        self._callers = set(_open_here(but=set(_parked.values())))
        for identity in _parked.copy().keys() - self._callers:
            with suppress(KeyError):
                os.close(_parked.pop(identity))

    def open(self, folder: int, name: bytes, found: _Found) -> int:
        file = _parked.pop((found.st_dev, found.st_ino), None)
        if file is None:
            try:
                file = os.open(name, _READ | self._no_atime, dir_fd=folder)
            except PermissionError as error:
                if error.errno != errno.EPERM:  # The flag is for the file's owner.
                    raise
                file = os.open(name, _READ, dir_fd=folder)
        self._own.add(file)
        return file

    def close(self, file: int) -> None:
        self._own.remove(file)
        found = os.fstat(file)  # Another file may have taken the name since it was listed.
        identity = found.st_dev, found.st_ino
        if identity not in self._callers or _parked.setdefault(identity, file) != file:
            os.close(file)

    def is_settled(self, found: _Found, margin: int = _TICK) -> bool:
        """Whether a write during the scan would surely have given the entry another ctime."""
        if not found.st_ctime_ns % _SECOND:  # The filesystem keeps whole seconds.
            margin = max(margin, 2 * _SECOND)
        return found.st_ctime_ns < self.started - margin

    def is_restless(self, found: os.stat_result) -> bool:
        """Whether the entry has changed since the scan began."""
        return self.started <= found.st_ctime_ns <= time.time_ns() + _TICK

    def will_show_changes(self, file: int, found: _Found) -> bool:
        """Whether any change from now on gives the file another ctime. Ask before reading it."""
        writer = calls.has_writer(file) if self._may_lease else None
        self.had_writer = bool(writer)
        if writer:  # A thread of the caller's may have opened it since the scan began.
            now = os.fstat(file)
            recent = now.st_ctime_ns > self.started - _MARGINS[True]
            if recent and (now.st_dev, now.st_ino) not in self._callers:
                self._callers.update(_open_here(but={*self._own, *_parked.values()}))
        if not self.is_settled(found, _MARGINS[writer]) or not self.may_have_stamps:
            return False
        # On overlayfs a mapping holds the file beneath, which a lease does not see.
        return (writer is False and self.filesystem != "overlay") or self._clean(file)

    def _clean(self, file: int) -> bool:
        try:
            if self._flushes < files.FEW_FILES or not calls.HAS_SYNCFS:
                calls.clean_pages(file)
            elif self._flushes == files.FEW_FILES:
                calls.sync_filesystem(file)
        except OSError:
            return False
        self._flushes += 1
        return True


def close_parked() -> None:
    """For a process that holds no locks of its own in the folder."""
    while _parked:
        os.close(_parked.popitem()[1])


def is_open_for_writing(top: int, path: bytes) -> bool:
    """By anybody, as far as a lease tells. For a process that holds no locks on the file."""
    with suppress(OSError):
        if S_ISREG(os.lstat(path, dir_fd=top).st_mode):
            file = os.open(path, _READ, dir_fd=top)
            try:
                return bool(calls.has_writer(file))
            finally:
                os.close(file)
    return False


def _open_here(but: set[int]) -> Iterator[_Identity]:
    for fd in set(calls.own_descriptors()) - but:
        with suppress(OSError):
            found = os.fstat(fd)
            yield found.st_dev, found.st_ino
