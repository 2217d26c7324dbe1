"""Taking back whole turns, and bringing them back.

Both only add to history. An undo's checkpoint names the turns that it took back, and a redo's
names its undo, so the line that leads to `@` says what is in force, whatever was rolled back.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from msgspec import Struct

from cowfs import rows as tables
from cowfs.client.branch import Branch, Ref
from cowfs.edits.merging import cache_matcher, conflict_paths, policy_for, require_settled, warn
from cowfs.edits.restoring import Outcome, advance_to
from cowfs.effects import guard
from cowfs.enrolment import gate
from cowfs.errors import Invalid, NotFound
from cowfs.history import refs, turns
from cowfs.history.diff import real_deltas
from cowfs.history.merge.files import Policy
from cowfs.history.merge.trees import Merge
from cowfs.history.merge.units import Units, differs
from cowfs.history.merge.versions import Resolution, Version
from cowfs.history.turns import Turn
from cowfs.rows import Checkpoint, Label
from cowfs.settings import paths as path_classes
from cowfs.steward.service import State
from cowfs.steward.switch import Advance
from cowfs.tree.sealed import SealedTree
from cowfs_store.catalogue import Rows

__all__ = ["TurnSteps", "Undone"]

_STEPS = "step", "run"
_UNDOES, _REDOES = "undoes", "redoes"


class TurnSteps(Struct, frozen=True):
    """A turn with its steps, newest first, or else one step that belongs to no turn."""

    turn: Turn | None
    steps: list[Checkpoint]


class Undone(Struct, frozen=True):
    """What an undo took back or a redo brought back, or in a dry run would."""

    turns: list[TurnSteps]
    """Newest first."""
    outcome: Outcome


@dataclass
class _Work:
    """What one undo takes back at a time."""

    id: str
    turn: Turn | None
    steps: list[Checkpoint] = field(default_factory=list)
    spans: list[tuple[Checkpoint, Checkpoint]] = field(default_factory=list)
    """The checkpoints before and after each unbroken stretch of it, newest first."""

    def add(self, checkpoint: Checkpoint, parent: Checkpoint) -> None:
        joins = self.spans and self.spans[-1][0].id == checkpoint.id
        self.spans.append((parent, self.spans.pop()[1] if joins else checkpoint))
        self.steps += [checkpoint] * (checkpoint.kind in _STEPS)


def undo(
    here: Branch,
    count: int = 1,
    *,
    turn: Ref | None = None,
    resolve: Resolution | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> Undone:
    """Take back the last `count` turns that changed files. A step outside any turn counts as one.

    Edits that no step made, such as a person's, stay. If they clash, `Conflict` is raised and
    nothing changes, unless `resolve` settles it: "ours" is the present.
    `turn` is any step of one turn to take back instead. Later turns then stay too.
    """
    if turn is not None and count != 1:
        raise Invalid("Give a number of turns or one turn, but not both.", hint="Leave one out.")
    if count < 1:
        raise Invalid(f"Cannot undo {count} turns.", hint="Give 1 or more.")
    policy = policy_for("the present", "the undone state", resolve)
    with here.steward(), here.store.objects.writing():
        state = here.seal(everything=True)
        reversal = _Reversal(here, state, policy, "Cannot undo")
        taken, crossed = list[_Work](), list[tuple[str, str]]()
        step = None if turn is None else here.find(turn)
        with here.rows() as rows:
            works = _in_force(rows, state.head)
            for work in [_holding(works, step)] if step else works:
                # A turn that changed no file may still have published what the earlier ones did.
                crossed += [(before.id, after.id) for before, after in work.spans]
                taken += [work] * reversal.take_back(work.spans)
                if len(taken) == count:
                    break
        if step and not taken:
            raise NotFound(
                f"There is nothing to undo: the turn of {step.id[:8]} has left no change.",
                hint="`cowfs log` shows what each step changed.",
            )
        if len(taken) < count:
            gate.say_left_alone(here, gate.ONLY_ROLLBACK)
            raise _too_few(len(taken))
        starts = [before.id for work in taken for before, _ in work.spans]
        meta = {_UNDOES: " ".join(work.id for work in taken), "from": " ".join(starts[::-1])}
        label = Label(kind="undo", message=f"undo {_counted(taken)}", meta=meta)
        runs = tuple({work.turn.run for work in taken if work.turn and work.turn.run})
        edit = guard.Edit("revert", force, subject=crossed[0][1], spans=tuple(crossed), runs=runs)
        return reversal.conclude(taken, label, edit, dry_run)


def redo(
    here: Branch, *, resolve: Resolution | None = None, force: bool = False, dry_run: bool = False
) -> Undone:
    """Reverse the last undo, unless a step has changed files since. Later edits stay."""
    policy = policy_for("the present", "the redone state", resolve)
    with here.steward(), here.store.objects.writing():
        state = here.seal(everything=True)
        reversal = _Reversal(here, state, policy, "Cannot redo")
        with here.rows() as rows:
            last, before = _last_undo(here, rows, state.head)
            wanted, taken = set(last.meta[_UNDOES].split()), []
            for work in _in_force(rows, before.id):
                taken += [work] * (work.id in wanted)
                if len(taken) == len(wanted):
                    break
        reversal.take_back([(before, last)])
        meta = {_REDOES: last.id, "from": before.id}
        label = Label(kind="redo", message=f"redo {_counted(taken)}", meta=meta)
        return reversal.conclude(
            taken, label, guard.Edit("revert", force, subject=last.id), dry_run
        )


class _Reversal:
    """The present files, with more and more taken back."""

    def __init__(self, here: Branch, state: State, policy: Policy, cannot: str) -> None:
        self._here, self._state, self._policy, self._cannot = here, state, policy, cannot
        self._tree = here.tree(state)
        self._conflicts: dict[str, None] = {}
        self._uncovered: set[str] = set()
        self._notices: list[str] = []

    def take_back(self, spans: list[tuple[Checkpoint, Checkpoint]]) -> bool:
        """False, with nothing done, if that would change no file that matters."""
        here, tree, conflicts = self._here, self._tree, list[str]()
        for before, after in spans:
            if before.dropped or after.dropped:
                raise NotFound(
                    f"{self._cannot}: gc has dropped checkpoint "
                    f"{(before if before.dropped else after).id}. Nothing has changed.",
                    hint="`cowfs log` lists those that `cowfs rollback` can still reach.",
                )
        if not any(_changed_files(*map(here.tree, span)) for span in spans):
            return False
        for before, after in spans:
            merge = Merge(
                here.tree(after), tree, here.tree(before), self._policy, cache_matcher(here)
            )
            require_settled(merge, self._policy, self._cannot)
            tree = merge.write(self._state.next_inode)
            conflicts += conflict_paths(merge)
            self._notices += merge.notices
            self._uncovered.update(before.uncovered, after.uncovered)
        if not (conflicts or _changed_files(self._tree, tree)):
            return False
        self._tree = tree
        self._conflicts |= dict.fromkeys(conflicts)
        return True

    def conclude(self, taken: list[_Work], label: Label, edit: guard.Edit, dry_run: bool) -> Undone:
        uncovered = tuple(sorted(self._uncovered))
        advance = Advance(
            self._tree.root, self._state.root, label, uncovered=uncovered, always=True
        )
        outcome = advance_to(self._here, advance, edit, dry_run, tuple(self._conflicts))
        warn(dict.fromkeys(self._notices), dry_run)
        return Undone([TurnSteps(work.turn, work.steps) for work in taken], outcome)


def _in_force(rows: Rows, head: str) -> Iterator[_Work]:
    """The turns and lone steps that lead to `head` and are not undone, by their last step.

    The walk goes back only as far as the caller reads.
    """
    unfinished: dict[str, _Work] = {}
    claims: dict[str, _Work] = {}
    for checkpoint, parent, undone in _line(rows, head):
        turn = turns.of(rows, checkpoint)
        work = claims.pop(checkpoint.id, None)
        if turn or (checkpoint.kind in _STEPS and not work):
            key = turn.id if turn else checkpoint.id
            work = unfinished.get(key) or _Work(key, turn)
            claims |= dict.fromkeys(_taken_during(rows, checkpoint), work)
        if work and work.id not in undone:
            unfinished.setdefault(work.id, work).add(checkpoint, parent)
        while unfinished:
            first = next(iter(unfinished.values()))
            if claims or (first.turn and first.turn.time <= parent.time):
                break
            yield unfinished.pop(first.id)
    yield from unfinished.values()


def _holding(works: Iterator[_Work], step: Checkpoint) -> _Work:
    for work in works:
        if any(found.id == step.id for found in work.steps):
            return work
    cause = "was not made by a step, such as a tool call or `cowfs run`"
    if step.kind in _STEPS:
        cause = "has been taken back already, or is not on this branch"
    raise NotFound(
        f"Checkpoint {step.id[:8]} {cause}.",
        hint="`cowfs revert REF` takes back any checkpoint's changes.",
    )


def _line(rows: Rows, head: str) -> Iterator[tuple[Checkpoint, Checkpoint, set[str]]]:
    """Each checkpoint but undos and redos, its parent, and the ids that later undos took back."""
    undone, redone = set[str](), set[str]()
    for checkpoint, parent in pairwise(refs.lineage(rows, head)):
        redone.add(_reversed_by(checkpoint))
        if checkpoint.kind not in ("undo", "redo"):
            yield checkpoint, parent, undone
        elif checkpoint.id not in redone:
            undone.update(checkpoint.meta.get(_UNDOES, "").split())


def _reversed_by(checkpoint: Checkpoint) -> str:
    """A revert of an undo is a redo too."""
    key = {"redo": _REDOES, "revert": "reverts"}.get(checkpoint.kind)
    return checkpoint.meta.get(key, "") if key else ""


def _taken_during(rows: Rows, step: Checkpoint) -> list[str]:
    """Checkpoints that came between a step's two, as from a parallel call, hold its changes too."""
    start = rows.get(tables.CHECKPOINT, step.meta.get("since", ""))
    if not start:
        return []
    line = takewhile(lambda found: found.time >= start.time, refs.lineage(rows, step.parents[0]))
    during = list(line)
    if not during or during.pop().id != start.id:  # It rolled back past its own start.
        return []
    return [found.id for found in during if found.kind not in ("undo", "redo")]


