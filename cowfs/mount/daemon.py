"""The mount process: the steward of one branch, which it serves at one folder."""

import fcntl
import logging
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING
from weakref import WeakSet

from msgspec import Struct

from cowfs import duties
from cowfs.duties.control import Control
from cowfs.errors import Busy, Damaged, Error, MountFailed, Refused
from cowfs.fuse import device, handshake, invalidate
from cowfs.fuse.desk import Desk
from cowfs.fuse.server import Server
from cowfs.git import signpost, subfolder
from cowfs.history import uncovered
from cowfs.mount import lazy
from cowfs.mount.barrier import Barrier
from cowfs.mount.companion import Companion, File
from cowfs.mount.link import Link, claim
from cowfs.mount.point import Point
from cowfs.mount.sealer import Sealer
from cowfs.mount.switching import switch_mount
from cowfs.mount.upkeep import Upkeep
from cowfs.mounting import keepers
from cowfs.mounting.keepers import Belongings
from cowfs.mounting.options import Options
from cowfs.plain.folder import Folder
from cowfs.rows import Checkpoint
from cowfs.steward.service import (
    SOCKET,
    Held,
    Inspect,
    Reload,
    Request,
    Restart,
    Service,
    State,
    Stay,
    TakeCheckpoint,
    Unmount,
    Unmounted,
)
from cowfs.steward.switch import Switch, Switched
from cowfs.system import table
from cowfs.system.channel import Channel, Noted
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch
from cowfs.tree.inode import ROOT
from cowfs.tree.lasting import SWITCHED
from cowfs.tree.segments import delete_held
from cowfs_store import disk
from cowfs_store.store import Store

if TYPE_CHECKING:
    from cowfs.fuse.portable import PortableServer

logger = logging.getLogger("cowfs")
_STUCK_SECONDS, _HELD_SECONDS = 60, 3
_FACTS = "mount"


class _Facts(Struct):
    """What one mount process leaves to the next about the mount itself."""

    temporary: bool
    mount: int = 0
    restarts: int = 0
    pointer: bytes | None = None
    """For the signpost."""
    naming: tuple[str, str] = ("", "")
    """The ticket of the latest named checkpoint, and the head before it."""
    moved_at: float = 0
    """When it last looked for another keeper to move to."""


