"""Files that programs can change without an inotify event: by a mapping, or by asynchronous I/O."""

import os
import re
from contextlib import suppress
from pathlib import Path
from stat import S_IWUSR

from cowfs.system import proc, processes

_SHARED = re.compile(rb"s \w+ \w+:\w+ \d+ +(/.*)")
_NO_FILES = b"/dev/null", b"/dev/pts/", b"/dev/tty", b"/proc/", b"/sys/"
_DELETED = processes.DELETED.encode()
# In /proc/PID/stat, after the name: page faults, CPU time, the start and the size of its memory.
_SIGNS = 7, 9, 11, 12, 19, 20
_FLAGS, _KERNEL_THREAD = 6, 0x200000


class SilentWriters:
    """For one folder. Processes that this user may not inspect are left out."""

    def __init__(self, top: Path) -> None:
        self._top = bytes(top).rstrip(b"/") + b"/"
        self._seen: dict[int, tuple[list[bytes], set[bytes]]] = {}
        self._kernel: set[int] = set()
        self._meanings: dict[bytes, list[bytes]] = {}

    def paths(self) -> set[bytes]:
        """From the top, and perhaps a few too many. A process that has not run is not searched."""
        seen, pids = {}, set(processes.pids())
        self._kernel &= pids
        for pid in pids - self._kernel - {os.getpid()}:
            try:
                fields = proc.stat(pid)
                if int(fields[_FLAGS]) & _KERNEL_THREAD:
                    self._kernel.add(pid)
                    continue
                signs, last = [fields[at] for at in _SIGNS], self._seen.get(pid)
            except IndexError:
                continue
            seen[pid] = last if last and last[0] == signs else (signs, _held_by(pid))
        self._seen, known = seen, self._meanings
        held = {path for _, paths in seen.values() for path in paths}
        self._meanings = {p: known[p] if p in known else self._inside(p) for p in held}
        return {path for paths in self._meanings.values() for path in paths}

    def _inside(self, path: bytes) -> list[bytes]:
        """A container may show the folder anywhere, so any ending of the path may be meant."""
        path, endings = path.removesuffix(_DELETED), []
        if path.startswith(self._top):
            return [path[len(self._top) :]]
        while path := path.partition(b"/")[2]:
            if os.access(self._top + path, os.F_OK):
                endings.append(path)
        return endings


def _held_by(pid: int) -> set[bytes]:
    held: set[bytes] = set()
    with suppress(OSError):
        held.update(_SHARED.findall(proc.read(f"/proc/{pid}/maps")))
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        try:
            for fd in os.listdir(folder):
                try:
                    path = os.readlink(fd.encode(), dir_fd=folder)
                    is_file = path.startswith(b"/") and not path.startswith(_NO_FILES)
                    # The link's own mode tells how the file was opened.
                    if is_file and os.lstat(fd, dir_fd=folder).st_mode & S_IWUSR:
                        held.add(path)
                except OSError:
                    continue
        finally:
            os.close(folder)
    return held
