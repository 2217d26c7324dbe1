"""Take in new files by the batch, on several cores.

Only for the usual file: it has one name, nobody writes it, and it may have a stamp. Any other is
declined, and left to `Intake`.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from stat import S_ISREG
from typing import Any

from cowfs.plain import files, helpers
from cowfs.plain.files import Stamps
from cowfs.plain.helpers import Helper
from cowfs.plain.quiet import Files, Version
from cowfs.progress import Meter
from cowfs.system import calls
from cowfs.system.statx import birth_time
from cowfs.tree.editor import Editor
from cowfs.tree.extents import Chunk
from cowfs.tree.inode import Inode, clamp_time
from cowfs_store import disk
from cowfs_store.chunks import MIN_CHUNK, Digest, address, cut
from cowfs_store.disk import Bytes
from cowfs_store.packs import encode_entry

# Work is counted in bytes.
_COST_OF_A_FILE = 8 << 10
_BATCH = 1 << 20
_WORTH_BATCHES, _WORTH_HELPERS = 1 << 20, 8 << 20
_LARGEST_FILE = 4 << 20
_OPEN_AT_ONCE = 32
_MOST_HELPERS = 3  # More would wait for the scan, which stores what they read.
_BATCHES_TO_A_HELPER, _MOST_BATCHES = 12, 32
_INODES_TO_A_FOLD = 2000  # So few that the helpers do not run out of work meanwhile.

Entries = list[tuple[bytes, os.stat_result]]
_Wanted = list[tuple[bytes, tuple[int, int, int, int]]]
_Piece = tuple[Digest, int, Bytes]
"""A chunk's address and size, then its bytes or, from a helper, its entry for a pack."""
_Read = tuple[list[_Piece], calls.Xattrs, int] | None
"""With the birth time. None if the file is declined."""


@dataclass
class Batch:
    """New files of one folder."""

    fd: int
    path: bytes
    folder: int
    entries: Entries
    on_declined: Callable[["Batch", set[bytes]], None]
    helper: Helper | None = None
    results: list[_Read] | None = None

    def wanted(self) -> _Wanted:
        return [
            (name, (found.st_dev, found.st_ino, found.st_ctime_ns, found.st_size))
            for name, found in self.entries
        ]


class Bulk:
    """For one scan. Files reach the store in the order in which they were added."""

    def __init__(
        self,
        top: int | None,
        editor: Editor,
        opener: Files,
        meter: Meter,
        fresh: set[int],
    ) -> None:
        """Without `top` it starts no helper. `fresh` gets the stamps."""
        self._top, self._editor, self._files, self._meter = top, editor, opener, meter
        self._fresh = fresh
        self._work = 0
        self._queue: deque[Batch] = deque()
        self._starting: list[Helper] = []
        self._given: dict[Helper, deque[Batch]] = {}

    def choose(self, new: Entries) -> Entries:
        """Those that are worth a try."""
        chosen = [
            (name, found)
            for name, found in (new if self._files.may_have_stamps else ())
            if S_ISREG(found.st_mode)
            and found.st_nlink == 1
            and found.st_size <= _LARGEST_FILE
            and (found.st_size <= MIN_CHUNK or found.st_size <= found.st_blocks * 512)  # No holes.
        ]
        self._work += sum([found.st_size + _COST_OF_A_FILE for _, found in chosen])
        return chosen if self._work >= _WORTH_BATCHES else []

    def add(self, chosen: Batch) -> None:
        """They are in the tree after `finish` at the latest. It may be of any size."""
        if self._top is not None and self._work >= _WORTH_HELPERS:
            for _ in range(min(helpers.spare_cores(), _MOST_HELPERS)):
                self._starting.append(helper := Helper(serve, self._top))
                helper.send((self._files.filesystem, self._files.started))
            self._top = None
        for entries in _batches(chosen.entries):
            self._queue.append(batch := replace(chosen, fd=os.dup(chosen.fd), entries=entries))
            self._assign(batch)
            while self._queue and self._is_read(self._queue[0], len(self._queue) >= _MOST_BATCHES):
                self._take_first()

    def finish(self) -> None:
        while self._queue and self._is_read(self._queue[0], wait=True):
            self._take_first()

    def close(self) -> None:
        for helper in *self._starting, *self._given:
            helper.close()
        while self._queue:
            os.close(self._queue.pop().fd)

    def _assign(self, batch: Batch) -> None:
        for helper in [helper for helper in self._starting if helper.receive(wait=False)]:
            self._given[helper] = deque()
            self._starting.remove(helper)
        for helper, given in sorted(self._given.items(), key=lambda item: len(item[1])):
            if len(given) < _BATCHES_TO_A_HELPER and not helper.gone:
                helper.send((batch.path, batch.wanted()))
                batch.helper = helper
                given.append(batch)
                return
        batch.results = _read_all(self._files, batch.fd, batch.wanted())

    def _is_read(self, batch: Batch, wait: bool) -> bool:
        if batch.results is None and (helper := batch.helper):
            batch.results = helper.receive(wait=wait)
            if batch.results is not None:
                self._given[helper].popleft()
            elif helper.gone:
                batch.helper, batch.results = None, _read_all(self._files, batch.fd, batch.wanted())
        return batch.results is not None

    def _take_first(self) -> None:
        batch = self._queue.popleft()
        try:
            assert batch.results is not None
            pieces = [piece for read in batch.results if read for piece in read[0]]
            encode = _as_it_is if batch.helper else encode_entry
            self._editor.forest.objects.put_all([(each[0], each[2]) for each in pieces], encode)
            if declined := self._create(batch, batch.results):
                batch.on_declined(batch, declined)
            self._meter.add(len(batch.entries) - len(declined), sum([each[1] for each in pieces]))
        finally:
            os.close(batch.fd)

    def _create(self, batch: Batch, results: list[_Read]) -> set[bytes]:
        editor, declined = self._editor, set()
        editor.relieve(_INODES_TO_A_FOLD)
        layer = editor.layer
        folder = layer.own(batch.folder)
        for (name, found), read in zip(batch.entries, results, strict=True):
            if read is None:
                declined.add(name)
                continue
            pieces, xattrs, birth = read
            times = found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns
            if max(times) >> 63 or min(times) < 0:
                times = clamp_time(times[0]), clamp_time(times[1]), clamp_time(times[2])
            inode = Inode(layer.next_inode, found.st_mode, found.st_uid, found.st_gid, *times)
            inode.xattrs, inode.birth = xattrs, birth or inode.ctime
            layer.add(inode)
            layer.attach(folder, name, inode)
            if len(pieces) == 1:  # As it would be sealed.
                inode.chunk, inode.size = pieces[0][:2]
                inode.allocated = inode.size
            elif pieces:
                editor.fill(inode, _laid_out(pieces), found.st_size)
            self._fresh.add(Stamps.of(found, inode))
        return declined


