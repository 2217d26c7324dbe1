"""Who uses a folder, from /proc. Processes that we may not inspect are left out.

Nothing here calls into a mount, so it is safe while requests are paused.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cowfs.mount import table
from cowfs.text import printable

_FDINFO = re.compile(rb"flags:\s*(\d+)\nmnt_id:\s*(\d+)\nino:\s*(\d+)")
_WATCH = rb" ino:([0-9a-f]+) sdev:%x "
_WATCHERS = "anon_inode:inotify", "anon_inode:[fanotify]"

Descriptor = tuple[int, str, str]
"""A process, a descriptor's number, and what it points to."""


class OpenFile(NamedTuple):
    pid: int
    node: int
    writable: bool


def descriptors() -> Iterator[Descriptor]:
    """Each open descriptor of each process."""
    # Since Linux 6.2 the size counts descriptors, which rules out kernel threads in one call.
    counted = os.stat("/proc/self/fd").st_size
    for pid in _pids():
        try:
            if counted and not os.stat(f"/proc/{pid}/fd").st_size:
                continue
            folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            continue
        found = []
        with suppress(OSError):
            for fd in os.listdir(folder):
                try:
                    found.append((pid, fd, os.readlink(fd, dir_fd=folder)))
                except FileNotFoundError:
                    continue
        os.close(folder)
        yield from found


def open_files(
    mount: table.Mounted, paths: Sequence[Path], among: Iterable[Descriptor]
) -> list[OpenFile]:
    """The files held open on a mount, which other namespaces may show at any of `paths`."""
    prefixes, found = tuple(f"{path}/" for path in paths), []
    ours = {mount.id: True}
    for pid, fd, target in among:
        if not target.startswith(prefixes):
            continue
        with suppress(OSError):
            if info := _FDINFO.search(Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes()):
                if int(info[2]) not in ours:
                    ours |= {other.id: other.device == mount.device for other in table.mounts(pid)}
                if ours.get(int(info[2])):
                    found.append(OpenFile(pid, int(info[3]), bool(int(info[1], 8) & os.O_ACCMODE)))
    return found


def watched_nodes(mount: table.Mounted, among: Iterable[Descriptor]) -> set[int]:
    """The files and folders of a mount that file watchers have marked."""
    watch, found = _WATCH % (os.major(mount.device) << 20 | os.minor(mount.device)), set[int]()
    for pid, fd, target in among:
        if target in _WATCHERS:
            with suppress(OSError):
                marks = Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes()
                found.update(int(node, 16) for node in re.findall(watch, marks))
    return found


def working_in(folder: Path) -> set[int]:
    """The processes whose current folder or open files lie in `folder`."""
    places = [(pid, target) for pid, _, target in descriptors()]
    for pid in _pids():
        with suppress(OSError):
            places.append((pid, os.readlink(f"/proc/{pid}/cwd")))
    return {pid for pid, place in places if f"{place}/".startswith(f"{folder}/")}


def mapping(device: int) -> set[int]:
    """The processes that map a file of the device, as every program run from it does."""
    mark, found = b" %02x:%02x " % (os.major(device), os.minor(device)), set()
    for pid in _pids():
        with suppress(OSError):
            if mark in Path(f"/proc/{pid}/maps").read_bytes():
                found.add(pid)
    return found


def command_of(pid: int) -> str:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").strip()
    except OSError:
        return "gone"
    return printable(words[:60])


def listed(pids: set[int]) -> str:
    shown = [f"{pid} ({command_of(pid)})" for pid in sorted(pids)[:8]]
    return ", ".join(shown) + (f" and {len(pids) - 8} more" if len(pids) > 8 else "")


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]
