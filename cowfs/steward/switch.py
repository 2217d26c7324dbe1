"""Replace a branch's whole tree. Rollback, restore, revert and merge all end here.

The saved checkpoint, the new head and the journal's verdict are one catalogue transaction:
after a crash the branch has its old files or its new ones, and the old ones are never lost.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field, structs

from cowfs import rows as tables
from cowfs.effects import guard
from cowfs.errors import Busy, Damaged, Error, Refused
from cowfs.git import amending, layout, states
from cowfs.history import news, services
from cowfs.history.branches import close_group, is_view, kept
from cowfs.history.diff import Delta, real_deltas
from cowfs.history.merge.units import presumed_top
from cowfs.history.restore import carry
from cowfs.history.soundness import departing, require_readable
from cowfs.history.uncovered import left_alone, spare
from cowfs.rows import MAIN, Checkpoint, Label
from cowfs.tree.branch import LiveBranch
from cowfs.tree.editor import Editor
from cowfs.tree.lasting import stamp_of
from cowfs.tree.nodes import Stamp
from cowfs.tree.sealed import SealedTree
from cowfs.tree.transition import Transition
from cowfs_store.catalogue import Rows
from cowfs_store.chunks import Digest


class Return(Struct, frozen=True, tag=True):
    """Go back to a checkpoint, exactly."""

    checkpoint: str
    touch: bool = False
    """Except that the files which change get the present time."""
    root: Digest = b""
    """A tree to stand in for the checkpoint's, which differs from it only in git's files."""


class Advance(Struct, frozen=True, tag=True):
    """Make a new checkpoint of `root`, which the caller derived from the live tree `based_on`.

    The caller stays inside `Objects.writing` until the switch returns.
    """

    root: Digest
    based_on: Digest
    label: Label
    other_parents: tuple[str, ...] = ()
    overwrite: bool = False
    """Whether to go on if the same paths were written since `based_on`. They are saved."""
    uncovered: tuple[str, ...] = ()
    """What the checkpoints that `root` was derived from do not cover."""
    always: bool = False
    """Whether to make the checkpoint even if no file changes."""


class Switch(Struct, frozen=True, tag=True):
    to: Return | Advance
    edit: guard.Edit
    ticket: str = field(default_factory=tables.new_id)
    """By this, the next mount process knows a request that has been carried out."""
    present: services.Present = field(default_factory=services.Present)


class Switched(Struct, frozen=True):
    saved: Checkpoint
    head: Checkpoint
    verdict: guard.Verdict
    stale: tuple[tuple[int, str], ...] = ()
    """Processes that hold a replaced file: id and command."""
    closed: tuple[Checkpoint, ...] = ()
    """The last files of the rivals that a pick closed."""
    writers: tuple[int, ...] = ()
    """Those of `stale` that hold one for writing."""
    root: Digest = b""
    """The files now. They differ from the head's where something was left alone."""
    uncovered: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()
    """Paths of a plain folder that could not be changed. `root` has them as they are."""


def switch(
    branch: LiveBranch,
    request: Switch,
    prepare: Callable[[Transition], None] | None = None,
    announce: Callable[[Switched, Transition, Stamp | None], None] | None = None,
) -> tuple[Switched, Transition]:
    """Call while the branch is paused. `prepare` sees the transition while objects are synced.

    `announce` sees the outcome just before the commit, with what will prove that it happened.
    """
    if is_view(branch.name):
        raise Refused("This is a read-only view of a checkpoint.", "`cowfs fork` makes a copy.")
    store, old = branch.store, branch.folded()
    new = _destination(branch, old, request.to)
    with store.catalogue.reading(branch.workspace) as rows:
        past = uncovered_in_source(rows, branch.name, request.to)
    left = left_alone([*branch.uncovered, *past], old, new)
    new = spare(old, new, branch.files.layer.next_inode, branch.uncovered, past)
    with store.objects.flushing():
        transition = _transition(branch, old, new, request)
        amended, notices = _amended(branch, transition, request)
        if prepare and amended is new:
            prepare(transition)
    if amended is not new:
        new = amended
        with store.objects.flushing():
            transition = _transition(branch, old, new, request)
            if prepare:
                prepare(transition)
    outside = states.look(branch) or states.look(branch, layout.reader(new))
    next_inode = max(branch.files.layer.next_inode, new.next_inode())
    with store.publishing(branch.workspace) as rows:
        row = before = tables.get_branch(rows, branch.name)
        saved = tables.get_checkpoint(rows, row.head)
        edit = request.edit
        action = request.to.label.kind if isinstance(request.to, Advance) else edit.action
        if (
            (saved.root != old.root.hex() and not _is_repeat(request.to, saved, old, new))
            or (outside and not outside.is_that_of(saved.id))
            or not request.present.is_held_by(saved.services)
            or (edit.action != "restore" and guard.acted_since(rows, branch.name, saved))
        ):
            held = request.present.states
            label = Label(kind="saved", message=f"saved before {action}", services=held)
            saved = tables.new_checkpoint(
                label, branch.name, (saved,), old.root, branch.uncovered, branch.unsettled
            )
            tables.add_checkpoint(rows, saved)
        head = _new_head(rows, request.to, saved, branch, new)
        verdict = guard.admit(rows, branch.name, edit, saved, head)
        services.commit(rows, row.id, request.present.replacing)
        news.record(rows, branch.name, action, saved, head, [e.key for e in verdict.effects])
        if outside:
            outside.note(saved.id)
            if isinstance(request.to, Advance):
                outside.note(head.id)
        if head.id != saved.id:  # Or a repeated rollback would lose the way forward.
            row = structs.replace(row, saved=saved.id)
        row = structs.replace(
            row, head=head.id, root=new.root, sealed=branch.log.position, next_inode=next_inode
        )
        rows.put(tables.BRANCH, branch.name, row)
        closed = (
            close_group(rows, edit.subject or "", edit.closing) if edit.action == "pick" else ()
        )
        done = Switched(saved, head, verdict, closed=closed, root=new.root, uncovered=left)
        done = structs.replace(done, notices=tuple(notices))
        if announce:
            announce(done, transition, None if row == before else stamp_of(row))
    transition.apply()
    branch.install(row, head, new)
    return done, transition


