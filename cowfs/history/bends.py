"""Following first parents without reading each checkpoint on the way.

Of a branch's checkpoints that move `@`, most are the child of the one before. The others are bends,
and so are those that take changes back. A stretch runs from one bend to just before the next.
"""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

from cowfs import rows as tables
from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows

Place = tuple[str, str]
"""A branch, and a key in the timeline."""
Bends = dict[str, list[tuple[str, Place | None]]]
"""By branch, the oldest first: a key, and its parent's place unless its row must be read."""
_TAKING_BACK = "undo", "redo", "revert"


class Stretch(NamedTuple):
    branch: str
    first: str
    last: str

    def holds(self, place: Place) -> bool:
        return place[0] == self.branch and self.first <= place[1] <= self.last


def place_of(rows: Rows, checkpoint: Checkpoint | None) -> Place | None:
    """None if it is in no stretch."""
    if not (checkpoint and checkpoint.moves_head):
        return None
    key = tables.timeline_key(checkpoint)
    return (checkpoint.branch, key) if rows.get(tables.TIMELINE, key) else None


def renewed(rows: Rows, old: Bends, start: str, below: str) -> Bends:
    """Those of `old` before the key `start`, and from there on those that the rows have."""
    bends = {branch: [one for one in found if one[0] < start] for branch, found in old.items()}
    latest: dict[str, tuple[str]] = {}
    for key, checkpoint_id in rows.items(tables.TIMELINE, start=start):
        if key >= below:
            break
        if not (one := tables.get_checkpoint(rows, checkpoint_id)).moves_head:
            continue
        if one.kind in _TAKING_BACK or not one.parents:
            bends.setdefault(one.branch, []).append((key, None))
        elif one.parents[:1] != latest.get(one.branch):
            parent = place_of(rows, rows.get(tables.CHECKPOINT, one.parents[0]))
            earlier = parent if parent and parent[1] < key else None
            bends.setdefault(one.branch, []).append((key, earlier))
        latest[one.branch] = (one.id,)
    return {branch: found for branch, found in bends.items() if found}


def stretches(bends: Bends, place: Place | None) -> Iterator[Stretch]:
    """The line back from `place`, as far as the first checkpoint whose row must be read."""
    while place:
        branch, last = place
        first, place = bends[branch][bisect_right(bends[branch], last, key=itemgetter(0)) - 1]
        yield Stretch(branch, first, last)
