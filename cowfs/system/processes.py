"""Who uses a folder, from /proc. Processes that we may not inspect are left out.
Without /proc, as on macOS, that is all of them.

Nothing here calls into a mount, so it is safe while requests are paused.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from stat import S_ISREG, S_IWUSR
from typing import NamedTuple

from cowfs.system import proc
from cowfs.system.calls import HAS_PROC
from cowfs.system.statx import cached_stat
from cowfs.text import printable, shortened

_WATCH = rb" ino:([0-9a-f]+) sdev:%x "
_NO_FILES = "/dev/null", "/dev/pts/", "/proc/", "/sys/"
_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ (\w+):(\w+) (\d+) +(/.*)$", re.MULTILINE)
_FEW_DESCRIPTORS, _KEEPERS = 8, (b"cowfs-keeper\n", b"cowfs-standby\n")
_SERVERS = *_KEEPERS, b"cowfs-mount\n", b"cowfs-sealer\n"
DELETED = " (deleted)"
WATCHERS = "anon_inode:inotify", "anon_inode:[fanotify]"

Descriptor = tuple[int, str, str]
"""A process, a descriptor's number, and what it points to."""


class OpenFile(NamedTuple):
    pid: int
    node: int
    writable: bool
    path: str
    """As that process sees it, with `DELETED` after it once the name is gone."""


def descriptors() -> Iterator[Descriptor]:
    """Each open descriptor of each process."""
    for pid in pids():
        try:
            folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            continue
        found = []
        with suppress(OSError):
            # These have many, and never a workspace's file among them.
            skip = os.fstat(folder).st_size > _FEW_DESCRIPTORS and _name(pid) in _SERVERS
            for fd in () if skip else os.listdir(folder):
                try:
                    found.append((pid, fd, os.readlink(fd, dir_fd=folder)))
                except FileNotFoundError:
                    continue
        os.close(folder)
        yield from found


def is_a_keeper(pid: int) -> bool:
    """Or a keeper's standby. Neither has a file in a mount open."""
    return _name(pid) in _KEEPERS


def _name(pid: int) -> bytes:
    return proc.read(f"/proc/{pid}/comm")


def open_files(device: int, among: Iterable[Descriptor]) -> Iterator[OpenFile]:
    """The regular files held open on a device, by whatever path a container may show them."""
    for pid, fd, target in among:
        if target.startswith("/") and not target.startswith(_NO_FILES):
            link = f"/proc/{pid}/fd/{fd}"
            found_on, node, mode = cached_stat(link)
            if found_on == device and S_ISREG(mode):
                with suppress(OSError):  # The link's own mode tells how the file was opened.
                    yield OpenFile(pid, node, bool(os.lstat(link).st_mode & S_IWUSR), target)


def mapped_for_writing(device: int) -> Iterator[OpenFile]:
    """The files of a device that can be changed through a mapping, which needs no descriptor."""
    for pid, maps in _each("maps"):
        for major, minor, node, path in _SHARED_MAPPING.findall(maps):
            if os.makedev(int(major, 16), int(minor, 16)) == device:
                yield OpenFile(pid, int(node), True, os.fsdecode(path))


def held_on(device: int, *, mapped: bool = True) -> list[OpenFile]:
    return [*open_files(device, descriptors()), *(mapped_for_writing(device) if mapped else ())]


def writing_in(folder: Path) -> set[int]:
    """The processes that have a file in `folder` open, or mapped, for writing."""
    return {
        file.pid
        for file in held_on(os.stat(folder).st_dev)
        if file.writable and file.path.startswith(f"{folder}/")
        if not file.path.endswith(DELETED)
    }


def reading_our_output() -> set[int]:
    """The next programs in this one's pipeline, such as `tee`."""
    everything, found = list(descriptors()), set()
    ours = {to for pid, fd, to in everything if pid == os.getpid() and fd in ("1", "2")}
    for pid, fd, target in everything:
        if fd == "0" and target in ours and target.startswith("pipe:"):
            found.add(pid)
    return found


def watched_nodes(device: int, among: Iterable[Descriptor]) -> set[int]:
    """The files and folders of a device that file watchers have marked."""
    watch, found = _WATCH % (os.major(device) << 20 | os.minor(device)), set[int]()
    for pid, fd, target in among:
        if target in WATCHERS:
            with suppress(OSError):
                marks = Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes()
                found.update(int(node, 16) for node in re.findall(watch, marks))
    return found


def links(name: str) -> Iterator[tuple[int, str]]:
    """Each process with its "cwd" or its "exe"."""
    for pid in pids():
        try:
            yield pid, os.readlink(f"/proc/{pid}/{name}")
        except OSError:
            continue


def holding_in(folder: Path) -> set[int]:
    """The processes whose open files lie in `folder`."""
    return _inside(folder, ((pid, target) for pid, _, target in descriptors()))


def sitting_in(folder: Path) -> set[int]:
    """The processes whose current folder lies in `folder`."""
    return _inside(folder, links("cwd"))


def mapping(device: int) -> set[int]:
    """The processes that map a file of the device, as every program run from it does."""
    mark = b" %02x:%02x " % (os.major(device), os.minor(device))
    return {pid for pid, maps in _each("maps") if mark in maps}


def locking(path: Path) -> set[int]:
    """The processes that hold a lock on a file."""
    found, path = set(), path.resolve()
    for pid, fd, target in descriptors():
        with suppress(OSError):
            if target == str(path) and b"\nlock:" in Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes():
                found.add(pid)
    return found


def command_of(pid: int) -> str:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").strip()
    except OSError:
        return "gone"
    return shortened(printable(words[:1000]), 60)


def listed(pids: set[int]) -> str:
    shown = [f"{pid} ({command_of(pid)})" for pid in sorted(pids)[:8]]
    return ", ".join(shown) + (f" and {len(pids) - 8} more" if len(pids) > 8 else "")


def pids() -> list[int]:
    """Without the kernel's own threads, which are most of them on a small machine."""
    # Read last: a thread that has ended meanwhile must not hide a process that got its id.
    names = os.listdir("/proc") if HAS_PROC else []
    threads = set(
        proc.read("/proc/2/task/2/children").decode().split() if _sees_the_kernel() else ()
    )
    return [int(name) for name in names if name.isdigit() and name not in threads]


@cache
def _sees_the_kernel() -> bool:
    """In a container, process 2 is an ordinary one."""
    return proc.read("/proc/2/stat").startswith(b"2 (kthreadd) S 0 ")


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _inside(folder: Path, places: Iterable[tuple[int, str]]) -> set[int]:
    return {pid for pid, place in places if f"{place}/".startswith(f"{folder}/")}


def _each(name: str) -> Iterator[tuple[int, bytes]]:
    for pid in pids():
        with suppress(OSError):
            yield pid, Path(f"/proc/{pid}/{name}").read_bytes()
