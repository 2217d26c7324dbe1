"""A branch's log: every change, appended before the kernel gets its reply.

A position counts bytes from the branch's birth. The log is a folder of segments, each named
by the position of its first byte.
"""

import errno
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from cowfs.errors import Damaged
from cowfs.tree import records
from cowfs.tree.records import Record
from cowfs_store import disk
from cowfs_store.disk import Bytes

MAGIC = b"cowlog1\n"
FULL_SEGMENT = 64 << 20
MAX_RECORD = 4 << 20
MAX_PAYLOAD = 16 << 20

_CHECKSUM = struct.Struct("<Q")
_SIZES = struct.Struct("<IIQ")  # record size, payload size, payload checksum
_HEADER = struct.Struct("<QIIQ")
_SYNCED = struct.Struct("<QQ")
_BLOCK = 1 << 20


class Segment:
    """Stays readable after it is deleted, for as long as a payload refers to it."""

    def __init__(self, path: Path, fd: int) -> None:
        self.fd = fd
        self.path = path
        self.start = int(path.stem, 16)

    def __del__(self) -> None:
        os.close(self.fd)


class Payload(NamedTuple):
    """The data of one write."""

    segment: Segment
    offset: int
    size: int
    checksum: int

    def read(self) -> bytes:
        data = disk.read(self.segment.fd, self.size, self.offset)
        if xxh3_64_intdigest(data) != self.checksum:
            raise Damaged(f"Data at byte {self.offset} of {self.segment.path} is damaged.")
        return data


class Entry(NamedTuple):
    record: Record
    payload: Payload | None
    end: int


def open_segments(folder: Path) -> list[Segment]:
    return [Segment(path, os.open(path, os.O_RDWR)) for path in sorted(folder.glob("*.log"))]


def _salt(folder: Path) -> int:
    # Checksums depend on the branch and the position, so no file content can pass for a record.
    return xxh3_64_intdigest(folder.name.encode())


def read_entries(segments: list[Segment], position: int) -> Iterator[Entry]:
    """The intact records from `position` on, up to the first gap. Payloads are not checked."""
    for index, segment in enumerate(segments):
        if index + 1 < len(segments) and segments[index + 1].start <= position:
            continue
        if segment.start > position or disk.read(segment.fd, len(MAGIC), 0) != MAGIC:
            return
        for entry in _read_segment(segment, max(position - segment.start, len(MAGIC))):
            position = entry.end
            yield entry


def _read_segment(segment: Segment, offset: int) -> Iterator[Entry]:
    salt = _salt(segment.path.parent)
    window, window_start = b"", offset
    while True:
        at = offset - window_start
        if at + _HEADER.size > len(window):
            window, window_start, at = disk.read(segment.fd, 16 << 10, offset), offset, 0
            if len(window) < _HEADER.size:
                return
        checksum, size, payload_size, payload_checksum = _HEADER.unpack_from(window, at)
        if size > MAX_RECORD or payload_size > MAX_PAYLOAD:
            return
        size += _HEADER.size
        frame = window[at : at + size]
        if len(frame) < size:
            frame = disk.read(segment.fd, size, offset)
        if xxh3_64_intdigest(frame[8:], salt ^ (segment.start + offset)) != checksum:
            return
        try:
            record = records.decoder.decode(frame[_HEADER.size :])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return
        offset += size
        payload = Payload(segment, offset, payload_size, payload_checksum) if payload_size else None
        offset += payload_size
        yield Entry(record, payload, segment.start + offset)


def synced_position(folder: Path) -> int:
    """A position up to which the log is known to have been durable."""
    with suppress(FileNotFoundError, struct.error):
        position, checksum = _SYNCED.unpack((folder / "synced").read_bytes())
        if checksum == xxh3_64_intdigest(_CHECKSUM.pack(position)):
            return int(position)
    return 0


def _marker(position: int) -> bytes:
    return _SYNCED.pack(position, xxh3_64_intdigest(_CHECKSUM.pack(position)))


