"""A branch that this process owns: its log, its live tree, and their way into the store.

Locks are taken in this order: the store's gc lock, `_sealing`, `_naming`, `lock`. Whoever
holds `lock` and wants the catalogue's writer, or the reverse, holds `_naming` first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cowfs import rows as tables
from cowfs.errors import Damaged, Error
from cowfs.rows import BranchRow, Checkpoint, Label
from cowfs.tree.filesystem import Filesystem
from cowfs.tree.fold import fold
from cowfs.tree.lasting import LastingNodes, stamp_of
from cowfs.tree.layer import Layer
from cowfs.tree.log import Log
from cowfs.tree.nodes import Nodes
from cowfs.tree.records import Mark, Scratch
from cowfs.tree.seal import seal
from cowfs.tree.sealed import SealedTree
from cowfs.tree.segments import delete_held, open_held
from cowfs_store import disk
from cowfs_store.chunks import Digest
from cowfs_store.reserve import WORKING_ROOM
from cowfs_store.store import Store

_SMALL_BYTES, _SMALL_CHANGES = 1 << 20, 200
_KEPT_SEGMENT = 1 << 20  # Starting a segment costs the next checkpoint a second sync.
_COST_OF_A_CHANGE = 512  # In tree nodes and the index, beyond its record.
_ROOM_FOR_RECORDS = 256 << 10
_UNSAVED = "unsaved"


class LiveBranch:
    """The caller holds the branch's lock file. Opening replays the unsealed log."""

    def __init__(self, store: Store, workspace: str, name: str, notebook: int = -1) -> None:
        """With `notebook`, memory that outlives this process, so do the kernel's nodes."""
        self.store, self.workspace, self.name = store, workspace, name
        self.lock = threading.RLock()
        """Held around every use of `files`."""
        self.sealer: Callable[[int, bool], bool] | None = None
        """Seals up to a position in another process, urgently or not. False if it has none."""
        self.uncovered: tuple[str, ...] = ()
        """What the scan of the plain folder had to leave out."""
        self.unsettled: tuple[str, ...] = ()
        """What never rested while the scan read it."""
        self.autosaved: Callable[[Checkpoint], None] = lambda checkpoint: None
        self._sealing = threading.RLock()
        self._naming = threading.RLock()
        with store.catalogue.reading(workspace) as rows:
            row = tables.get_branch(rows, name)
            self.head = tables.get_checkpoint(rows, row.head)
        self.folder = tables.branch_folder(store, row)
        self.base = SealedTree(store.forest, row.root)
        self.sealed = row.sealed
        self.last_mark = 0
        """Where the newest checkpoint in the log ends."""
        self._interrupted = False  # A seal failed, and left its layer beneath the live one.
        self._changes_at_seal = 0
        self._changes_at_head = 0 if row.root.hex() == self.head.root else -1
        self._changes_at_save = 0
        with disk.explained("recover the branch's log"):
            store.reserve.make_room()
            disk.make_folder(self.folder)
            self.log = Log(self.folder, row.sealed)
            nodes = Nodes(self.base) if notebook < 0 else LastingNodes(self.base, notebook)
            self.files = Filesystem(self.base, row.next_inode, self.log, nodes)
            self.log.make_room = self._spend_reserve
            for record, payload, end in self.log.recover():
                if isinstance(record, Mark):
                    self._marked(record.checkpoint, end)
                elif not isinstance(record, Scratch):
                    self.files.layer.apply(record, payload)
                    self.files.changes += 1
            if isinstance(nodes, LastingNodes):
                found = {part.start: part for part in open_held(self.folder) + self.log.segments}
                nodes.resume(self.files.layer, stamp_of(row), found)
                if nodes.recall(_UNSAVED, bool) and not self.last_mark:
                    self._changes_at_save = -1
            else:
                delete_held(self.folder)

    @property
    def unsaved(self) -> bool:
        """Whether there are changes that no checkpoint holds, not even an automatic one."""
        return self.files.changes != self._changes_at_save

    @property
    def unsealed_changes(self) -> int:
        return self.files.changes - self._changes_at_seal

    @property
    def room_to_seal(self) -> int:
        """About how much disk the next seal takes, before it can delete the log."""
        return self.log.position - self.sealed + self.unsealed_changes * _COST_OF_A_CHANGE

    def checkpoint(self, label: Label, *, only_if_changed: bool = False) -> Checkpoint:
        """One append and one sync. It walks nothing and hashes nothing."""
        reserve = self.store.reserve
        if reserve.free() + reserve.held() < self.room_to_seal + WORKING_ROOM:
            # A checkpoint that cannot be sealed would keep its log even if the files are deleted.
            self.seal()
        if not label.name:
            return self._append_mark(label, only_if_changed)
        with self._naming, self.store.catalogue.writing(self.workspace) as rows:
            if rows.get(tables.NAME, label.name) or rows.get(tables.BRANCH, label.name):
                raise Error(
                    f"The name {label.name!r} is already used.",
                    hint="Choose another; `cowfs log` shows the names in use.",
                )
            checkpoint = self._append_mark(label, False)
            rows.put(tables.NAME, label.name, checkpoint.id)
        return checkpoint

    def autosave(self, message: str = "") -> None:
        if self.unsaved:
            self.autosaved(self.checkpoint(Label(kind="auto", message=message)))

    def seal(self, *, background: bool = False, compact: bool = False) -> None:
        """Bring all that the log holds now into the store. `compact` leaves no log behind.

        `background` says that nobody waits for it.
        """
        with self._sealing, disk.explained("seal the branch's log"):
            with self.lock:
                self.log.roll(0 if compact else _KEPT_SEGMENT)
                self.files.nodes.note(_UNSAVED, self.unsaved or None)  # The log will not tell.
                end, changes, again = self.log.position, self.files.changes, self._interrupted
                if end > self.sealed and not again:
                    self.files.layer = Layer(self.files.layer, self.files.layer.next_inode)
            if end > self.sealed:
                # A second attempt goes to the new end: deleting a file may have made it fit.
                self._interrupted = True
                self._rebase(self._seal_until(end, changes, background), end, changes, again)
                self._interrupted = False
            self._drop_sealed_log(compact=compact)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop all requests, once little is left to seal."""
        self.store.reserve.make_room()
        with self.store.objects.writing(), self._sealing:
            if not self._is_small(self.log.position, self.files.changes):
                self.seal()  # Requests go on during most of the work.
            with self._naming, self.lock:
                self.log.roll(_KEPT_SEGMENT)
                yield
                with suppress(OSError):  # What the block has committed must not seem to fail.
                    self._drop_sealed_log()

    def folded(self) -> SealedTree:
        """The live tree, to one who has paused the branch in order to `install` another.

        A few changes are only folded. The caller's commit then seals them too, and saves the syncs
        of a separate one; if it commits nothing, they are still in the log.
        """
        log, live = self.log, self.files.layer
        if (
            self.last_mark <= self.sealed < log.position
            and self._is_small(log.position, self.files.changes)
            and not (self._interrupted or log.failure)
            and log.synced  # Its first sync is what makes the branch's folder durable.
        ):
            self._make_room_to_seal()
            return fold(self._replayed(Layer(self.base, live.first_inode), self.sealed))
        self.seal()
        return self.base

    def install(self, row: BranchRow, head: Checkpoint, tree: SealedTree) -> None:
        """Show another tree. Call while paused, once `row` is committed. It cannot fail."""
        self.base, self.head = tree, head
        self.sealed, self._changes_at_seal = row.sealed, self.files.changes
        self.files.layer = Layer(tree, row.next_inode)
        self.files.reader.release()
        self.files.nodes.note(_UNSAVED, None)
        self._changes_at_save = self.files.changes
        self._changes_at_head = self.files.changes if tree.root.hex() == head.root else -1

    def note_outside_edits(self) -> None:
        """The installed tree came from the plain folder, and no checkpoint holds it yet."""
        self._changes_at_save = -1

    def reload_head(self) -> None:
        """After a purge, the head may have lost files that the live tree still has."""
        with self.lock, self.store.catalogue.reading(self.workspace) as rows:
            head = rows.get(tables.CHECKPOINT, self.head.id)
            if head and head.root != self.base.root.hex():
                self._changes_at_head = -1
            self.head = head or self.head

    def held(self) -> tuple[list[Digest], list[Digest]]:
        """The roots and the chunks that this process may still read, which gc must keep."""
        with self.lock:
            return [self.base.root], list(set(self.files.nodes.held_chunks()))

    def close(self) -> None:
        with self._sealing, self.lock:
            self.log.close()
            with suppress(OSError):
                delete_held(self.folder)

    def _append_mark(self, label: Label, only_if_changed: bool) -> Checkpoint:
        with disk.explained("make the checkpoint durable"):
            with self.lock:
                checkpoint, scanned = self.head, self.name == tables.MAIN or self.uncovered
                if (
                    not only_if_changed
                    or self.files.changes != self._changes_at_head
                    or (self.head.unsettled and not self.unsettled)
                    or (scanned and self.uncovered != self.head.uncovered)
                ):
                    checkpoint = tables.new_checkpoint(
                        label, self.name, (self.head,), b"", self.uncovered, self.unsettled
                    )
                    self.log.append(Mark(checkpoint))
                    self._marked(checkpoint, self.log.position)
            self.log.sync()  # The commit point.
        return checkpoint

    def _marked(self, checkpoint: Checkpoint, end: int) -> None:
        self.last_mark = end
        self._changes_at_save = self.files.changes
        if checkpoint.moves_head:
            self.head, self._changes_at_head = checkpoint, self.files.changes

    def _is_small(self, position: int, changes: int) -> bool:
        return (
            position - self.sealed < _SMALL_BYTES
            and changes - self._changes_at_seal < _SMALL_CHANGES
        )

    def _spend_reserve(self) -> bool:
        self.files.admitted = 0  # What this frees is not for new data.
        return self.store.reserve.spend(_ROOM_FOR_RECORDS)

    def _drop_sealed_log(self, *, compact: bool = False) -> None:
        with self.lock:
            spent = self.log.take_sealed(self.sealed)
            self.files.admitted = 0  # The room has changed.
            self.files.reader.release()
            wanted = self.files.nodes.lasting and bool(self.files.nodes.orphans.writes)
        for segment in spent:
            if wanted:  # It goes as soon as no orphan has data in it, which is mostly at once.
                segment.hold()
            else:
                disk.remove(segment.path)
        if spent or compact:  # Last, since on a full disk it may need the room that they had.
            with self.lock:
                self.log.delete_buffer()

    def _make_room_to_seal(self) -> None:
        reserve, wanted = self.store.reserve, self.room_to_seal + WORKING_ROOM
        # A seal that looks too large is still tried, but may not use up the way out.
        reserve.make_room(wanted if reserve.free() + reserve.held() >= wanted else WORKING_ROOM)

    def _seal_until(self, end: int, changes: int, background: bool) -> SealedTree:
        self.log.publish(end)
        self._make_room_to_seal()
        # Someone who waits for a little work is served sooner here than by another process.
        here = not background and self._is_small(end, changes)
        try:
            if here or not (self.sealer and self.sealer(end, not background)):
                seal(self.store, self.workspace, self.name, end)
        except Exception:
            self.log.sync()  # If the log's own disk has failed, no later seal may cover that up.
            raise
        self.log.note_sealed(end)
        with self.store.catalogue.reading(self.workspace) as rows:
            return SealedTree(self.store.forest, tables.get_branch(rows, self.name).root)

    def _rebase(self, base: SealedTree, end: int, changes: int, replay: bool) -> None:
        with self.lock:
            retired = self.files.layer, self.files.layer.below  # Freed after the lock is let go.
            if replay:  # No layer was begun at this position.
                with self.store.catalogue.reading(self.workspace) as rows:
                    next_inode = tables.get_branch(rows, self.name).next_inode
                self.files.layer = self._replayed(Layer(base, next_inode), end)
            self.base = self.files.layer.below = base
            self.sealed, self._changes_at_seal = end, changes
        del retired

    def _replayed(self, layer: Layer, position: int) -> Layer:
        for record, payload, end in self.log.entries(position):
            layer.apply(record, payload)
            position = end
        if position != self.log.position:
            raise Damaged(f"The log in {self.folder} is damaged at position {position}.")
        return layer
