"""Which checkpoints may have changed a path, so that a search need not open the others.

It is a cache in a file, and is believed only as far as the catalogue vouches for it.
"""

import heapq
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh32_hexdigest

from cowfs import rows as tables
from cowfs.errors import Damaged, Error
from cowfs.history import bends
from cowfs.history.bends import Bends
from cowfs.history.diff import deltas
from cowfs.history.timeline import Timeline
from cowfs.progress import Meter, Progress
from cowfs.rows import Checkpoint
from cowfs.tree.sealed import SealedTree, folders_above
from cowfs_store import disk
from cowfs_store.catalogue import Rows
from cowfs_store.checksums import protect, verified
from cowfs_store.replica.lazy import origins_of
from cowfs_store.store import Store

LAG = 32
"""So many checkpoints are searched quickly enough without it."""
_MOST_PATHS, _MOST_EDITIONS, _SIZE = 1000, 4, 4
_ANY_PATH, _DELETION = b"*", b"-"


class Index(Struct):
    edition: str = ""
    below: str = ""
    """It speaks for the checkpoints whose keys in the timeline are lower."""
    bends: Bends = {}
    lines: bytes = b""
    """For each kept one, the oldest first: its key, a hash of the roots compared, and its marks."""

    def candidates(self, path: bytes, *, deleted: bool) -> Iterator[str]:
        """The keys, newest first, of all that may match. Give a path, or `deleted`, or both."""
        marks = (_mark(path), _ANY_PATH) if path else (_DELETION,)
        for line, _ in groupby(heapq.merge(*map(self._lines_with, marks), reverse=True)):
            key = line.partition(b" ")[0].decode()
            if key < self.below and (_DELETION in line or not deleted):
                yield key

    def _lines_with(self, mark: bytes) -> Iterator[bytes]:
        start = len(self.lines)
        while (at := self.lines.rfind(mark, 0, start)) >= 0:
            start = self.lines.rfind(b"\n", 0, at) + 1
            yield self.lines[start : self.lines.index(b"\n", at)]


def load(store: Store, workspace: str) -> Index:
    """Without a sound file, it speaks for no checkpoint."""
    with suppress(OSError, Damaged, msgspec.DecodeError):
        with _file(store, workspace).open("rb", buffering=0) as file:
            size = int.from_bytes(file.read(_SIZE), "little")
            head = verified(b"", file.read(min(size, os.fstat(file.fileno()).st_size)))
            lines = file.read()  # Apart from the rest, so that they are never copied.
        edition, found, checksum = msgspec.msgpack.decode(head, type=tuple[str, Bends, int])
        if xxh3_64_intdigest(lines) == checksum:
            with store.catalogue.reading(workspace) as rows:
                return Index(edition, tables.indexed(rows).get(edition, ""), found, lines)
    return Index()


def is_behind(rows: Rows) -> bool:
    """Whether an update is due, and none has been begun. It reads no file."""
    return _lacks_many(rows, max(tables.indexed(rows).values(), default=""))


def update(
    store: Store, workspace: str, progress: Progress | None = None, *, recheck: bool = False
) -> Index:
    """To `recheck` is to see what release 0.1.0, which tells no index, may have changed."""
    index = load(store, workspace)
    with suppress(Error, OSError):  # Without it, a search only takes longer.
        with store.catalogue.reading(workspace) as rows:
            is_wanted = _lacks_many(rows, "")
        if not is_wanted:
            disk.remove(_file(store, workspace))
            return index
        edition = tables.new_id()
        start, below = _announce(store, workspace, index.edition, edition)
        start = "" if recheck else start
        try:
            with store.catalogue.reading(workspace) as rows:
                found = bends.renewed(rows, index.bends, start, below)
            meter = Meter("Indexing", progress)
            lines = _renewed(Timeline(store, workspace), store, index.lines, start, below, meter)
        except KeyboardInterrupt:  # Then the duty may take it up.
            _withdraw(store, workspace, edition)
            raise
        index = Index(edition, below, found, lines)
        _save(store, workspace, index)
    return index


