"""The request loop: one thread, one request at a time, and the one place that makes errnos."""

import errno
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from cowfs.errors import Error, NoSpace
from cowfs.fuse import protocol as p
from cowfs.fuse.desk import POSITION, UNIQUE, Desk, is_waiting, unique_of
from cowfs.fuse.handlers import Handler, Handlers
from cowfs.fuse.inbox import Inbox
from cowfs.system import family
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch
from cowfs.tree.filesystem import refusal

logger = logging.getLogger("cowfs")
_ASIDE, _DONE, _ACTORS = "aside", "done", "actors"


class Pace(Protocol):
    watermark: int

    def keep_pace(self) -> None:
        """Called between requests, with no lock held, once the log has reached `watermark`."""


class Server:
    def __init__(self, device: int, desk: Desk, branch: LiveBranch, pace: Pace) -> None:
        self.device = device
        self.branch = branch
        self.pace = pace
        self.handlers = Handlers(branch.files, desk.buffer)
        self.requests: dict[int, int] = defaultdict(int)
        self.defer: Callable[[Exception], Callable[[], None] | None] = lambda error: None
        """May give a slow job that cures a handler's failure, such as a download.

        It runs in a thread while other requests go on, and then the request is handled again.
        """
        self.thread = 0
        """The ident of the thread that serves."""
        self._inbox = Inbox(device, desk.buffer)
        self.make_way = self._inbox.make_way
        self.desk, self._nodes = desk, branch.files.nodes
        self._done: set[int] = set()  # Requests that an earlier process logged, and did not answer.
        self._disowned: dict[int, int] = {}  # Processes by id, with when they started.

    def take_over(self, *, fatal: bool) -> None:
        """Take up what earlier processes left unanswered. Call before anything is logged.

        `fatal` says that the last request is what killed them. It then fails.
        """
        marks, last, nodes = self.desk.marks, self.desk.last_request(), self._nodes
        # The copy in the notebook comes first: the desk's may have been cut short on its way back.
        left = {unique_of(r): r for r in [last, *(nodes.recall(_ASIDE, list[bytes]) or ())]}
        done = nodes.recall(_DONE, set[int]) or set()
        if self.branch.log.position > marks[POSITION]:
            done.add(marks[UNIQUE])
        if fatal and unique_of(last) not in done and is_waiting(self.device, last):
            _, opcode, unique, node = p.REQUEST.unpack_from(last)
            cause = Error("It crashed the mount process twice.")
            os.write(self.device, self._failure(cause, opcode, unique, node) or b"")
        waiting = [request for request in left.values() if is_waiting(self.device, request)]
        self._done = done & set(map(unique_of, waiting))
        nodes.note(_DONE, self._done)
        nodes.note(_ASIDE, waiting)
        marks[UNIQUE] = 0
        for request in waiting:
            self._inbox.set_aside()
            self._inbox.put_back(request)
        self._disowned = nodes.recall(_ACTORS, dict[int, int]) or {}

    @contextmanager
    def acting(self, actor: int) -> Iterator[None]:
        """A process only pretends to change files. Unless the block ends well, it may still be at
        it afterwards, with nobody to play along. Its changes are then refused.
        """
        member = family.find(actor)
        actors = self._disowned | {actor: member.started if member else 0}
        with self.branch.lock:
            self._nodes.note(_ACTORS, actors)
        try:
            yield
        except BaseException:
            self._disowned = actors
            raise
        with self.branch.lock:
            self._nodes.note(_ACTORS, self._disowned)

    @property
    def set_aside(self) -> int:
        """How many requests have been read, and wait for a job of `defer`."""
        return self._inbox.away

    def serve(self) -> None:
        """Answer requests until the filesystem is unmounted."""
        device, lock, log, pace = self.device, self.branch.lock, self.branch.log, self.pace
        handlers, files, inbox = self.handlers, self.branch.files, self._inbox
        buffer, table, requests = handlers.buffer, handlers.table, self.requests
        take, unpack, write, writev = inbox.take, p.REQUEST.unpack_from, os.write, os.writev
        ahead, marks, once, done = handlers.ahead, self.desk.marks, p.ONCE, self._done
        self.thread = threading.get_ident()
        while True:
            while ahead.is_due and inbox.is_empty():
                with lock:
                    ahead.advance()
            try:
                if not take():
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
                    if opcode in once:
                        marks[POSITION] = log.position
                        marks[UNIQUE] = unique
                        if done or self._disowned:
                            handler = self._instead(unique) or handler
                    reply = (
                        handler(unique, node, size) if handler else p.failure(unique, errno.ENOSYS)
                    )
                except Exception as error:
                    reply = self._failed(error)
                try:
                    if isinstance(reply, bytes):
                        write(device, reply)
                    elif reply:
                        writev(device, reply)
                except OSError as error:
                    self._reply_refused(error, opcode)
                if files.unfinished:  # It is done while the writer wakes up.
                    files.finish_write()
            if log.position >= pace.watermark:
                pace.keep_pace()

    def _instead(self, unique: int) -> Handler | None:
        caller = p.CALLER.unpack_from(self.handlers.buffer, p.CALLER_AT)[2]
        started = self._disowned.get(caller)
        if started is not None and (not (now := family.find(caller)) or now.started == started):
            raise refusal(errno.ECANCELED)
        return self.handlers.again if unique in self._done else None

    def _failed(self, error: Exception) -> bytes | None:
        size, opcode, unique, node = p.REQUEST.unpack_from(self.handlers.buffer)
        if job := self.defer(error):
            request, earlier = self.handlers.buffer[:size], self._nodes.recall(_ASIDE, list[bytes])
            others = (r for r in earlier or () if r != request and is_waiting(self.device, r))
            self._nodes.note(_ASIDE, [*others, request])
            self.desk.marks[UNIQUE] = 0  # What is logged from here on is the work of others.
            self._inbox.set_aside()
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
            request = b""
        self._inbox.put_back(request)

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
