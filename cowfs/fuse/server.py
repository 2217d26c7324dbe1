"""The request loop: one thread, one request at a time, and the one place that makes errnos."""

import errno
import io
import logging
import os
import select
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Protocol

from cowfs.errors import Error, NoSpace
from cowfs.fuse import protocol as p
from cowfs.fuse.handlers import Handlers
from cowfs.text import quoted
from cowfs.tree.ahead import ReadAhead
from cowfs.tree.branch import LiveBranch

logger = logging.getLogger("cowfs")

_SPIN = 100e-6
"""A sleeping server takes longer to wake than the next request of a busy program takes to come."""
_DISPLACED, _REST = 1e-3, 10
"""Losing the CPU for so long in a spin means that others need it: rest for a multiple of that."""


class Pace(Protocol):
    watermark: int

    def keep_pace(self) -> None:
        """Called between requests, with no lock held, once the log has reached `watermark`."""


class Server:
    def __init__(self, device: int, branch: LiveBranch, pace: Pace) -> None:
        self.device = device
        self.branch = branch
        self.pace = pace
        self.handlers = Handlers(branch.files)
        self.requests: dict[int, int] = defaultdict(int)
        self.defer: Callable[[Exception], Callable[[], None] | None] = lambda error: None
        """May give a slow job that cures a handler's failure, such as a download.

        It runs in a thread while other requests go on, and then the request is handled again.
        """
        self.thread = 0
        """The ident of the thread that serves."""
        self._crowded_until = 0.0
        self._cured: deque[bytes] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._events = select.poll()
        for source in device, self._bell:
            self._events.register(source, select.POLLIN)

    def serve(self) -> None:
        """Answer requests until the filesystem is unmounted."""
        device, lock, log, pace = self.device, self.branch.lock, self.branch.log, self.pace
        buffer, table, requests = self.handlers.buffer, self.handlers.table, self.requests
        handlers, ahead, cured = self.handlers, ReadAhead(self.branch.files), self._cured
        wait, receive = self._wait, io.FileIO(device, closefd=False).readinto
        unpack, write = p.REQUEST.unpack_from, os.write
        os.set_blocking(device, False)
        self.thread = threading.get_ident()
        while True:
            try:
                if cured:
                    request = cured.popleft()
                    buffer[: len(request)] = request
                elif not wait() or not receive(buffer):
                    continue
            except FileNotFoundError:  # The caller was interrupted.
                continue
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    return
                raise
            size, opcode, unique, node = unpack(buffer)
            requests[opcode] += 1
            # The reply goes out under the lock, so none from before a rollback can follow it.
            with lock:
                try:
                    handler = table.get(opcode)
                    reply = (
                        handler(unique, node, size) if handler else p.failure(unique, errno.ENOSYS)
                    )
                except Exception as error:
                    reply = self._failed(error)
                if reply:
                    try:
                        write(device, reply)
                    except OSError as error:
                        self._reply_refused(error, opcode)
                if handlers.newly_read:
                    ahead.after(handlers.newly_read)
                    handlers.newly_read = 0
            if log.position >= pace.watermark:
                pace.keep_pace()

    def _wait(self) -> bool:
        """Whether the kernel has a request. Reading to find out would cost an exception."""
        poll, now = self._events.poll, perf_counter()
        deadline = now + _SPIN if now > self._crowded_until else now
        while not (events := poll(0 if now < deadline else None)):
            before, now = now, perf_counter()
            if now - before > _DISPLACED:
                self._crowded_until = now + _REST * (now - before)
        if events[-1][0] == self._bell:
            os.eventfd_read(self._bell)
            return False
        return True

    def _failed(self, error: Exception) -> bytes | None:
        size, opcode, unique, node = p.REQUEST.unpack_from(self.handlers.buffer)
        if job := self.defer(error):
            request = self.handlers.buffer[:size]
            threading.Thread(target=self._cure, args=(job, request), daemon=True).start()
            return None
        return self._failure(error, opcode, unique, node)

    def _cure(self, job: Callable[[], None], request: bytes) -> None:
        try:
            job()
        except Exception as error:
            _, opcode, unique, node = p.REQUEST.unpack_from(request)
            cause = error if isinstance(error, Error) else Error(repr(error))
            with self.branch.lock, suppress(OSError):
                os.write(self.device, self._failure(cause, opcode, unique, node) or b"")
        else:
            self._cured.append(request)
            os.eventfd_write(self._bell, 1)

    def _failure(self, error: Exception, opcode: int, unique: int, node: int) -> bytes | None:
        code = errno.EIO
        # ENOSYS would make the kernel stop sending this kind of request for good.
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOSYS, errno.EIO):
            code = error.errno or code
        elif isinstance(error, NoSpace):
            code = errno.ENOSPC
        else:
            name = f"node {node}"
            with suppress(Exception):
                name = quoted(self.branch.files.path_of(node) or b".")
            is_bug = not isinstance(error, Error | OSError)
            logger.error("Request %d on %s failed: %s", opcode, name, error, exc_info=is_bug)
        return None if opcode in p.UNANSWERED else p.failure(unique, code)

    @staticmethod
    def _reply_refused(error: OSError, opcode: int) -> None:
        if error.errno not in (errno.ENOENT, errno.ENODEV):  # Nobody waits for it any more.
            logger.error("The kernel refused the reply to request %d: %s", opcode, error)