def serve(top: int, requests: Iterator[Any]) -> Iterator[object]:
    """For a helper. It says when it is ready, since until then the scan does better alone."""
    opener = Files(*next(requests))
    yield True
    for path, wanted in requests:
        try:
            fd = files.open_below(top, path)  # If it is another folder by now, no file matches.
        except OSError:
            yield [None] * len(wanted)
            continue
        results = _read_all(opener, fd, wanted)
        os.close(fd)
        for pieces, _, _ in filter(None, results):
            pieces[:] = [
                (digest, size, encode_entry(digest, data)) for digest, size, data in pieces
            ]
        yield results


def _as_it_is(digest: Digest, entry: Bytes) -> bytes:
    return bytes(entry)


def _batches(entries: Entries) -> Iterator[Entries]:
    start = work = 0
    for end, (_, found) in enumerate(entries, 1):
        work += found.st_size + _COST_OF_A_FILE
        if work >= _BATCH or end == len(entries):
            yield entries[start:end]
            start, work = end, 0


def _read_all(opener: Files, fd: int, wanted: _Wanted) -> list[_Read]:
    results = []
    for start in range(0, len(wanted), _OPEN_AT_ONCE):
        opened: list[tuple[int | None, Version]] = []
        try:
            for name, fields in wanted[start : start + _OPEN_AT_ONCE]:
                listed = Version(*fields)
                try:
                    opened.append((opener.open(fd, name, listed), listed))
                except OSError:
                    opened.append((None, listed))
            _ask_for(opened)
            results += [None if file is None else _read(opener, file, it) for file, it in opened]
        finally:
            for file, _ in opened:
                if file is not None:
                    opener.close(file)
    return results


def _ask_for(opened: list[tuple[int | None, Version]]) -> None:
    """So that a disk fetches them side by side."""
    with suppress(OSError):
        for file, listed in opened:
            if file is not None:
                disk.read_ahead(file, 0, listed.st_size)


def _read(opener: Files, file: int, listed: Version) -> _Read:
    try:
        if not opener.will_show_changes(file, listed) or opener.had_writer:
            return None
        xattrs, data = calls.read_xattrs(file), os.pread(file, listed.st_size, 0)
        after, birth = os.fstat(file), birth_time(file)
    except OSError:
        return None
    size = len(data)
    if (after.st_dev, after.st_ino, after.st_ctime_ns, size) != listed or size != after.st_size:
        return None
    if 0 < size <= MIN_CHUNK:  # What `cut` would give, without its set-up for each small file.
        return [(address(data), size, data)], xattrs, birth
    pieces = [(digest, len(piece), piece) for part in cut([data]) for digest, piece in part]
    return pieces, xattrs, birth


def _laid_out(pieces: list[_Piece]) -> Iterator[tuple[int, Chunk]]:
    offset = 0
    for digest, size, _ in pieces:
        yield offset, Chunk(digest, size)
        offset += size
