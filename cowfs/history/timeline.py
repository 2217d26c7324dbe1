"""Checkpoints in the order of time, and what each is compared with."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import islice

from cowfs import rows as tables
from cowfs.history import refs
from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows
from cowfs_store.store import Store

_FIRST_PAGE, _PAGE = 4, 64


class Timeline:
    """The kept checkpoints, newest first. They are read on demand, in short transactions."""

    def __init__(self, store: Store, workspace: str) -> None:
        self._rows = partial(store.catalogue.reading, workspace)
        self._unread: list[tuple[str, str]] = []
        """Keys and ids, the newest last. It is empty only when there are no more."""
        self._read: list[Checkpoint] = []
        self._by_id: dict[str, Checkpoint] = {}
        self._latest: dict[str, str] = {}
        self._previous: dict[str, Checkpoint] = {}
        self._kept: dict[str, Checkpoint | None] = {}
        self._start_below("~", _PAGE)

    def __iter__(self) -> Iterator[Checkpoint]:
        done = 0
        while done < len(self._read) or self._unread:
            if done == len(self._read):
                self._read_page()
                continue
            yield self._read[done]
            done += 1

    def only(self, keys: Iterable[str]) -> Iterator[Checkpoint]:
        """Those with these keys, which come newest first. It ends any other iteration."""
        walk = iter(self)
        for key in keys:
            if not (found := next(walk, None)) or tables.timeline_key(found) != key:
                self._start_below(f"{key}~", _FIRST_PAGE)
                found = next(walk := iter(self), None)
            if found and tables.timeline_key(found) == key:
                yield found

    def compared_with(self, checkpoint: Checkpoint) -> list[Checkpoint | None]:
        """A step answers for all since its parent, whatever the timer saw meanwhile.

        But a file that came and went between two steps shows only against the timer's checkpoints.
        """
        parent = self.kept(checkpoint.parents[0]) if checkpoint.parents else None
        timer = self.timer_before(checkpoint)
        return [parent] if not timer else [parent] * (checkpoint.kind != "auto") + [timer]

    def kept(self, checkpoint_id: str) -> Checkpoint | None:
        """The checkpoint, or its nearest ancestor that gc has not dropped."""
        if found := self._by_id.get(checkpoint_id):
            return found
        if checkpoint_id not in self._kept:
            with self._rows() as rows:
                line = refs.lineage(rows, checkpoint_id)
                self._kept[checkpoint_id] = next((c for c in line if not c.dropped), None)
        return self._kept[checkpoint_id]

    def timer_before(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """The automatic checkpoint just before it, if that has the same parent."""
        if not checkpoint.parents or checkpoint.kind == "side":
            return None
        while checkpoint.id not in self._previous and self._unread:
            if self._read[-1].time <= self._time_of(checkpoint.parents[0]):
                break
            self._read_page()
        found = self._previous.get(checkpoint.id)
        if found and found.kind == "auto" and found.parents[:1] == checkpoint.parents[:1]:
            return found
        return None

    def follows(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        parents = [*map(self.kept, checkpoint.parents)]
        if timer := self.timer_before(checkpoint):
            parents[0] = timer
        return tuple(dict.fromkeys(parent.id for parent in parents if parent))

    def leading_to(
        self, checkpoints: Iterator[Checkpoint], head: str, branch: str, ended: datetime | None
    ) -> Iterator[Checkpoint]:
        """`ended` is when an earlier branch of the same name was deleted."""
        wanted = {head}
        for checkpoint in checkpoints:
            own = checkpoint.branch == branch and not (ended and checkpoint.time <= ended)
            if own or checkpoint.id in wanted:
                wanted.update(self.follows(checkpoint))
                yield checkpoint

    def _time_of(self, checkpoint_id: str) -> datetime:
        with self._rows() as rows:
            return tables.get_checkpoint(rows, checkpoint_id).time

    def _start_below(self, key: str, count: int) -> None:
        self._read, self._latest = [], {}
        with self._rows() as rows:
            self._list_more(rows, key, count)

    def _list_more(self, rows: Rows, below: str, count: int) -> None:
        older = rows.items(tables.TIMELINE, reverse=True, below=below)
        self._unread = [*islice(older, count)][::-1]

    def _read_page(self) -> None:
        with self._rows() as rows:
            for _ in range(len(self._unread)):
                key, checkpoint_id = self._unread.pop()
                if not self._unread:
                    self._list_more(rows, key, _PAGE)
                checkpoint = tables.get_checkpoint(rows, checkpoint_id)
                if checkpoint.dropped:
                    continue
                self._read.append(checkpoint)
                self._by_id[checkpoint.id] = checkpoint
                if checkpoint.kind != "side":
                    if later := self._latest.get(checkpoint.branch):
                        self._previous[later] = checkpoint
                    self._latest[checkpoint.branch] = checkpoint.id
