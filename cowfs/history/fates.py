"""What became of a checkpoint's changes, and which outside effects came with them."""

from contextlib import suppress
from typing import Literal

from cowfs import rows as tables
from cowfs.effects import journal, trail
from cowfs.effects.records import Effect
from cowfs.errors import Damaged
from cowfs.history import turns
from cowfs.history.bends import place_of, stretches
from cowfs.history.path_index import Index
from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows

Fate = Literal["undone", "reverted", "partly reverted", "rolled back"]


class Fates:
    """Reads the line that leads to `head`, only as far back as it is asked about."""

    def __init__(self, branch: str, head: str) -> None:
        self._branch = branch
        self._next: str | None = head
        self._line: dict[str, Fate | None] = {}
        self._named: dict[str, Fate] = {}
        """The checkpoints and turns that later ones took back."""
        self._ranges: dict[str, list[tuple[str, Fate]]] = {}
        """By the last checkpoint of a reverted range, the one before its first."""
        self._open: dict[str, Fate] = {}

    def of(self, rows: Rows, checkpoint: Checkpoint, index: Index) -> Fate | None:
        """Ask about the newest first."""
        while self._next and checkpoint.id not in self._line:
            start = tables.get_checkpoint(rows, self._next)
            found = self._skip(rows, start, checkpoint, index) if index.below else start
            if not found or found.time < checkpoint.time:
                break
            self._read(rows, found)
        left = checkpoint.branch == self._branch and checkpoint.kind in ("step", "run")
        return self._line.get(checkpoint.id, "rolled back" if left else None)

    def _skip(
        self, rows: Rows, start: Checkpoint, asked: Checkpoint, index: Index
    ) -> Checkpoint | None:
        """The next on the line that can matter. None if that is older than `asked`."""
        if not (place := place_of(rows, start)) or place[1] >= index.below:
            return start
        ends = (rows.get(tables.CHECKPOINT, end) for end in (*self._open, *self._ranges))
        stops = [stop for one in (asked, *ends) if (stop := place_of(rows, one))]
        oldest = tables.timeline_key(asked)
        for stretch in stretches(index.bends, place):
            held = [stop[1] for stop in stops if stretch.holds(stop)]
            if (key := max(held, default=stretch.first)) < oldest:
                self._next = rows.get(tables.TIMELINE, stretch.last)
                return None
            if held:
                break
        return tables.get_checkpoint(rows, rows.get(tables.TIMELINE, key) or start.id)

    def _read(self, rows: Rows, found: Checkpoint) -> None:
        self._next = found.parents[0] if found.parents else None
        self._open.pop(found.id, None)
        self._open.update(self._ranges.pop(found.id, ()))
        turn = turns.of(rows, found) if self._named else None
        names = found.id, turn.id if turn else ""
        fates = [
            *(self._named[name] for name in names if name in self._named),
            *self._open.values(),
        ]
        fate = self._line[found.id] = max(fates, key=_is_whole) if fates else None
        if fate and _is_whole(fate):  # What it took back has returned.
            return
        if found.kind in ("undo", "redo"):
            named = found.meta.get("undoes") or found.meta.get("redoes", "")
            self._named |= dict.fromkeys(named.split(), "undone")
        elif found.kind == "revert" and (last := found.meta.get("reverts")):
            how: Fate = "partly reverted" if "only" in found.meta else "reverted"
            if "from" in found.meta:
                self._ranges.setdefault(last, []).append((found.meta["from"], how))
            elif _is_whole(how) or last not in self._named:
                self._named[last] = how


def _is_whole(fate: Fate) -> bool:
    return fate != "partly reverted"


def effects_in(rows: Rows, checkpoint: Checkpoint) -> list[Effect]:
    """Those that were begun between its parent and it, as they stand now."""
    if not (checkpoint.parents and checkpoint.moves_head):
        return []
    parent = tables.get_checkpoint(rows, checkpoint.parents[0])
    return _begun(rows, trail.at(rows, parent), trail.at(rows, checkpoint))


def effects_since(rows: Rows, branch: str, head: str) -> list[Effect]:
    start = trail.at(rows, tables.get_checkpoint(rows, head))
    return _begun(rows, start, trail.end(rows, branch).entry)


def _begun(rows: Rows, start: int, end: int) -> list[Effect]:
    with suppress(Damaged):  # The files' history must stay readable. fsck tells of the journal.
        bodies = trail.apart(rows, [end], [start])[0]
        keys = dict.fromkeys(body.effect.key for body in bodies if body.entry.kind == "prepared")
        return [journal.shown(rows, journal.get(rows, key)) for key in keys]
    return []
