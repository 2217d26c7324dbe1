"""Reach a branch's steward: its mount process or watcher, or, holding the lock, this process."""

import fcntl
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar, cast

from msgspec import structs

from cowfs import rows as tables
from cowfs.errors import Busy, DeadMount, Error, NoSpace, NotFound, Refused
from cowfs.history.uncovered import as_text, shortcomings
from cowfs.plain import identity
from cowfs.plain.folder import Folder
from cowfs.progress import Progress
from cowfs.steward import stale
from cowfs.steward.remote import Remote, why_given_up
from cowfs.steward.service import (
    ASLEEP,
    LOCK,
    SOCKET,
    Inspect,
    Request,
    Seal,
    Service,
    State,
    TakeCheckpoint,
    Unmount,
    Unmounted,
)
from cowfs.steward.switch import Switch, Switched
from cowfs.system import channel, family, patience, processes, table
from cowfs.system.channel import Channel
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch
from cowfs.tree.sealed import SealedTree
from cowfs_store import disk
from cowfs_store.store import Store

logger = logging.getLogger("cowfs")
T = TypeVar("T")
EDITS = "edits in the folder"
"""The message of a checkpoint that cowfs takes on finding a plain folder changed."""


class Steward(Protocol):
    """Answers for a branch, wherever its files are. Callers need not know where."""

    @property
    def refusal(self) -> Error | None:
        """Why the files cannot be changed or saved now. History can still be read."""

    def ask(self, request: Request, reply: type[T]) -> T: ...


class Local:
    """Answers for an unmounted branch for one command. The caller holds the branch's lock."""

    def __init__(self, branch: LiveBranch, folder: Folder | None, refusal: Error | None) -> None:
        self.branch, self.folder = branch, folder
        self.refusal = refusal

    def ask(self, request: Request, reply: type[T]) -> T:
        if self.refusal and isinstance(request, TakeCheckpoint | Switch):
            raise self.refusal
        if isinstance(self.refusal, NoSpace) and isinstance(request, Seal) and request.everything:
            raise self.refusal  # The store's tree would pass for the files as they are now.
        if self.folder and isinstance(request, TakeCheckpoint | Switch):
            identity.claim(self.branch.store, self.branch.workspace, branch=self.branch.name)
        result = Service(self.branch).handle(request)
        if isinstance(request, TakeCheckpoint):
            self.branch.seal(compact=True)
            report([*shortcomings(self.branch.uncovered, self.branch.unsettled)])
        elif self.folder and isinstance(result, Switched):
            result = write_out(self.folder, self.branch, result)
        return cast(T, result)


def write_out(
    folder: Folder, branch: LiveBranch, switched: Switched, *, mapped: bool = True
) -> Switched:
    """Make a plain folder follow a switch. The result names the processes that it left stale.

    `mapped` is whether any of them may have a file there mapped.
    """
    top, new = folder.row.folder, branch.base
    if folder.row.plain_root == new.root:
        return switched
    old = SealedTree(new.forest, folder.row.plain_root)
    held = processes.held_on(os.stat(top).st_dev, mapped=mapped)
    switched = stale.naming(switched, stale.affected(top, held, old, new))
    if failed := folder.write_back(branch, scan_first=False):
        folder.catch_up(branch, settle=False)
        return structs.replace(switched, root=branch.base.root, failed=as_text(failed))
    return switched