def intact_until(folder: Path, position: int) -> int:
    """Where the records that follow `position` end. Short of `synced_position`, it is damage."""
    ends = (entry.end for entry in read_entries(open_segments(folder), position))
    return max(ends, default=position)


def salvage(folder: Path, position: int) -> list[Path]:
    """Let a branch with a damaged log open again, with the changes that precede the damage.

    `position` is the branch's sealed position, and the caller holds the branch's lock.
    Returns the files in which the rest is set aside, or none if the log is sound.
    """
    with disk.explained("salvage the branch's log"):
        end, durable = intact_until(folder, position), synced_position(folder)
        if end >= durable:
            return []
        kept, suffix = [], f"{os.urandom(4).hex()}.damaged"
        for segment in open_segments(folder):
            start, size = max(end - segment.start, 0), os.fstat(segment.fd).st_size
            aside = folder / f"{segment.start + start:016x}-{suffix}"
            if start == 0:
                disk.rename(segment.path, aside)
            elif start < size:  # Recovery cuts the original.
                disk.replace(aside, disk.read(segment.fd, size - start, start))
            else:
                continue
            kept.append(aside)
        if not kept:  # The segments are gone, and only the marker tells of them.
            kept.append(folder / f"synced-{suffix}")
            disk.replace(kept[0], _marker(durable))
        disk.sync_folder(folder)
        disk.replace(folder / "synced", _marker(end))
        return kept


