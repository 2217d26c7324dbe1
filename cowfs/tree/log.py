"""A branch's log: every change, appended before the kernel gets its reply.

An append goes straight to the last segment, or during a burst into the buffer. The buffer's
stretch ends at the next direct append, so entries reach a segment in order. Anything that needs
a direct append (a sync, a roll, a retraction, a failure) only has to zero `_buffer_until`.
"""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from cowfs.errors import Damaged
from cowfs.tree import buffer
from cowfs.tree.buffer import Buffer
from cowfs.tree.records import Record, encode
from cowfs.tree.segments import (
    CHECKSUM,
    MAGIC,
    MAX_PAYLOAD,
    MAX_RECORD,
    SIZES,
    Entry,
    Payload,
    Segment,
    marker,
    open_segments,
    read_entries,
    salt_of,
    synced_position,
)
from cowfs_store import disk
from cowfs_store.disk import Bytes

FULL_SEGMENT = 64 << 20
BURST = 32
"""After so many appends with no sync between them, the next go through the buffer."""
_PATIENCE = 10_000  # Appends until a buffer that could not be had is tried again.
_BLOCK = 1 << 20


class Log:
    """The writing end. One thread appends at a time; any may sync. Call `recover` first."""

    def __init__(self, folder: Path, position: int) -> None:
        self.folder = folder
        self.position = self.synced = position
        self.failure: OSError | None = None
        self.make_room: Callable[[], bool] = lambda: False
        """Asked when a record without data meets a full disk. True if it freed some space."""
        self._salt = salt_of(folder)
        self._segments: list[Segment] = []
        self._tail: Segment | None = None
        self._named = -1  # The start of the newest segment whose name is durable.
        self._syncing = threading.Lock()
        self._marker = -1
        self._buffer: Buffer | None = None
        self._buffer_until = 0  # Appends that end by this position go into the buffer.
        self._burst = 0  # Direct appends since the last sync.

    def recover(self) -> Iterator[Entry]:
        """Yield what follows the starting position, then cut off a torn tail."""
        segments = open_segments(self.folder)
        durable = max(synced_position(self.folder), self.position)
        yield from self._intact(segments, durable)
        if self.position < durable:
            raise Damaged(
                f"The log in {self.folder} is damaged at position {self.position}, "
                f"and {durable - self.position} bytes of synced changes follow.",
                hint="`cowfs fsck --repair` keeps what precedes it, and sets the rest aside.",
            )
        begun = [segment for segment in segments if segment.start < self.position]
        if begun and (rest := buffer.left_from(self.folder, self.position)):
            disk.write(begun[-1].fd, (rest,), len(rest), self.position - begun[-1].start)
            yield from self._intact(begun[-1:], durable)
        # What lies past the tear must be gone for good before new records take its positions.
        for segment in segments:
            if segment.start >= self.position:
                disk.remove(segment.path)
                continue
            if os.fstat(segment.fd).st_size > self.position - segment.start:
                disk.truncate(segment.fd, self.position - segment.start)
            # After a failed sync the kernel still serves pages that it will never write.
            if magic := disk.read(segment.fd, len(MAGIC), 0):  # No seal makes this durable.
                disk.write(segment.fd, (magic,), len(magic), 0)
            offset = max(durable - segment.start, 0)
            while block := disk.read(segment.fd, _BLOCK, offset):
                disk.write(segment.fd, (block,), len(block), offset)
                offset += len(block)
            disk.sync(segment.fd)
            self._segments.append(segment)
        if buffer.delete(self.folder) or segments:
            self._sync_names()
        self.synced = self.position
        if self.position > durable:
            with suppress(OSError):
                self._note_synced(self.position)

    def append(self, record: Record, data: Bytes = b"") -> Payload | None:
        body, data_size = encode(record), len(data)
        data_checksum = xxh3_64_intdigest(data) if data_size else 0
        frame = SIZES.pack(len(body), data_size, data_checksum) + body
        position, tail = self.position, self._tail
        end = position + CHECKSUM.size + len(frame) + data_size
        if end <= self._buffer_until and tail and tail.buffer:
            add = tail.buffer.add
            add(CHECKSUM.pack(xxh3_64_intdigest(frame, self._salt ^ position)) + frame)
            add(data)
            self.position = end
        elif len(body) > MAX_RECORD or data_size > MAX_PAYLOAD:  # It would read as a torn tail.
            raise OSError(errno.EFBIG, "the change is too large for one record")
        else:
            tail = self._write(frame, data)
        if not data_size:
            return None
        return Payload(tail, self.position - data_size - tail.start, data_size, data_checksum)

    def retract(self, position: int) -> None:
        """Take back the last append, whole or partial, which began at `position`."""
        tail = self._tail
        if tail is None:
            return
        with self._syncing:
            self._buffer_until = 0
            if tail.buffer:
                tail.buffer.retract(position)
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
            self._burst = self._buffer_until = 0
            self._write_out(position)
            segments = [segment for segment in self._segments if segment.start < position]
            try:
                for segment in reversed(segments):
                    disk.sync(segment.fd)
                    if segment.start <= self.synced:
                        break
                if segments and segments[-1].start > self._named:
                    self._sync_names()
                    self._named = segments[-1].start
            except OSError as error:
                # The kernel may have dropped the pages, so a later success would prove nothing.
                self.failure, self._buffer_until = error, 0
                raise
            with suppress(OSError):
                self._note_synced(position)

    def publish(self, position: int) -> None:
        """Let a sealer read up to `position`. Sealing makes that durable, so no sync is owed."""
        if self.failure or not self.synced:  # The first sync makes the branch's folder durable.
            self.sync()
        self._write_out(position)

    def note_sealed(self, position: int) -> None:
        """The store has all that precedes `position`, which so need never reach the disk here."""
        with self._syncing, suppress(OSError):
            if position > self.synced:  # If that commit is ever lost, recovery must miss it.
                self._note_synced(position)

    @property
    def segments(self) -> list[Segment]:
        return list(self._segments)

    def entries(self, position: int) -> Iterator[Entry]:
        """Read back what follows `position`, synced or not."""
        self._write_out(self.position)
        return read_entries(open_segments(self.folder), position)

    def roll(self, larger_than: int = 0) -> None:
        """End the current segment, so that it can be deleted once sealed."""
        if self._tail and self.position - self._tail.start > larger_than:
            self._tail, self._buffer_until = None, 0

    def take_sealed(self, position: int) -> list[Segment]:
        """Give up the segments that end by `position`, for the caller to delete."""
        ends = [segment.start for segment in self._segments[1:]]
        if self._segments and self._tail is None:
            ends.append(self.position)
        count = sum(end <= position for end in ends)
        sealed, self._segments = self._segments[:count], self._segments[count:]
        return sealed

    def delete_buffer(self) -> None:
        """It keeps copies of old entries, which must not outlive their segments."""
        self._end_buffering()
        self._buffer = None
        buffer.delete(self.folder)

    def close(self) -> None:
        with self._syncing:
            self._segments, self._tail, self._buffer = [], None, None
            self.failure = OSError(errno.EROFS, "the branch is closed")
            if self._marker >= 0:
                os.close(self._marker)
                self._marker = -1

    def _intact(self, segments: list[Segment], durable: int) -> Iterator[Entry]:
        for entry in read_entries(segments, self.position):
            if entry.payload and entry.end > durable:
                try:
                    entry.payload.read()
                except Damaged:
                    return
            self.position = entry.end
            yield entry

    def _write(self, frame: bytes, data: Bytes) -> Segment:
        """Append straight to the segment."""
        self._end_buffering()
        position, tail = self.position, self._tail
        size = CHECKSUM.size + len(frame) + len(data)
        try:
            if tail is None or position - tail.start >= FULL_SEGMENT or self.failure:
                tail = self._begin_segment()
                position += len(MAGIC)
            checksum = CHECKSUM.pack(xxh3_64_intdigest(frame, self._salt ^ position))
            disk.write(tail.fd, (checksum, frame, data), size, position - tail.start)
        except OSError as error:
            self.retract(self.position)
            if error.errno in disk.FULL and not data and self.make_room():
                return self._write(frame, data)
            raise
        self.position = position + size
        self._burst += 1
        if self._burst > BURST and size <= buffer.LARGEST_ENTRY:
            self._begin_buffering(tail)
        return tail

    def _begin_buffering(self, tail: Segment) -> None:
        try:
            if buffer.has_room(self.folder):
                self._buffer = self._buffer or Buffer(self.folder)
                self._buffer_until = self._buffer.begin(tail, self.position)
                return
        except OSError:  # It only saves time.
            pass
        self._burst = -_PATIENCE

    def _end_buffering(self) -> None:
        self._buffer_until = 0
        if (held := self._buffer) and held.segment:
            self._write_out(self.position)
            held.end()

    def _write_out(self, position: int) -> None:
        try:
            if held := self._buffer:
                held.write_out(position)
        except OSError as error:
            if error.errno not in disk.FULL or not self.make_room():
                raise
            self._write_out(position)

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
        disk.write(self._marker, (note := marker(position),), len(note), 0)
