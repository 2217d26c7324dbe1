"""How processes are related, and ending them."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cowfs.system import proc, processes

_SHELLS = {"sh", "ash", "bash", "dash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish", "nu", "pwsh"}
_WRAPPERS = {"sudo", "doas", "su", "timeout", "time", "make", "uv", "pipx", "script"}
_FORKED_WITHOUT_EXEC = 0x40
_POLL = 0.01


class Member(NamedTuple):
    pid: int
    started: int
    """In ticks since boot. With the id, it tells this process from any later one."""
    name: str
    parent: int
    is_copy: bool
    """It was forked, and still runs its parent's program."""
    group: int

    @property
    def alive(self) -> bool:
        return (now := find(self.pid)) is not None and now.started == self.started


def find(pid: int) -> Member | None:
    """None once the process has ended."""
    with suppress(OSError):
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
        fields, name = tail.split(), os.fsdecode(head.partition(b"(")[2])
        # A zombie's other threads may still be writing.
        if fields and (fields[0] not in b"ZX" or int(fields[17]) > 1):
            is_copy = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
            return Member(pid, int(fields[19]), name, int(fields[1]), is_copy, int(fields[2]))
    return None


def is_stopped(pid: int) -> bool:
    """As by Ctrl-Z, SIGSTOP or a debugger."""
    return proc.stat(pid)[:1] in ([b"T"], [b"t"])


def ancestry(pid: int) -> Iterator[Member]:
    """The process itself, its parent, and so on."""
    while member := find(pid):
        yield member
        pid = member.parent


def with_descendants(pids: Iterable[int]) -> list[Member]:
    """Parents come before their children."""
    everyone = [*filter(None, map(find, processes.pids()))]
    children: dict[int, list[Member]] = {}
    for member in everyone:
        children.setdefault(member.parent, []).append(member)
    wanted = set(pids)
    found = [member for member in everyone if member.pid in wanted]
    for member in found:
        found += [child for child in children.get(member.pid, ()) if child.pid not in wanted]
    return found


def own_shells() -> set[int]:
    """This process, and the shells and wrappers that it was started from."""
    above = ancestry(os.getppid())
    return {os.getpid(), *(member.pid for member in above if member.name in _SHELLS | _WRAPPERS)}


def of(pids: Iterable[int]) -> list[Member]:
    """These processes, the servers that forked them, and all their descendants.

    Never this process or one above it, and never a shell for the sake of its subshell.
    """
    spared, heads = {1, *(member.pid for member in ancestry(os.getpid()))}, set()
    for pid in pids:
        head = None
        for member in ancestry(pid):
            if member.pid in spared or (head and (not head.is_copy or member.name in _SHELLS)):
                break
            head = member
        heads |= {head.pid} if head else set()
    return with_descendants(heads)


def await_orphans(ended: list[Member], known: set[int], patience: float) -> None:
    """Wait for what `ended` started as they went, which is not among the `known` processes.

    Only its process group links an orphan to them. That is no proof, so none is killed.
    """
    groups, deadline = {member.group for member in ended}, time.monotonic() + patience

    def is_orphan(member: Member | None) -> bool:
        if not member or member.group not in groups:
            return False
        return not ((parent := find(member.parent)) and parent.group == member.group)

    while time.monotonic() < deadline and any(
        is_orphan(find(pid)) for pid in processes.pids() if pid not in known
    ):
        time.sleep(_POLL)


def send(members: Iterable[Member], number: int) -> None:
    for member in members:
        with suppress(OSError):
            if member.alive:
                os.kill(member.pid, number)


def await_exit(members: list[Member], grace: float) -> list[Member]:
    """Kill those that outlast `grace` seconds. Returns those that outlast that too."""
    for _ in range(2):
        deadline = time.monotonic() + grace
        while (members := [m for m in members if m.alive]) and time.monotonic() < deadline:
            time.sleep(_POLL)
        if members:
            send(with_descendants(member.pid for member in members), signal.SIGKILL)
    return members