def erase(store: Store, workspace: str) -> None:
    with store.catalogue.writing(workspace) as rows:
        rows.delete(tables.INDEXED, "")
    with disk.explained("erase the index of paths"):
        disk.remove(_file(store, workspace))


def _file(store: Store, workspace: str) -> Path:
    with store.catalogue.reading(workspace) as rows:
        return tables.branch_folder(store, tables.get_branch(rows, tables.MAIN)) / "changed"


def _lacks_many(rows: Rows, below: str) -> bool:
    """Never for a lazy clone, which would have to fetch every tree."""
    return any(islice(rows.items(tables.TIMELINE, start=below), LAG, None)) and not origins_of(rows)


def _announce(store: Store, workspace: str, old: str, new: str) -> tuple[str, str]:
    """The keys between which `new` must be worked out. From now on a change cuts it short."""
    with store.catalogue.writing(workspace) as rows:
        editions = tables.indexed(rows)
        start, below = editions.pop(old, ""), next(rows.items(tables.TIMELINE, reverse=True))[0]
        others = dict([*editions.items()][-_MOST_EDITIONS:])  # Some may be in the making.
        rows.put(tables.INDEXED, "", others | {old: start, new: f"{below}~"})
    return start, f"{below}~"


def _withdraw(store: Store, workspace: str, edition: str) -> None:
    with store.catalogue.writing(workspace) as rows:
        if (editions := tables.indexed(rows)).pop(edition, None) is not None:
            rows.put(tables.INDEXED, "", editions)


def _save(store: Store, workspace: str, index: Index) -> None:
    facts = index.edition, index.bends, xxh3_64_intdigest(index.lines)
    head, file = protect(b"", msgspec.msgpack.encode(facts)), _file(store, workspace)
    disk.replace(file, len(head).to_bytes(_SIZE, "little") + head + index.lines)
    with store.catalogue.reading(workspace) as rows:
        if index.edition not in tables.indexed(rows):  # It may tell of a path just purged.
            disk.remove(file)


def _renewed(
    timeline: Timeline, store: Store, old: bytes, start: str, below: str, meter: Meter
) -> bytes:
    """Trees are compared only where `old` has no line for the same roots."""
    end, known, lines = len(old), {}, []
    while end and (line := old[old.rfind(b"\n", 0, end - 1) + 1 : end]) >= start.encode():
        end, known[line.rpartition(b" ")[0]] = end - len(line), line
    for one in timeline:
        if (key := tables.timeline_key(one)) < start:
            break
        if key < below:
            befores = timeline.compared_with(one)
            roots = " ".join(found.root if found else "" for found in (one, *befores))
            name = f"{key} {xxh32_hexdigest(roots.encode())}".encode()
            lines.append(known.get(name) or b"%b %b\n" % (name, _marks(store, one, befores)))
            meter.add(1, 0)
    return b"".join([old[:end], *reversed(lines)])


def _mark(path: bytes) -> bytes:
    return xxh32_hexdigest(path).encode()


def _marks(store: Store, checkpoint: Checkpoint, befores: list[Checkpoint | None]) -> bytes:
    """Those of the paths that it changed and of their folders, and whether it removed any."""
    forest, paths, removed = store.forest, set[bytes](), False
    new = SealedTree(forest, bytes.fromhex(checkpoint.root))
    try:
        for before in filter(None, befores):
            old = SealedTree(forest, bytes.fromhex(before.root))
            if any(islice(forest.differences(old.root, new.root), _MOST_PATHS, None)):
                return _ANY_PATH + _DELETION
            for delta in deltas(old, new):
                paths.update((delta.path, *folders_above(delta.path)))
                removed = removed or not delta.new
                if len(paths) > _MOST_PATHS:
                    return _ANY_PATH + _DELETION
    except Damaged:  # The search then meets it, and says so.
        return _ANY_PATH + _DELETION
    marks = _ANY_PATH if None in befores else b"".join(map(_mark, paths - {b""}))
    return marks + _DELETION * removed