class Access:
    """One branch's steward, for any number of threads."""

    def __init__(self, store: Store, workspace: str, branch: tables.BranchRow) -> None:
        self.store, self.workspace = store, workspace
        self._row, self.name, self.id = branch, branch.name, branch.id
        self.home = tables.branch_folder(store, branch)
        self._socket = self.home / SOCKET
        self.folder: Path | None = None
        """Where the caller takes main's files to be."""
        self._start_afresh()
        _everyone.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Access, (self.store, self.workspace, self._row), {"folder": self.folder}

    def _start_afresh(self) -> None:
        self._idle: list[Channel] = []
        self._current = threading.local()

    @contextmanager
    def steward(self, progress: Progress | None = None, *, scan: bool = True) -> Iterator[Steward]:
        """Blocks may nest. Without `scan` a plain folder is left alone, and cannot be changed."""
        if current := getattr(self._current, "steward", None):
            yield current
            return
        with ExitStack() as stack:

            def find() -> Steward:
                found = stack.enter_context(self.mount_or_lock())
                if not isinstance(found, Remote):
                    return stack.enter_context(self.local(progress, scan))
                found.find_successor = find
                return found

            steward = self._current.steward = find()
            try:
                yield steward
            finally:
                self._current.steward = None

    def ask_mount(self, request: Request, reply: type[T]) -> T | None:
        """None without a mount process or a watcher. It never waits for another command."""
        with suppress(Unmounted), self.mount_or_lock(wait=False) as found:
            if isinstance(found, Remote):
                return found.ask(request, reply)
        return None

    def seal_log(self, *, wait: bool, compact: bool = True) -> None:
        """Seal the log, and read no plain folder. Without `wait`, a busy branch is left alone."""
        with self.mount_or_lock(wait=wait) as found:
            if isinstance(found, Remote):
                found.ask(Seal(compact=compact), State)
            elif found is not None:
                self.seal_here()

    def seal_here(self) -> None:
        """The caller holds the branch's lock."""
        with self.local(None, scan=False) as steward:
            steward.ask(Seal(compact=True), State)

    @contextmanager
    def vacant(self, *, wait: bool = True) -> Iterator[bool]:
        """Whether nobody else answers for the branch. If so, nobody will during the block.

        With `wait`, a watcher is ended: unlike a mount, it is never needed.
        """
        with self.mount_or_lock(wait=wait, unwatch=wait) as found:
            yield isinstance(found, int)

    def is_asleep(self) -> bool:
        """Whether it is mounted, with no process until it is used. This does not wake it."""
        if not (self.home / ASLEEP).exists():
            return False
        if (lock := self._try_lock()) is None:
            return bool(table.of_branch(self.id))
        _let_go(lock)
        return False

    def problem(self) -> Error | None:
        """As `why_unusable`, for any branch. It never waits."""
        with self.vacant(wait=False) as vacant:
            return self.why_unusable() if vacant else None

    @contextmanager
    def mount_or_lock(
        self, *, wait: bool = True, unwatch: bool = False
    ) -> Iterator[Remote | int | None]:
        """The mount process or watcher if one runs; otherwise the descriptor of the lock, now held.

        None only without `wait`, when another command holds the lock. `unwatch` ends a watcher.
        """
        began = looked = time.monotonic()
        while True:
            if connection := self._connect():
                remote = Remote(connection, self._socket)
                if unwatch and _has_ended_watcher(remote):
                    connection.close()
                    continue
                try:
                    yield remote
                finally:
                    if remote.sound:
                        self._idle.append(remote.connection)
                return
            if (lock := self._try_lock()) is not None:
                try:
                    yield lock
                finally:
                    _let_go(lock)
                return
            if not wait:
                yield None
                return
            time.sleep(0.005)
            if time.monotonic() > looked + patience.LOOK_EVERY:
                looked = time.monotonic()
                self._mind_holder(looked - began)

    @contextmanager
    def local(self, progress: Progress | None, scan: bool) -> Iterator[Local]:
        """Open the branch here. The caller holds its lock."""
        with ExitStack() as stack:
            branch = LiveBranch(self.store, self.workspace, self.name)
            stack.callback(branch.close)
            folder, refusal = None, self.why_unusable()
            plain = not refusal and self.plain_folder(warn=scan)
            if plain and not scan:
                refusal = Error("The plain folder has not been read.")
            elif plain:
                folder = Folder(self.store, self.workspace, progress, self.name)
                stack.enter_context(folder)
                stack.callback(report, folder.notices)
                try:
                    branch.seal(compact=True)
                    folder.catch_up(branch)
                except NoSpace as error:  # History can still be read, and gc can run.
                    folder, refusal = None, error
                else:
                    stack.callback(_save_outside_edits, branch)
            yield Local(branch, folder, refusal)

    def plain_folder(self, *, warn: bool = False) -> tables.FolderRow | None:
        """None for a fork that has none, or whose folder is lost: its files are in the store."""
        with self.store.catalogue.reading(self.workspace) as rows:
            row = tables.find_folder(rows, self.name)
        if row is None or self.name == tables.MAIN:
            return row
        found = identity.of_fork(self.store, self.workspace, self.name)
        if warn and not found:
            logger.warning(
                "The folder of %r, %s, is gone or has been replaced, so the fork has the files "
                "that cowfs last saw there. If it was moved, run `cowfs status` in it.",
                *(self.name, quoted(row.folder)),
            )
        return found

    def why_unusable(self) -> Error | None:
        """For a branch with no live mount: what stands between the user and its files."""
        with self.store.catalogue.reading(self.workspace) as rows:
            workspace = tables.get_workspace(rows)
        if left := table.of_branch(self.id):
            return dead_mount(left[0].path, self.home)
        if self.name != tables.MAIN:
            own = self.plain_folder()
            return dead_mount(own.folder, self.home) if own and own.phase == "hidden" else None
        refusal = identity.why_not(self.store, workspace, self.folder)
        if workspace.phase == "hidden" and not isinstance(refusal, Refused):
            return dead_mount(workspace.folder, self.home)
        return refusal

    def _mind_holder(self, seconds: float) -> None:
        """Of the lock. Another command may take long, but not if it has been stopped."""
        holders = processes.locking(self.home / LOCK)
        if stopped := set(filter(family.is_stopped, holders)):
            raise Busy(
                f"Branch {self.name!r} is held by {processes.listed(stopped)}, which is stopped.",
                hint="Let it go on, with `fg` or `kill -CONT`, or end it.",
            )
        if seconds > patience.LONGEST_WAIT:
            named = processes.listed(holders) or "another process"
            raise Busy(f"{named} has held branch {self.name!r} for an hour.", "Wait, or end it.")

    def _connect(self) -> Channel | None:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_open():
                connection.close()
            return connection
        return channel.connect(self._socket)

    def _try_lock(self) -> int | None:
        with self.store.catalogue.reading(self.workspace) as rows:
            if tables.get_branch(rows, self.name).id != self.id:
                raise NotFound(f"Branch {self.name!r} has been deleted.", "Open it again.")
        with disk.explained("lock the branch"):
            disk.make_folder(self.home)
            with _forking:
                lock = os.open(self.home / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
                _locks.add(lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _let_go(lock)
            return None
        with suppress(OSError):  # Its keeper has died.
            os.unlink(self.home / ASLEEP)
        return lock


_everyone: "weakref.WeakSet[Access]" = weakref.WeakSet()
_locks: set[int] = set()
_forking = threading.RLock()


def _let_go(lock: int) -> None:
    with _forking:
        if lock in _locks:
            _locks.remove(lock)
            os.close(lock)


def _disinherit() -> None:
    """A forked child would read its parent's replies, and keep its branches locked."""
    for lock in list(_locks):
        _let_go(lock)
    for access in _everyone:
        access._start_afresh()
    _forking.release()


os.register_at_fork(
    before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_disinherit
)


def _has_ended_watcher(remote: Remote) -> bool:
    with suppress(DeadMount):
        if not remote.ask(Inspect(), State).watched:
            return False
        report(remote.ask(Unmount(os.getpid()), list[str]))
    return True


def dead_mount(folder: Path, home: Path) -> DeadMount:
    safe = f"Its files are safe in the store. {why_given_up(home)}".strip()
    return DeadMount(
        f"The mount at {quoted(folder)} is dead. {safe}",
        hint="Run `cowfs mount` to bring it back, or `cowfs unmount` for an ordinary folder.",
    )


def report(notices: list[str]) -> None:
    while notices:
        logger.warning("%s", notices.pop(0))


def _save_outside_edits(branch: LiveBranch) -> None:
    # The branch's root holds them already, and the next rollback would save it.
    with suppress(NoSpace):
        branch.autosave(EDITS)
        branch.seal(compact=True)
