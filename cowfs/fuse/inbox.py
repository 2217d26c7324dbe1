"""Waiting for the kernel's next request: awake while that pays, and otherwise asleep."""

import ctypes
import io
import mmap
import os
import select
from collections import deque
from contextlib import suppress
from time import perf_counter

_SPIN = 400e-6
"""A sleeping server takes longer to wake than the next request of a busy program takes to come."""
_LOOK_EVERY, _MOMENT = 2e-3, 500e-6
_CROWDED_LOOKS = 3  # Fewer in a row may be only the log's own sync.
_DISPLACED, _REST = 1e-3, 10
"""Losing the CPU for so long in a spin means that others need it: rest for a multiple of that."""
# Finding nothing costs Python's own read an exception. Real errors recur in the read that sleeps.
_read = ctypes.CDLL(None).read


class Inbox:
    """Only the request thread may use it, but for `put_back` and `make_way`."""

    def __init__(self, device: int, buffer: mmap.mmap) -> None:
        self._device, self._buffer = device, buffer
        self._receive = io.FileIO(device, closefd=False).readinto
        start = ctypes.byref(ctypes.c_char.from_buffer(buffer))
        self._read_arguments = device, start, ctypes.c_size_t(len(buffer))
        self._blocking = os.get_blocking(device)
        self._may_spin, self._next_look, self._crowded_looks = False, 0.0, 0
        self._cpus = (os.cpu_count() or 1) if len(os.sched_getaffinity(0)) > 1 else 0
        self._load = -1
        with suppress(OSError):
            self._load = os.open("/proc/loadavg", os.O_RDONLY)
        self._away = 0
        self._returned: deque[bytes] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._events = select.poll()
        for source in device, self._bell:
            self._events.register(source, select.POLLIN)

    @property
    def away(self) -> int:
        """How many requests are set aside."""
        return self._away

    def is_empty(self) -> bool:
        return not self._events.poll(0)

    def take(self) -> bool:
        """Bring a request into the buffer. False means: ask again."""
        if self._away:
            return self._take_either()
        now = perf_counter()
        if now >= self._next_look:
            self._look_around(now)
        if self._may_spin:
            if self._blocking:
                self._set_blocking(False)
            deadline, arguments = now + _SPIN, self._read_arguments
            while now < deadline:
                if _read(*arguments) > 0:
                    return True
                before, now = now, perf_counter()
            if now - before > _DISPLACED:
                self._may_spin, self._next_look = False, now + _REST * (now - before)
        if not self._blocking:
            self._set_blocking(True)
        return bool(self._receive(self._buffer))

    def make_way(self) -> None:
        """Do not spin for a moment: another thread is in a hurry, and would fight for the GIL."""
        self._may_spin, self._next_look = False, perf_counter() + _MOMENT

    def set_aside(self) -> None:
        """Count a request that some thread must pass to `put_back`."""
        self._away += 1

    def put_back(self, request: bytes) -> None:
        """Have it taken again. For one that has been answered meanwhile, pass b""."""
        self._returned.append(request)
        os.eventfd_write(self._bell, 1)

    def _take_either(self) -> bool:
        self._set_blocking(False)
        if all(source != self._bell for source, _ in self._events.poll()):
            return bool(self._receive(self._buffer))
        os.eventfd_read(self._bell)
        self._away -= 1
        request = self._returned.popleft()
        self._buffer[: len(request)] = request
        return bool(request)

    def _look_around(self, now: float) -> None:
        """Spin only while every task that could run has a CPU."""
        runnable = 1
        with suppress(OSError, IndexError, ValueError):
            runnable = int(os.pread(self._load, 64, 0).split()[3].partition(b"/")[0])
        self._crowded_looks = self._crowded_looks + 1 if runnable > self._cpus else 0
        self._may_spin = self._crowded_looks < _CROWDED_LOOKS
        self._next_look = now + _LOOK_EVERY

    def _set_blocking(self, blocking: bool) -> None:
        os.set_blocking(self._device, blocking)
        self._blocking = blocking
