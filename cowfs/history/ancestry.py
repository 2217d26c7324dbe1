"""Where two lines of history last agreed."""

import heapq
from collections.abc import Iterable

from cowfs import rows as tables
from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows

_OURS, _THEIRS, _BELOW_A_BASE = 1, 2, 4


def merge_bases(rows: Rows, ours: Iterable[str], theirs: Iterable[str]) -> list[Checkpoint]:
    """The common ancestors, through all parents, that no other one descends from. Newest first.

    A checkpoint is later than its parents, so a walk from new to old has seen all of a
    checkpoint's children before it, and can stop once only a base's ancestors are left.
    """
    marks: dict[str, int] = {}
    queue: list[tuple[float, str, Checkpoint]] = []

    def reach(checkpoint_id: str, mark: int) -> None:
        if checkpoint_id not in marks:
            checkpoint = tables.get_checkpoint(rows, checkpoint_id)
            heapq.heappush(queue, (-checkpoint.time.timestamp(), checkpoint_id, checkpoint))
        marks[checkpoint_id] = marks.get(checkpoint_id, 0) | mark

    for heads, side in (ours, _OURS), (theirs, _THEIRS):
        for head in heads:
            reach(head, side)
    bases = []
    while any(not marks[waiting] & _BELOW_A_BASE for _, waiting, _ in queue):
        checkpoint = heapq.heappop(queue)[2]
        mark = marks[checkpoint.id]
        if mark == _OURS | _THEIRS:
            bases.append(checkpoint)
            mark |= _BELOW_A_BASE
        for parent in checkpoint.parents:
            reach(parent, mark)
    return bases
