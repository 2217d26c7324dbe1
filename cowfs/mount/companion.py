"""A small process that does to a mount what its server must not.

A server that calls into its own mount, or tells the kernel to drop a name, can end up waiting
for itself; killed at that moment, it would hang for ever. Companions remember nothing between
jobs, so a store's forks share them.
"""

import errno
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from cowfs.errors import Error
from cowfs.fuse import device, protocol, wake
from cowfs.fuse.events import Event
from cowfs.mount.link import Helper, Link
from cowfs.system.calls import syncfs
from cowfs.system.channel import Channel, Gone
from cowfs.system.holders import Holders

logger = logging.getLogger("cowfs")
_NOTICES_AT_ONCE = 2000
_ATTEMPTS = 6  # All the idle ones may have been killed.


class File(NamedTuple):
    node: int
    path: bytes
    """From the top of the mount."""


class _Flush(Struct, tag=True):
    folder: bytes
    device: int
    files: list[File]
    start: bool


class _Notify(Struct, tag=True):
    notices: list[bytes]


class _Wake(Struct, tag=True):
    folder: bytes
    door: bytes
    events: list[Event]


class _Search(Struct, tag=True):
    device: int


_Job = _Flush | _Notify | _Wake | _Search
"""A clone of the FUSE descriptor and the mount's lifeline come along, if the job may need them."""


class Companion:
    """If none can be had, its work is done in this process."""

    def __init__(self, link: Link, *, own: bool) -> None:
        """With `own` it is not given back, which spares each checkpoint a call to the keeper."""
        self._link, self._own = link, own
        self._helper: Helper | None = None
        self._lock, self._users = threading.RLock(), 0
        self._device = -1
        self._along: tuple[int, ...] = ()
        self.introduce: Callable[[int], None] = lambda pid: None
        """Told the id of each companion before it acts."""

    @property
    def pid(self) -> int | None:
        return helper.pid if (helper := self._helper) else None

    def attach(self, connection: int, lifeline: int) -> None:
        self._device = connection
        self._along = device.clone(connection), os.open(f"/proc/self/fd/{lifeline}", os.O_RDONLY)

    def flush(self, folder: Path, device: int, files: list[File], *, start: bool) -> None:
        """Return once the server has the dirty pages of `files`, and the requests now queued.

        `start` also queues other files' pages. `device` is the mount's number.
        """
        job = _Flush(bytes(folder), device, files, start)
        if not self._delegate(job, self._along if files else ()):
            _flush(self._device, job)

    def notify(self, notices: list[bytes]) -> None:
        for first in range(0, len(notices), _NOTICES_AT_ONCE):
            batch = notices[first : first + _NOTICES_AT_ONCE]
            if not self._delegate(_Notify(batch), self._along):
                _notify(self._device, batch)

    def wake(self, folder: Path, door: bytes, events: list[Event]) -> None:
        """Raise inotify events. Call inside `present`, as the stage knows it by its pid."""
        if not self._ask(_Wake(bytes(folder), door, events), self._along):
            raise Error("The companion process has died.")

    @contextmanager
    def searching(self, device: int) -> Iterator[Callable[[], Holders | None]]:
        """Search /proc during the block. Gives a call that waits for the result, if there is one.

        It never waits for a companion, whose job may be waiting for the requests that are paused.
        """
        with ExitStack() as stack:
            helper = None
            if self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
                helper = self._helper

            @cache
            def result() -> Holders | None:
                with suppress(Error, Gone):  # The next job notices a death.
                    return helper.channel.reply(Holders) if helper else None
                return None

            if helper:
                with suppress(Gone):
                    helper.channel.send(_Search(device))
                stack.callback(result)  # Or the next job would get this answer.
            yield result

    @contextmanager
    def present(self) -> Iterator[int | None]:
        """During the block, one process does all the jobs. Gives its id."""
        with self._lock:
            if self._helper is None and (helper := self._link.borrow(_serve)):
                self._helper = helper
                self.introduce(helper.pid)
            self._users += 1
            try:
                yield self.pid
            finally:
                self._users -= 1
                if self._helper and not (self._own or self._users):
                    self._link.give_back(self._helper)
                    self._helper = None

    def _delegate(self, job: _Job, along: tuple[int, ...]) -> bool:
        for _ in range(_ATTEMPTS):
            with self.present() as pid:
                if pid is None or self._ask(job, along):
                    return pid is not None
        return False

    def _ask(self, job: _Job, along: tuple[int, ...]) -> bool:
        if self._helper:
            try:
                return self._helper.channel.ask(job, bool, along)
            except Gone:
                logger.error("The companion process has died.")
                self._helper = None
        return False


def _serve(channel: Channel) -> None:
    along: list[int] = []
    threading.Thread(target=_stand_in, args=[channel, along], daemon=True).start()
    while True:
        job = channel.request(_Job)
        along += channel.take_descriptors(2)
        try:
            outcome: object = _do(job, along[0] if along else -1)
        except (Error, OSError) as error:
            outcome = Error(f"The mount's companion process failed: {error}")
        while along:
            os.close(along.pop())
        channel.answer(outcome or True)


def _do(job: _Job, connection: int) -> Holders | None:
    match job:
        case _Flush():
            _flush(connection, job)
        case _Notify(notices):
            _notify(connection, notices)
        case _Wake(folder, door, events):
            wake.raise_events(connection, folder, door, events)
        case _Search(device):
            return Holders.of(device)
    return None


def _stand_in(channel: Channel, along: list[int]) -> None:
    """If the mount dies for good during a job, fail its requests, so that the job can end."""
    _await_hangup(channel.socket.fileno())
    with suppress(OSError, ValueError):
        while not along:  # A job that was sent is still read. Then the process ends.
            time.sleep(0.1)
        connection, lifeline = along
        _await_hangup(lifeline)
        while True:
            request = os.read(connection, protocol.REQUEST_BUFFER)
            _, opcode, unique, _ = protocol.REQUEST.unpack_from(request)
            if opcode not in protocol.UNANSWERED:
                os.write(connection, protocol.failure(unique, errno.ENOTCONN))


def _await_hangup(descriptor: int) -> None:
    hangup = select.poll()
    hangup.register(descriptor, select.POLLRDHUP)
    hangup.poll()


def _flush(connection: int, job: _Flush) -> None:
    for file in job.files:
        if not _open_and_close(job, file) and connection >= 0:
            # These need no name and no permission, but cost the file its cached pages.
            # The first takes its lock, and so waits for whoever holds its writes back.
            notices = [protocol.forget_name(file.node, b"-"), protocol.forget_pages(file.node)]
            _notify(connection, notices)
    try:
        root = os.open(job.folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # `chmod 0 .` must not stand in the way of its own rollback.
        if job.start:
            os.sync()
        os.statvfs(job.folder)
        return
    try:
        if job.start:
            syncfs(root)
        os.fstatvfs(root)  # The kernel's queue is in order, so this follows those writes.
    finally:
        os.close(root)


def _open_and_close(job: _Flush, file: File) -> bool:
    """False if the file cannot be read, or has been moved."""
    try:
        place = os.open(job.folder + b"/" + file.path, os.O_PATH | os.O_NOFOLLOW)
        try:
            found = os.fstat(place)
            if (found.st_dev, found.st_ino) != (job.device, file.node):
                return False
            os.close(os.open(f"/proc/self/fd/{place}", os.O_RDONLY | os.O_NONBLOCK))
        finally:
            os.close(place)
    except OSError:
        return False
    return True


def _notify(device: int, notices: list[bytes]) -> None:
    for notice in notices:
        try:
            os.write(device, notice)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):  # Nothing was cached.
                raise
