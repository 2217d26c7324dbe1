"""Join another clone's checkpoints and branches to ours. Checkpoints keep their ids and parents."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from msgspec import structs

from cowfs import blobs
from cowfs import rows as tables
from cowfs.effects import trail
from cowfs.errors import Invalid
from cowfs.history import notes, refs
from cowfs.history.branches import ENDED
from cowfs.history.turns import TURN
from cowfs.replica import carried
from cowfs.replica.pulled import TRACKED, Arrival, PulledBranch, Tracked
from cowfs.replica.theirs import Theirs
from cowfs.rows import MAIN, BranchRow, Checkpoint
from cowfs_store.catalogue import Rows
from cowfs_store.chunks import Digest


@dataclass
class News:
    """What another clone has and we lack."""

    checkpoints: list[Checkpoint]
    """Oldest first. They include those that gc dropped here and that their work starts from."""
    branches: list[BranchRow]
    notes: list[notes.Note]
    shared: dict[Digest, Digest]
    """From their root to ours, for the checkpoints that we both have and that they build on."""

    def referents(self) -> carried.Referents:
        alive = [one for one in self.checkpoints if not one.dropped]
        roots = [*(bytes.fromhex(one.root) for one in alive), *(b.root for b in self.branches)]
        roots += [bytes.fromhex(at) for one in alive for at in one.services.values()]
        addresses = [*(one.state for one in alive), *(note.output for note in self.notes)]
        return carried.Referents(
            dict.fromkeys(root for root in roots if root not in self.shared),
            {bytes.fromhex(address) for address in addresses if address},
        )


def news(rows: Rows, theirs: Theirs, up_to: str | None) -> News:
    """With `up_to`, only that checkpoint and its ancestors."""
    offered = theirs.ancestry(up_to) if up_to else theirs.checkpoints
    ours = {one: rows.get(tables.CHECKPOINT, one) for one in offered}
    branches = [] if up_to else [b for b in theirs.branches.values() if _is_news(rows, theirs, b)]
    wanted = {one for one, have in ours.items() if have is None}
    footing = {parent for one in wanted for parent in theirs.checkpoints[one].parents}
    footing.update(filter(None, (up_to, *(one for b in branches for one in (b.head, b.base)))))
    shared = {}
    for one in footing:
        if (have := ours.get(one)) and not (their := theirs.checkpoints[one]).dropped:
            if have.dropped:
                wanted.add(one)
            else:
                shared[bytes.fromhex(their.root)] = bytes.fromhex(have.root)
    # What they say later of their own checkpoints counts. What they say of ours does not.
    lines = {row.name for row in rows.values(TRACKED, theirs.shelf.namespace)}
    said = [
        note
        for one, have in ours.items()
        if not theirs.checkpoints[one].dropped
        if one in wanted or (have and have.branch in lines and not have.dropped)
        for note in theirs.notes.get(one, ())
        if note.time not in {known.time for known in rows.values(notes.NOTE, f"{one}/")}
    ]
    arriving = sorted((theirs.checkpoints[one] for one in wanted), key=lambda one: one.time)
    return News(arriving, branches, said, shared)


def tracked(rows: Rows, theirs: Theirs, name: str) -> Tracked | None:
    return rows.get(TRACKED, f"{theirs.shelf.namespace}/{name}")


def _is_news(rows: Rows, theirs: Theirs, branch: BranchRow) -> bool:
    if last := tracked(rows, theirs, branch.name):
        return (last.head, last.root) != (branch.head, branch.root)
    if (copy := theirs.pulled.get(branch.name)) and copy.files == branch.root:
        return False  # They have only pulled it, and its own shelf has it.
    namesake = rows.get(tables.BRANCH, branch.name)
    if not (namesake or rows.get(ENDED, branch.name)):
        return True
    # A clone starts with all our branches, and has most of them still as it got them.
    unchanged = theirs.checkpoints[branch.head].root, namesake.root.hex() if namesake else ""
    return rows.get(tables.CHECKPOINT, branch.head) is None or branch.root.hex() not in unchanged


class Graft:
    """Lives for one transaction. `roots` gives our root for each of theirs that differs."""

    def __init__(
        self, rows: Rows, theirs: Theirs, replica: str, roots: Mapping[Digest, Digest]
    ) -> None:
        self._rows, self._theirs, self._replica, self._roots = rows, theirs, replica, roots
        self._reserved = {row.name for row in rows.values(TRACKED)}
        self._names: dict[str, str] = {}

    def add(self, found: News, idle: Container[str]) -> list[PulledBranch]:
        """`idle` are the ids of the branches here that may be moved."""
        rows = self._rows
        for branch in found.branches:  # Branches have the first choice of names.
            self._line(branch.name)
        for checkpoint in found.checkpoints:
            self._add_checkpoint(checkpoint)
        for note in found.notes:
            notes.put(rows, note)
            if note.output:
                blobs.keep(rows, bytes.fromhex(note.output), "test output")
        runs = {one.run for one in found.checkpoints if one.run and not one.dropped}
        for key, turn in self._theirs.turns.items():
            if turn.run in runs and key.startswith(f"{turn.run}\0") and not rows.get(TURN, key):
                rows.put(TURN, key, turn)
        return [self._add_branch(branch, idle) for branch in found.branches]

    def _add_checkpoint(self, their: Checkpoint) -> None:
        rows = self._rows
        root = self._root(bytes.fromhex(their.root)).hex()
        if have := rows.get(tables.CHECKPOINT, their.id):
            if have.dropped and not their.dropped:
                revived = structs.replace(have, dropped=False, root=root, state=their.state)
                revived = structs.replace(revived, services=their.services)
                tables.put_checkpoint(rows, revived)
            return
        name = self._free_name(their.name) if their.name and not their.dropped else None
        # Under our own branch's name it would pass for a state that our files have had.
        ours = structs.replace(
            their, branch=self._line(their.branch), name=name, root=root, pinned=False
        )
        if their.dropped:
            ours = structs.replace(ours, root="", state=None, services={})
        tables.add_checkpoint(rows, ours)
        if ours.parents:
            self._follow(ours.branch, tables.get_checkpoint(rows, ours.parents[0]), ours)

    def _add_branch(self, their: BranchRow, idle: Container[str]) -> PulledBranch:
        rows, name = self._rows, self._line(their.name)
        last, old = tracked(rows, self._theirs, their.name), rows.get(tables.BRANCH, name)
        tip, files = self._tip(their, name, last), self._root(their.root)
        change: Arrival = "updated" if old else "new"
        if old and not (last and old.id in idle and old.root == last.files):
            change, files = "kept", last.files if last else b""
        else:
            floor = (old or tables.get_branch(rows, MAIN)).next_inode
            moved = structs.replace(
                old or self._new_row(their, name, tip),
                head=tip.id,
                root=files,
                next_inode=max(their.next_inode, floor),
            )
            rows.put(tables.BRANCH, name, moved)
            self._follow(name, tip, tip)
        # One that is only in use is tried again by the next pull.
        if not (change == "kept" and old and old.root == files):
            now = Tracked(name=name, head=their.head, root=their.root, tip=tip.id, files=files)
            rows.put(TRACKED, f"{self._theirs.shelf.namespace}/{their.name}", now)
        return PulledBranch(
            name=name, head=tip.id, clone=self._theirs.shelf.namespace, change=change
        )

    def _new_row(self, their: BranchRow, name: str, tip: Checkpoint) -> BranchRow:
        """With the same parent and group, it can be picked from among the same rivals."""
        parent = their.parent or MAIN
        if not self._rows.get(tables.BRANCH, parent):
            known = tracked(self._rows, self._theirs, parent)
            parent = self._names.get(parent) or (known.name if known else MAIN)
        return BranchRow(
            name=name,
            id=tables.new_id(),
            head=tip.id,
            root=b"",
            base=their.base or self._parting(tip),
            parent=MAIN if parent == name else parent,
            group=their.group,
        )

    def _parting(self, tip: Checkpoint) -> str | None:
        """Where their main left our history."""
        line = refs.lineage(self._rows, tip.id)
        return next((one.id for one in line if one.branch != self._line(MAIN)), None)

    def _tip(self, their: BranchRow, name: str, last: Tracked | None) -> Checkpoint:
        """Changes that they pushed without a checkpoint get one, so that a REF reaches them."""
        rows, files = self._rows, self._root(their.root)
        head = tables.get_checkpoint(rows, their.head)
        if not head.dropped and self._theirs.checkpoints[head.id].root == their.root.hex():
            return head
        if last and last.head == their.head:
            head = tables.get_checkpoint(rows, last.tip)
        for _, made in rows.items(tables.TIMELINE, reverse=True):  # By a pull that had to wait.
            if (one := tables.get_checkpoint(rows, made)).time <= head.time:
                break
            if (one.branch, one.parents, one.root) == (name, (head.id,), files.hex()):
                return one
        label = tables.Label(kind="pulled", message="changes that were pushed without a checkpoint")
        tip = tables.new_checkpoint(label, name, (head,), files)
        tables.add_checkpoint(rows, tip)
        self._follow(name, head, tip)
        return tip

    def _follow(self, line: str, source: Checkpoint, at: Checkpoint) -> None:
        """Their files have seen those of our effects that the checkpoint they began from had."""
        if (entry := trail.at(self._rows, source)) != trail.end(self._rows, line, at.time).entry:
            trail.move(self._rows, line, entry, at.time)

    def _root(self, root: Digest) -> Digest:
        return self._roots.get(root, root)

    def _line(self, branch: str) -> str:
        if branch not in self._names:
            last = tracked(self._rows, self._theirs, branch)
            self._names[branch] = last.name if last else self._free_name(branch)
        return self._names[branch]

    def _free_name(self, theirs: str) -> str:
        """`origin/try-1`, or with the clone's id in the middle if another clone has that."""
        clone = f"{self._replica.encode()[:64].decode(errors='ignore')}/"
        clone += self._theirs.shelf.namespace[:8]
        wishes = iter((f"{self._replica}/{theirs}", f"{clone}/{theirs}"))
        spares = (f"{clone}/{number}" for number in count(1))
        while not self._is_free(name := next(wishes, None) or next(spares)):
            pass
        self._reserved.add(name)
        return name

    def _is_free(self, name: str) -> bool:
        with suppress(Invalid):
            refs.check_name(name)
            used = self._rows.get(tables.NAME, name) or self._rows.get(tables.BRANCH, name)
            return not used and name not in self._reserved
        return False
