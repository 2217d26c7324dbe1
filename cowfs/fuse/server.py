"""The request loop: one thread, one request at a time, and the one place that makes errnos."""

import errno
import io
import logging
import os
import select
from collections import Counter
from contextlib import suppress
from time import perf_counter
from typing import Protocol

from cowfs.errors import Error, NoSpace
from cowfs.fuse import protocol as p
from cowfs.fuse.handlers import Handlers
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch

logger = logging.getLogger("cowfs")

_SPIN = 100e-6
"""A sleeping server takes longer to wake than the next request of a busy program takes to come."""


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
        self.requests: Counter[int] = Counter()

    def serve(self) -> None:
        """Answer requests until the filesystem is unmounted."""
        device, lock, log, pace = self.device, self.branch.lock, self.branch.log, self.pace
        buffer, table, requests = self.handlers.buffer, self.handlers.table, self.requests
        os.set_blocking(device, False)
        receive = io.FileIO(device, closefd=False).readinto
        readable = select.poll()
        readable.register(device, select.POLLIN)
        unpack, write = p.REQUEST.unpack_from, os.write
        while True:
            try:
                if not receive(buffer):
                    deadline = perf_counter() + _SPIN
                    while not receive(buffer):
                        if perf_counter() > deadline:
                            readable.poll()
                        else:
                            os.sched_yield()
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
                    reply = self._failure(error, opcode, unique, node)
                if reply:
                    try:
                        write(device, reply)
                    except OSError as error:
                        self._reply_refused(error, opcode)
            if log.position >= pace.watermark:
                pace.keep_pace()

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