class Log:
    """The writing end. One thread appends at a time; any may sync. Call `recover` first."""

    def __init__(self, folder: Path, position: int) -> None:
        self.folder = folder
        self.position = self.synced = position
        self.failure: OSError | None = None
        self.make_room: Callable[[], bool] = lambda: False
        """Asked when a record without data meets a full disk. True if it freed some space."""
        self._salt = _salt(folder)
        self._segments: list[Segment] = []
        self._tail: Segment | None = None
        self._named = -1  # The start of the newest segment whose name is durable.
        self._syncing = threading.Lock()
        self._marker = -1

    def recover(self) -> Iterator[Entry]:
        """Yield what follows the starting position, then cut off a torn tail."""
        segments = open_segments(self.folder)
        durable = max(synced_position(self.folder), self.position)
        for entry in read_entries(segments, self.position):
            if entry.payload and entry.end > durable:
                try:
                    entry.payload.read()
                except Damaged:
                    break
            self.position = entry.end
            yield entry
        if self.position < durable:
            raise Damaged(
                f"The log in {self.folder} is damaged at position {self.position}, "
                f"and {durable - self.position} bytes of synced changes follow.",
                hint="`cowfs fsck --repair` keeps what precedes it, and sets the rest aside.",
            )
        # What lies past the tear must be gone for good before new records take its positions.
        for segment in segments:
            if segment.start >= self.position:
                disk.remove(segment.path)
                continue
            if os.fstat(segment.fd).st_size > self.position - segment.start:
                disk.truncate(segment.fd, self.position - segment.start)
            # After a failed sync the kernel still serves pages that it will never write.
            offset = max(durable - segment.start, 0)
            while block := disk.read(segment.fd, _BLOCK, offset):
                disk.write(segment.fd, (block,), len(block), offset)
                offset += len(block)
            disk.sync(segment.fd)
            self._segments.append(segment)
        if segments:
            self._sync_names()
        self.synced = self.position
        if self.position > durable:
            with suppress(OSError):
                self._note_synced(self.position)

    def append(self, record: Record, data: Bytes = b"") -> Payload | None:
        position, tail = self.position, self._tail
        body = records.encode(record)
        data_size = len(data)
        if len(body) > MAX_RECORD or data_size > MAX_PAYLOAD:  # It would read as a torn tail.
            raise OSError(errno.EFBIG, "the change is too large for one record")
        try:
            if tail is None or position - tail.start >= FULL_SEGMENT or self.failure:
                tail = self._begin_segment()
                position += len(MAGIC)
            data_checksum = xxh3_64_intdigest(data) if data_size else 0
            frame = _SIZES.pack(len(body), data_size, data_checksum) + body
            checksum = _CHECKSUM.pack(xxh3_64_intdigest(frame, self._salt ^ position))
            offset, size = position - tail.start, len(frame) + 8
            disk.write(tail.fd, (checksum, frame, data), size + data_size, offset)
        except OSError as error:
            self.retract(self.position)
            if error.errno in disk.FULL and not data_size and self.make_room():
                return self.append(record)
            raise
        self.position = position + size + data_size
        return Payload(tail, offset + size, data_size, data_checksum) if data_size else None

    def retract(self, position: int) -> None:
        """Take back the last append, whole or partial, which began at `position`."""
        tail = self._tail
        if tail is None:
            return
        with self._syncing:
            try:
                if self.synced > position:  # Or recovery would take the shorter log for damage.
                    self._note_synced(position)
                    disk.sync(self._marker)
                if position == tail.start:
                    self._tail, self._named = None, -1
                    self._segments.pop()
                    disk.remove(tail.path)
                else:
                    disk.truncate(tail.fd, position - tail.start)
            except OSError as error:
                self.failure = self.failure or error
            self.position = position

    def sync(self) -> None:
        """Make every append so far durable. Callers that wait together share one sync."""
        wanted = self.position
        with self._syncing:
            if self.failure:
                raise OSError(self.failure.errno, self.failure.strerror)
            if self.synced >= min(wanted, self.position):
                return
            position = self.position
            segments = [segment for segment in self._segments if segment.start < position]
            try:
                for segment in reversed(segments):
                    disk.sync(segment.fd)
                    if segment.start <= self.synced:
                        break
                if segments[-1].start > self._named:
                    self._sync_names()
                    self._named = segments[-1].start
            except OSError as error:
                # The kernel may have dropped the pages, so a later success would prove nothing.
                self.failure = error
                raise
            with suppress(OSError):
                self._note_synced(position)

    def roll(self, larger_than: int = 0) -> None:
        """End the current segment, so that it can be deleted once sealed."""
        if self._tail and self.position - self._tail.start > larger_than:
            self._tail = None

    def take_sealed(self, position: int) -> list[Segment]:
        """Give up the segments that end by `position`, for the caller to delete."""
        ends = [segment.start for segment in self._segments[1:]]
        if self._segments and self._tail is None:
            ends.append(self.position)
        count = sum(end <= position for end in ends)
        sealed, self._segments = self._segments[:count], self._segments[count:]
        return sealed

    def close(self) -> None:
        with self._syncing:
            self._segments, self._tail = [], None
            self.failure = OSError(errno.EROFS, "the branch is closed")
            if self._marker >= 0:
                os.close(self._marker)
                self._marker = -1

    def _begin_segment(self) -> Segment:
        if self.failure:
            raise OSError(errno.EROFS, f"the log cannot be written: {self.failure.strerror}")
        path = self.folder / f"{self.position:016x}.log"
        tail = self._tail = Segment(path, disk.create(path))
        self._segments.append(tail)
        disk.write(tail.fd, (MAGIC,), len(MAGIC), 0)
        return tail

    def _sync_names(self) -> None:
        disk.sync_folder(self.folder)
        if self.synced == 0:  # Whoever made these folders may have died before syncing them.
            disk.sync_folder(self.folder.parent)
            disk.sync_folder(self.folder.parent.parent)

    def _note_synced(self, position: int) -> None:
        """Lets recovery tell damage from a torn tail. It needs no sync: an old value is true."""
        self.synced = position
        if self._marker < 0:
            self._marker = os.open(self.folder / "synced", os.O_WRONLY | os.O_CREAT, 0o600)
        disk.write(self._marker, (_marker(position),), _SYNCED.size, 0)