class Mount(Service):
    def __init__(self, options: Options, link: Link) -> None:
        self.options, self.link = options, link
        self.point = Point(Path(os.fsdecode(options.folder)), options.branch_id)
        self.companion = Companion(link, own=options.in_place)
        kept = link.kept
        portable = not kept and device.is_portable()
        self._portable = import_module("cowfs.fuse.portable") if portable else None
        self.ended = threading.Event()
        """The kernel has closed the connection."""
        self.closed = threading.Event()
        """The branch has been handed back."""
        self.lingering, self._crashed, self._inherited = False, False, bool(kept)
        self._switching = threading.RLock()
        store = Store.open(Path(os.fsdecode(options.store)))
        # Whoever started a mount in the foreground decides what follows its death.
        self._notebook = kept.notebook if kept else -1
        if not (kept or portable or options.foreground):
            self._notebook = os.memfd_create("cowfs-notebook")
            claim(self._notebook)
        super().__init__(LiveBranch(store, options.workspace, options.branch, self._notebook))
        self._nodes = self.branch.files.nodes
        self._earlier = self._nodes.recall(SWITCHED, tuple[str, Switched])
        self._facts = self._nodes.recall(_FACTS, _Facts) or _Facts(options.temporary)
        self.branch.files.read_only = options.read_only
        self.upkeep = Upkeep(self.branch, self._barrier_for_timer)
        self._spawned: WeakSet[Channel] = WeakSet()
        self.sealer = self.branch.sealer = Sealer(link, self.branch)
        self.folder = None
        if options.in_place:
            beneath = kept.beneath if kept else None
            self.folder = Folder(store, options.workspace, None, options.branch, top=beneath)

    @property
    def path(self) -> Path:
        return self.point.path

    def start(self) -> None:
        branch, folder = self.branch, self.folder
        source = table.Source(branch.store.path, branch.workspace, branch.folder.name)
        try:
            branch.files.inode(ROOT)
        except Damaged as error:
            raise Damaged(
                f"The top folder of branch {branch.name!r} is damaged. {error}",
                hint="Run `cowfs fsck --repair`.",
            ) from None
        with self._switching, ExitStack() as undo, disk.explained("mount"):
            if folder and folder.row.phase == "plain":
                folder.refuse_to_hide_uncovered()
            undo.callback(self.closed.set)  # No unmount may hand back what was never taken.
            self.control = Control(branch.folder / SOCKET, self.handle)
            undo.callback(self.control.stop)
            if folder:
                self._facts.pointer = subfolder.pointer(self.path, branch.workspace)
            belongings = self._attach(source.encode(), undo)
            self.point.find_new()
            self._facts.mount = self.point.id
            self._begin_serving()
            self._await_answer()
            if folder and folder.row.phase == "plain":
                folder.hide()  # It reaches beneath the mount through a descriptor.
            if belongings and self._nodes.lasting:
                self.link.keep(belongings)
            undo.pop_all()
        device.widen_readahead(self.point.device)
        self._begin_duties()

    def resume(self, belongings: Belongings, crashes: int) -> bool:
        """Go on where a process that died left off. False if it had taken the mount away."""
        self.point.id, self._crashed = self._facts.mount, bool(crashes)
        if not self.point.follow_move():
            return False
        server = self._serve_directly(belongings)
        died = not server.desk.wake_up()
        self._facts.restarts += died
        if died:
            server.desk.brace()
        server.take_over(fatal=crashes >= 2)
        if outdated := invalidate.left_undone(server):
            invalidate.begin(server, outdated)
        self.control = Control(self.branch.folder / SOCKET, self.handle, belongings.listener)
        with self._switching:  # A rollback that is asked for again must wait for this.
            self._begin_serving()
            self._begin_duties(after_a_death=died)
            if outdated:
                invalidate.finish(server, outdated, self.companion.notify)
        return True

    def spawn(self, function: Callable[[Channel], None]) -> Channel | None:
        if channel := self.link.spawn(function):
            self._spawned.add(channel)
        return channel

    @property
    def may_sleep(self) -> bool:
        """A pusher ends with the process that started it, and a run watches its mount's."""
        watched = self._facts.temporary or any(c.socket.fileno() >= 0 for c in self._spawned)
        return not (watched or self.state().problems)

    def handle(self, request: Request) -> object:
        if self.closed.is_set():
            raise Unmounted
        if not isinstance(request, Inspect):  # While gc waits for `Held`, all seals wait for gc.
            self._require_progress(_HELD_SECONDS if isinstance(request, Held) else _STUCK_SECONDS)
        match request:
            case Unmount(caller):
                return self.unmount(caller)
            case TakeCheckpoint() if self.options.read_only:
                raise Refused(
                    "This is a read-only view of a checkpoint.", hint="`cowfs fork` makes a copy."
                )
            case TakeCheckpoint(label) if label.name and (taken := self._taken_earlier(request)):
                return taken
            case Restart():
                return self._restart(request)
            case Reload():
                self.upkeep.reload()
            case Stay():
                self._facts.temporary = False
                self._note_facts()
        result = super().handle(request)
        self.upkeep.stir()
        if isinstance(request, TakeCheckpoint) and self.branch.uncovered:
            return Noted(result, [*uncovered.shortcomings(self.branch.uncovered, ())])
        return result

    def state(self) -> State:
        state = super().state()
        state.path, state.temporary = bytes(self.path), self._facts.temporary
        state.pid, state.sealer_pid = os.getpid(), self.sealer.pid
        state.helper_pid, state.keeper_pid = self.companion.pid, self.link.keeper or None
        state.restarts, state.crashed = self._facts.restarts, self._crashed
        state.inherited = self._inherited
        state.problems += (self.upkeep.problem,) if self.upkeep.problem else ()
        if loss := self._barrier.loss(forget=False):
            state.problems += (loss.message,)
        state.requests = dict(self.server.requests)
        return state

    def barrier(self, *, saving: bool = True) -> None:
        if isinstance(self.server, Server):
            self.server.make_way()
        self._barrier.wait()
        self.branch.uncovered = uncovered.as_text(self.point.inner.paths())
        if saving and (loss := self._barrier.loss(forget=True)):
            raise loss

    def switch(self, request: Switch) -> Switched:
        with self._switching:
            if self._earlier and self._earlier[0] == request.ticket:
                return self._earlier[1]
            self.barrier()
            return switch_mount(request, self.server, self.companion, self.point)

    def refresh(self, plain: bool) -> list[str]:
        super().refresh(plain)
        delete_held(self.branch.folder)  # They may hold what is being purged.
        if not (plain and self.folder):
            return []
        with self._switching:
            self.folder.refresh_hidden(self.branch)
            notices, self.folder.notices = self.folder.notices, []
        return notices

    def unmount(self, caller: int = 0, *, insist: bool = False) -> list[str]:
        """Detach the mount and hand the branch back. `insist` does not wait for its users."""
        with self.control.alone(), self._switching:
            if self.closed.is_set():
                return []
            self._detach(caller, insist)
            self.link.release()  # If this process dies now, the next command hands the branch back.
            self.upkeep.stop()
            self.control.stop()
            try:
                loss = self._barrier.loss(forget=True)
                return self._hand_back() + ([loss.message] if loss else [])
            finally:
                self.branch.close()
                fcntl.flock(self.options.lock, fcntl.LOCK_UN)  # A stopped keeper has a copy.
                self.link.close()
                self.closed.set()

    def _attach(self, source: str, undo: ExitStack) -> Belongings | None:
        flags = {"allow_other": self.options.allow_other, "read_only": self.options.read_only}
        if self._portable:
            portable: PortableServer = self._portable.PortableServer(self.branch, self.upkeep)
            self.server: Server | PortableServer = portable
            portable.mount(self.path, source, **flags)
            undo.callback(self.point.abandon)
            return None
        unread, lifeline = os.pipe()
        undo.callback(os.close, lifeline)
        fd = device.mount(self.path, source, **flags)
        undo.callback(self.point.abandon)
        try:
            handshake.agree(fd)
            listener, desk = self.control.listener.fileno(), os.memfd_create("cowfs-desk")
            held = self.options.lock, listener, fd, desk, self._notebook, lifeline
            belongings = Belongings(*held, self.folder.top if self.folder else -1)
            self._serve_directly(belongings)
        except (MountFailed, OSError) as error:
            os.close(fd)  # Frees whoever waits on the mount, as the unmount itself might.
            if isinstance(error, OSError):
                raise handshake.unsupported(f"its FUSE device failed ({error.strerror})") from None
            raise
        finally:
            os.close(unread)
        return belongings

    def _serve_directly(self, belongings: Belongings) -> Server:
        self.companion.attach(belongings.device, belongings.lifeline)
        server = Server(belongings.device, Desk(belongings.desk), self.branch, self.upkeep)
        self.companion.introduce = lambda pid: setattr(server.handlers, "own_syncer", pid)
        lazy.start(self.branch.store.elsewhere, server)
        if self.options.in_place:  # Forks seldom need the megabyte.
            server.desk.brace()
        self.server = server
        return server

    def _begin_serving(self) -> None:
        self._note_facts()
        if self._facts.pointer:
            with self.branch.lock:
                signpost.put_up(self.branch.files, self._facts.pointer, lambda: self.path)
        self._barrier = Barrier(self.server, self._flush)
        threading.Thread(target=self._serve, daemon=True).start()

    def _begin_duties(self, *, after_a_death: bool = False) -> None:
        self.upkeep.start(after_a_death=after_a_death)
        self.control.start()
        duties.start(self)

    def _note_facts(self) -> None:
        with self.branch.lock:
            self._nodes.note(_FACTS, self._facts)

    def _require_progress(self, seconds: int) -> None:
        if not self.branch.lock.acquire(timeout=seconds):
            raise Busy(
                f"The mount process, {os.getpid()}, has served no program for {seconds} seconds.",
                hint=f"Try again, or end it with `kill -KILL {os.getpid()}`, which loses nothing.",
            )
        self.branch.lock.release()

    def _taken_earlier(self, request: TakeCheckpoint) -> Checkpoint | None:
        """Taking a checkpoint twice does no harm, but its name can be given only once."""
        head, (ticket, before) = self.branch.head, self._facts.naming
        if ticket == request.ticket and head.id != before and head.name == request.label.name:
            self.branch.seal()  # That claims the name, if it is still to do.
            return head
        self._facts.naming = request.ticket, head.id
        self._note_facts()
        return None

    def _restart(self, request: Restart) -> State:
        if self.link.parent == request.keeper or self._facts.moved_at > request.since:
            return self.state()
        if not (self.link.kept and self.link.may_move and request.view == keepers.view()):
            raise Refused(
                f"The mount at {quoted(self.path)} cannot be restarted. It runs in the foreground, "
                "on fusepy, from inside the workspace, as another user or in another container.",
                hint="Unmount it, and mount it again.",
            )
        with self._switching:
            with suppress(Error):  # Then the next process has little to read.
                self.branch.seal()
            now = monotonic()
            self.link.move(Path(os.fsdecode(request.address)))
            logger.info("Making way for the installed version.")
            if isinstance(self.server, Server):
                self.server.desk.brace()
            try:
                if self.branch.lock.acquire(timeout=_STUCK_SECONDS):
                    self._facts.moved_at = now
                    self._nodes.note(_FACTS, self._facts)
            finally:
                os._exit(0)

    def _await_answer(self) -> None:
        """Prove that a program's call comes through."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()

        def call() -> None:
            try:
                self._flush([], False)
                outcome.put(None)
            except Exception as error:
                outcome.put(error)

        threading.Thread(target=call, daemon=True).start()
        try:
            error = outcome.get(timeout=handshake.PATIENCE)
        except Empty:
            raise handshake.unsupported("the new mount did not answer") from None
        if error:
            raise MountFailed(f"The new mount does not work. {error}", hint="Run `cowfs doctor`.")

    def _flush(self, files: list[File], start: bool) -> None:
        try:
            self.companion.flush(self.path, self.point.device, files, start=start)
        except Error:
            self.point.follow_move()
            self.companion.flush(self.path, self.point.device, files, start=start)

    def _barrier_for_timer(self) -> None:
        """Nobody hears the timer, so a loss is kept for the next command."""
        self.barrier(saving=False)
        if loss := self._barrier.loss(forget=False):
            logger.error("%s", loss.message)

    def _serve(self) -> None:
        try:
            self.server.serve()
        except BaseException:
            logger.exception("The request loop failed. The log has every write that returned.")
            os._exit(1)
        self.ended.set()
        with suppress(Error):
            for notice in self.unmount():  # Someone used umount.
                logger.warning("%s", notice)

    def _detach(self, caller: int, insist: bool) -> None:
        if not self.point.follow_move():
            return
        if self.ended.is_set():
            device.unmount(self.path, dead=True)
        elif not self.point.unmount(caller, insist=insist):
            with suppress(Error):
                self._barrier.wait()
            self.lingering = True
            device.unmount(self.path, lazy=True)

    def _hand_back(self) -> list[str]:
        branch = self.branch
        with branch.lock:
            branch.files.read_only, branch.uncovered = True, ()
        branch.autosave("unmount")
        branch.seal(compact=True)
        if self.folder is None:
            return []
        self.folder.reveal(branch)
        return self.folder.notices
