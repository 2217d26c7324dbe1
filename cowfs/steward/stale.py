"""Programs that a change of tree leaves behind: they hold a replaced file, or its data in memory.

A stale writer is a danger for as long as it lives, since it may write its old data into the
restored files, if only when it is told to end. So the branch remembers it.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from cowfs.errors import Refused
from cowfs.history.diff import deltas
from cowfs.steward.switch import Switched
from cowfs.system import family, proc, processes
from cowfs.system.processes import DELETED, OpenFile
from cowfs.system.statx import cached_stat
from cowfs.tree.sealed import SealedTree

_SERVERS = {"postgres", "redis-server", "valkey-server"}
"""They work in their data's folder, and may have no file open while they are idle."""
_GRACE = 10.0
_MARKER, _WARDEN = "writer-", "warden-"


class Process(Struct, frozen=True):
    """A program that is running."""

    pid: int
    command: str
    writes: bool = False
    """It was writing a replaced file, and may put its old data back for as long as it runs."""

    @property
    def warning(self) -> str:
        """For one that `writes`: the danger, and the way out."""
        return (
            f"Process {self.pid} ({self.command}) was writing files that have been replaced. It "
            "may put its old data back, and what it writes now may be lost. Stop it, then roll "
            "back again; `cowfs rollback --stop` does both."
        )


def described(pids: Iterable[int], writers: Iterable[int]) -> list[Process]:
    writing = set(writers)
    return [Process(p, processes.command_of(p), p in writing) for p in sorted({*pids, *writing})]


def naming(switched: Switched, files: list[OpenFile]) -> Switched:
    pids = sorted({file.pid for file in files})
    return structs.replace(
        switched,
        stale=tuple((pid, processes.command_of(pid)) for pid in pids),
        writers=tuple({file.pid for file in files if file.writable}),
    )


def affected(top: Path, held: list[OpenFile], old: SealedTree, new: SealedTree) -> list[OpenFile]:
    """Those of `held` that a change to `new` replaces. The folder `top` must still hold `old`."""
    nodes, deleted = set(), set()
    for path in _replaced(old, new) if held else ():
        deleted.add(f"{top}/{os.fsdecode(path)}{DELETED}")
        with suppress(OSError):
            nodes.add(os.lstat(top / os.fsdecode(path)).st_ino)
    return [file for file in held if file.node in nodes or file.path in deleted]


def writing_deleted(tops: Iterable[Path]) -> dict[bytes, set[int]]:
    """The other processes that are writing a file whose name in one of the folders has gone."""
    found: dict[bytes, set[int]] = {}
    gone = [(pid, fd, path) for pid, fd, path in processes.descriptors() if path.endswith(DELETED)]
    for top in set(tops) if gone else ():
        for file in processes.open_files(cached_stat(str(top))[0], gone):
            if file.writable and file.pid != os.getpid() and file.path.startswith(f"{top}/"):
                path = file.path.removeprefix(f"{top}/").removesuffix(DELETED)
                found.setdefault(os.fsencode(path), set()).add(file.pid)
    return found


def servers(top: Path, old: SealedTree, new: SealedTree) -> set[int]:
    """The database servers in whose folder the two trees differ."""
    places = {
        pid: cached_stat(f"/proc/{pid}/cwd")[:2]
        for pid, program in processes.links("exe")
        if program.removesuffix(DELETED).rpartition("/")[2] in _SERVERS
    }
    if not places or cached_stat(str(top))[0] not in {on for on, _ in places.values()}:
        return set()
    folders = {above for path in _replaced(old, new) for above in Path(os.fsdecode(path)).parents}
    changed = {cached_stat(str(top / folder))[:2] for folder in folders}
    return {pid for pid, place in places.items() if place in changed}


