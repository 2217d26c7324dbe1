"""Processes that lend a scan the other cores. They only read, and a scan can do without them.

They are started anew and not forked, since the caller may have threads.
"""

import marshal
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cowfs.plain import helper_main
from cowfs.plain.helper_main import INSTALLED, LENGTH

_PATIENCE = struct.pack("ll", 20, 0)
_FLAGS = {"-E": "ignore_environment", "-s": "no_user_site", "-B": "dont_write_bytecode"}
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


def spare_cores() -> int:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return (len(usable) or os.cpu_count() or 1) - 1


def _holds_our_code(top: int) -> bool:
    """Then a new process would run whatever has been written there since this one began."""
    places = {Path(code).resolve() for code in (sys.prefix, __file__)}
    above = places.union(*(place.parents for place in places))
    return any(os.path.samestat(os.fstat(top), folder.stat()) for folder in above)


class Helper:
    """Runs `function(top, requests)`, which yields the replies. After any failure it is `gone`."""

    def __init__(self, function: Callable[[int, Iterator[Any]], Iterator[Any]], top: int) -> None:
        self._unread = bytearray()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        with suppress(OSError):
            if not INSTALLED or hasattr(sys, "frozen") or _holds_our_code(top):
                return
            ours, theirs = socket.socketpair()
            passed = top, theirs.fileno()
            # -P and the folder "/" keep a workspace's own `lmdb.py` from being imported.
            flags = [flag for flag, name in _FLAGS.items() if getattr(sys.flags, name)]
            words = [sys.executable or "", "-P", *flags, "-m", helper_main.__name__, INSTALLED]
            words += [function.__module__, function.__name__, *map(str, passed)]
            with ours, theirs:
                ours.setblocking(True)
                theirs.setblocking(True)
                # Python's own timeout would let a request wait for most of the buffer to empty.
                for direction in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                    ours.setsockopt(socket.SOL_SOCKET, direction, _PATIENCE)
                process = subprocess.Popen(
                    words,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    pass_fds=passed,
                    start_new_session=True,
                )
                self._running = process, ours.dup()

    @property
    def gone(self) -> bool:
        return self._running is None

    def send(self, request: object) -> None:
        try:
            if self._running:
                self._running[1].sendall(helper_main.framed(request), _NO_SIGNAL)
        except OSError:
            self.close()

    def receive(self, *, wait: bool) -> Any:
        """The next reply, or None if there is none."""
        unread = self._unread
        while len(unread) < (end := LENGTH + int.from_bytes(unread[:LENGTH])):
            if not self._running:
                return None
            try:
                data = self._running[1].recv(1 << 16, 0 if wait or unread else socket.MSG_DONTWAIT)
            except OSError as error:
                if isinstance(error, BlockingIOError) and not (wait or unread):
                    return None
                data = b""
            if not data:
                self.close()
            unread += data
        reply = marshal.loads(unread[LENGTH:end])
        del unread[:end]
        return reply

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[1].close()
            running[0].wait()
