"""File content as ranges that point into chunks or into the log."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from cowfs.errors import Damaged
from cowfs.tree.segments import Payload
from cowfs_store.chunks import Digest
from cowfs_store.disk import Bytes
from cowfs_store.objects import Objects

LOST = bytes(32)
"""Stands for bytes that were damaged before they were sealed. No object has this address."""
_AT_ONCE = 128  # Bounds the memory that a read of many scraps takes.
AtHand = Mapping[Digest, Bytes]
"""Verified chunks."""
NOTHING: AtHand = {}


class Chunk(NamedTuple):
    digest: Digest
    size: int


Source = Chunk | Payload | None  # None is a hole.
Extent = tuple[int, int, Source, int]
"""The range's start and end in the file, its source, and where in the source it begins."""

_start_of, _end_of = itemgetter(0), itemgetter(1)


def clipped(extent: Extent, start: int, end: int) -> Extent:
    first, last, source, skip = extent
    if first < start:
        first, skip = start, skip + start - first
    return first, min(last, end), source, skip


def first_met(extents: Iterable[Extent]) -> list[Digest]:
    """The chunks that begin here. One that a read begins in the middle of was fetched before."""
    begun = (chunk.digest for _, _, chunk, skip in extents if isinstance(chunk, Chunk) and not skip)
    return list(islice(begun, _AT_ONCE))


class Writes:
    """What one layer did to one file's content."""

    __slots__ = ("extents", "floor")

    def __init__(self, floor: int) -> None:
        self.floor = floor
        """The layer below shows through up to here: the smallest size that the file has had."""
        self.extents: list[Extent] = []

    def add(self, extent: Extent) -> None:
        extents = self.extents
        start, end = extent[0], extent[1]
        if not extents or extents[-1][1] <= start:
            extents.append(extent)
            return
        first, stop = self._overlapping(start, end)
        replacement = [extent]
        if first < stop and extents[first][0] < start:
            replacement.insert(0, clipped(extents[first], 0, start))
        if first < stop and extents[stop - 1][1] > end:
            replacement.append(clipped(extents[stop - 1], end, extents[stop - 1][1]))
        extents[first:stop] = replacement

    def truncate(self, size: int) -> None:
        self.floor = min(self.floor, size)
        del self.extents[bisect_left(self.extents, size, key=_start_of) :]
        if self.extents:
            self.extents[-1] = clipped(self.extents[-1], 0, size)

    def between(self, start: int, end: int) -> Iterator[Extent]:
        for index in range(*self._overlapping(start, end)):
            yield clipped(self.extents[index], start, end)

    def _overlapping(self, start: int, end: int) -> tuple[int, int]:
        extents = self.extents
        return bisect_right(extents, start, key=_end_of), bisect_left(extents, end, key=_start_of)


class Reader:
    """Fetches verified content. It keeps the last source, since reads rarely end where one does."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._last: tuple[Source, Bytes] = (None, b"")

    def piece(self, extent: Extent, at_hand: AtHand = NOTHING) -> Bytes:
        start, end, source, skip = extent
        if source is None:
            return bytes(end - start)
        cached, data = self._last
        if cached != source:
            if isinstance(source, Chunk):
                data = at_hand.get(source.digest) or self.objects.get(source.digest)
            else:
                data = source.read()
            self._last = source, data
        if len(data) < skip + end - start:
            raise Damaged("A file's extent is longer than its chunk.")
        return data[skip : skip + end - start]

    def pieces(
        self, extents: Iterable[Extent], start: int, end: int, at_hand: AtHand = NOTHING
    ) -> list[Bytes]:
        """The bytes from `start` to `end`, with zeros between the extents."""
        extents = list(extents)
        if not at_hand and len(wanted := first_met(extents)) > 1:
            at_hand = self.objects.at_hand(wanted)
        parts: list[Bytes] = []
        for extent in extents:
            if extent[0] > start:
                parts.append(bytes(extent[0] - start))
            parts.append(self.piece(extent, at_hand))
            start = extent[1]
        if end > start:
            parts.append(bytes(end - start))
        return parts

    def read(self, extents: Iterable[Extent], start: int, end: int) -> bytes:
        return b"".join(self.pieces(extents, start, end))

    def release(self) -> None:
        """Let go of the last source, which may be all that keeps a deleted log segment open."""
        self._last = (None, b"")