def uncovered_in_source(rows: Rows, branch: str, to: Return | Advance) -> tuple[str, ...]:
    if not tables.find_folder(rows, branch):  # It never had more of them than the checkpoint holds.
        return ()
    return kept(rows, to.checkpoint).uncovered if isinstance(to, Return) else to.uncovered


def _transition(branch: LiveBranch, old: SealedTree, new: SealedTree, asked: Switch) -> Transition:
    nodes, force, transition = branch.files.nodes, asked.edit.force, None
    with suppress(Damaged):
        transition = Transition(nodes, old, new)
    if isinstance(asked.to, Return) and not force:
        require_readable(old, new, asked.to.checkpoint, transition.arrivals if transition else None)
    return transition or Transition(nodes, departing(old, new, force=force), new)


def _amended(
    branch: LiveBranch, transition: Transition, asked: Switch
) -> tuple[SealedTree, list[str]]:
    with branch.store.catalogue.reading(branch.workspace) as rows:
        place = amending.Place((tables.get_workspace(rows).folder,))
        if branch.name != MAIN:
            row = tables.get_branch(rows, branch.name)
            base = bytes.fromhex(tables.get_checkpoint(rows, row.base or row.head).root)
            tops = (*place.tops, Path(os.fsdecode(row.path))) if row.path else place.tops
            place = amending.Place(tops, SealedTree(branch.store.forest, base) if base else None)
    old, new, floor = transition.old, transition.new, branch.files.layer.next_inode
    back = asked.edit.action in ("rollback", "restore")
    try:
        return amending.amend(old, new, transition.changed, floor, place, back=back)
    except Damaged:  # It must not stand in the way of a rollback that mends it.
        return new, []
    except Error as error:
        return new, [f"What other git worktrees had here is only in @saved. {error}"]


def _is_repeat(to: Return | Advance, head: Checkpoint, old: SealedTree, new: SealedTree) -> bool:
    """Whether the files differ from the head only as an earlier, amended return left them."""
    again = isinstance(to, Return) and to.checkpoint == head.id and new.root.hex() != head.root
    return again and not any(real_deltas(old, new))


def _destination(branch: LiveBranch, now: SealedTree, to: Return | Advance) -> SealedTree:
    forest = branch.store.forest
    if isinstance(to, Return):
        with branch.store.catalogue.reading(branch.workspace) as rows:
            root = bytes.fromhex(kept(rows, to.checkpoint).root)
        then = SealedTree(forest, to.root or root)
        return _touched(now, then) if to.touch else then
    wanted, start = SealedTree(forest, to.root), SealedTree(forest, to.based_on)
    if now.root == start.root:
        return wanted
    # Programs kept writing while the caller worked: lay its changes over theirs.
    ours = list(real_deltas(start, wanted))
    if not to.overwrite:
        _require_apart(ours, real_deltas(start, now))
    return carry(now, wanted, ours, branch.files.layer.next_inode)


def _touched(now: SealedTree, then: SealedTree) -> SealedTree:
    editor = Editor(then)
    for path, _, inode in real_deltas(now, then):
        editor.relieve()
        for changed in inode, then.at(path.rpartition(b"/")[0]):
            if changed:
                editor.touch(changed.ino)
    return editor.finish()


def _require_apart(*sides: Iterable[Delta]) -> None:
    """A repository, or a database with its log, counts as one path: a mixture is corrupt."""
    ours, theirs = ({presumed_top(delta.path) for delta in side} for side in sides)
    for paths, others in (ours, theirs), (theirs, ours):
        for path in paths:
            while path and path not in others:
                path = path.rpartition(b"/")[0]
            if path:
                raise Busy(
                    "Other programs were writing the same files. Nothing has changed.",
                    hint="Try again when they have finished.",
                )


def _new_head(
    rows: Rows, to: Return | Advance, saved: Checkpoint, branch: LiveBranch, tree: SealedTree
) -> Checkpoint:
    if isinstance(to, Return):
        return kept(rows, to.checkpoint)
    if tree.root.hex() == saved.root and not (to.other_parents or to.always):
        return saved
    others = [tables.get_checkpoint(rows, parent) for parent in to.other_parents]
    head = tables.new_checkpoint(
        to.label, branch.name, (saved, *others), tree.root, branch.uncovered, branch.unsettled
    )
    tables.add_checkpoint(rows, head)
    return head