def foreseen(top: Path, old: SealedTree, new: SealedTree) -> list[Process]:
    """Whom a change from `old`, which `top` holds, would leave stale."""
    files = affected(top, processes.held_on(os.stat(top).st_dev), old, new)
    writers = {file.pid for file in files if file.writable} | servers(top, old, new)
    return described((file.pid for file in files), writers)


def remember(home: Path, stale: Iterable[Process]) -> None:
    """Note the writers in the branch's folder. A note means nothing after a reboot."""
    for process in stale:
        if process.writes and (member := family.find(process.pid)):
            with suppress(OSError):
                (home / _name_for(member)).touch()


def remembered(home: Path) -> list[Process]:
    """The writers that earlier changes left stale, and that still run."""
    return described((), _noted(home, _MARKER))


def note_warden(home: Path, pid: int) -> Path | None:
    """A rollback of the branch is to end whatever runs below this process."""
    if not (member := family.find(pid)):
        return None
    (note := home / _name_for(member, _WARDEN)).touch()
    return note


def guests(home: Path) -> list[Process]:
    """What runs in the branch's sessions."""
    return described((member.pid for member in _guests(home)), ())


def end_guests(home: Path) -> None:
    """With no warning, which would only let them write more of the state that is being left."""
    deadline = time.monotonic() + _GRACE
    while members := _guests(home):
        if time.monotonic() > deadline:
            raise _survived(members)
        family.send(members, signal.SIGKILL)
        time.sleep(0.001)


def tell_wardens(home: Path) -> None:
    """Of a rollback, so that they mend what commands have broken outside the branch."""
    family.send(filter(None, map(family.find, _noted(home, _WARDEN))), signal.SIGUSR1)


def _guests(home: Path) -> list[family.Member]:
    busy = set(filter(_may_have_children, _noted(home, _WARDEN)))
    return [one for one in family.with_descendants(busy) if one.pid not in busy] if busy else []


def _may_have_children(pid: int) -> bool:
    with suppress(OSError):
        return bool(Path(f"/proc/{pid}/task/{pid}/children").read_bytes())
    return True


def _noted(home: Path, marker: str) -> list[int]:
    living, names = [], []
    with suppress(OSError):
        names = os.listdir(home)
    for note in (home / name for name in names if name.startswith(marker)):
        member = family.find(int(note.name.split("-")[1]))
        if member and note.name == _name_for(member, marker):
            living.append(member.pid)
        else:
            with suppress(OSError):
                note.unlink()
    return living


def _survived(members: list[family.Member]) -> Refused:
    return Refused(
        f"{processes.listed({member.pid for member in members})} did not end when killed.",
        hint="Nothing was rolled back. Try again once it has gone.",
    )


def to_stop(stale: Iterable[Process]) -> list[Process]:
    """The writers with their families, apart from this process, its starters and its `tee`."""
    writers = {process.pid for process in stale if process.writes}
    writers -= processes.reading_our_output() if writers else set()
    members = {member.pid for member in family.of(writers)}
    return described(members, members & writers)


def stop(doomed: list[Process]) -> None:
    """Ask them to end, and kill those that do not."""
    members = [*filter(None, (family.find(process.pid) for process in doomed))]
    if foreign := {member.pid for member in members if not _may_signal(member.pid)}:
        raise Refused(
            f"This user may not stop {processes.listed(foreign)}. Nothing has changed.",
            hint="Stop it as its owner, then try again.",
        )
    known = set(processes.pids())
    family.send(members, signal.SIGTERM)
    family.send(members, signal.SIGCONT)
    if survivors := family.await_exit(members, _GRACE):
        raise _survived(survivors)
    family.await_orphans(members, known, _GRACE)


def _replaced(old: SealedTree, new: SealedTree) -> list[bytes]:
    return [
        path
        for path, before, after in deltas(old, new)
        if not (before and after and old.same_layout(before, new, after))
    ]


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return True


def _name_for(member: family.Member, marker: str = _MARKER) -> str:
    return f"{marker}{member.pid}-{member.started}-{proc.boot()}"
