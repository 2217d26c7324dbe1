"""Which effects a branch's files have seen.

A trail is the entries that led to a state of the files. Each names those before it, so trails
share their past as commits do, and comparing two costs only as much as they differ. A rollback
moves the branch's end back along its trail; the journal itself only grows. Checkpoints record
nothing: the time of one finds where its branch's trail ended then.
"""

import heapq
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from cowfs import rows as tables
from cowfs.effects import journal
from cowfs.effects.journal import Body
from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows, Table

TICK = timedelta(microseconds=1)
_LAST = datetime.max.replace(tzinfo=UTC)
_OURS, _THEIRS, _BOTH = 1, 2, 3


class End(Struct, frozen=True, array_like=True):
    entry: int = 0
    since: datetime = datetime.fromtimestamp(0, UTC)


_END = Table("journal-trail", End)


def newest_first(moment: datetime) -> str:
    return f"{(_LAST - moment) // TICK:018d}"


def end(rows: Rows, branch: str, moment: datetime = _LAST) -> End:
    prefix = f"{branch}\n"
    return next(
        (e for _, e in rows.items(_END, prefix, start=prefix + newest_first(moment))), End()
    )


def at(rows: Rows, checkpoint: Checkpoint) -> int:
    return end(rows, checkpoint.branch, checkpoint.time).entry


def now(rows: Rows, branch: str) -> datetime:
    """Later than the branch's head and its trail's last move, even if the clock stepped back."""
    head = tables.get_checkpoint(rows, tables.get_branch(rows, branch).head)
    return max(datetime.now(UTC), head.time + TICK, end(rows, branch).since + TICK)


def move(rows: Rows, branch: str, entry: int, moment: datetime) -> None:
    moment = max(moment, end(rows, branch).since)
    rows.put(_END, f"{branch}\n{newest_first(moment)}", End(entry, moment))


def apart(rows: Rows, ours: Iterable[int], theirs: Iterable[int]) -> tuple[list[Body], list[Body]]:
    """The entries on our trails alone, and those on theirs alone, oldest first."""
    sides: dict[int, int] = {}
    queue: list[int] = []
    unshared = 0

    def reach(numbers: Iterable[int], side: int) -> None:
        nonlocal unshared
        for number in filter(None, numbers):
            old = sides.get(number, 0)
            if not old:
                heapq.heappush(queue, -number)
            sides[number] = old | side
            unshared += (old | side != _BOTH) - (old in (_OURS, _THEIRS))

    reach(ours, _OURS)
    reach(theirs, _THEIRS)
    found: dict[int, list[Body]] = {_OURS: [], _THEIRS: [], _BOTH: []}
    while unshared:
        body = journal.read(rows, -heapq.heappop(queue))
        side = sides.pop(body.entry.number)
        unshared -= side != _BOTH
        found[side].append(body)
        reach(body.follows, side)
    return found[_OURS][::-1], found[_THEIRS][::-1]