def _last_undo(here: Branch, rows: Rows, head: str) -> tuple[Checkpoint, Checkpoint]:
    """The one to reverse, and its parent."""
    redone = set[str]()
    for checkpoint, parent in pairwise(refs.lineage(rows, head)):
        if checkpoint.dropped or parent.dropped:
            break
        redone.add(_reversed_by(checkpoint))
        if checkpoint.kind == "undo" and checkpoint.id not in redone:
            return checkpoint, parent
        if checkpoint.kind in _STEPS and _changed_files(here.tree(parent), here.tree(checkpoint)):
            break
    raise NotFound(
        "There is nothing to redo: no undo has come since the last step that changed files.",
        hint="To reverse an earlier undo, find it with `cowfs log` and use `cowfs revert`.",
    )


def _changed_files(old: SealedTree, new: SealedTree) -> bool:
    """By more than what a test run or `git status` leaves behind."""
    units = Units((old, new), path_classes.matcher(path_classes.REBUILT))
    for path, before, after in real_deltas(old, new):
        unit = units.of(path, any(inode and inode.is_folder for inode in (before, after)))
        one = Version(old, before) if before else None
        other = Version(new, after) if after else None
        if unit is None or (unit.kind != "cache" and differs(unit, path, one, other)):
            return True
    return False


def _counted(taken: list[_Work]) -> str:
    prompted = sum(work.turn is not None for work in taken)
    counts = {"turn": prompted, "step": len(taken) - prompted}
    return " and ".join(f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n)


def _too_few(found: int) -> NotFound:
    if found:
        return NotFound(
            f"There {'is' if found == 1 else 'are'} only {found} to undo. Nothing has changed.",
            hint=f"Use `cowfs undo {found}`.",
        )
    return NotFound(
        "There is nothing to undo: no step of an agent or of `cowfs run` has left a change.",
        hint="`cowfs rollback` drops your own edits, and `cowfs revert REF` any one checkpoint's.",
    )
