"""Append-only files of compressed objects. Each entry describes itself, so packs alone
can rebuild the index."""

import errno
import os
import re
import struct
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

import zstandard
from xxhash import xxh3_64_intdigest

from cowfs_store import disk
from cowfs_store.chunks import DIGEST_SIZE, MAX_CHUNK, MIN_CHUNK, Digest, address
from cowfs_store.disk import Bytes
from cowfs_store.errors import Damaged

MAGIC = b"cowpack1"
FULL_PACK = 64 << 20
MAX_OBJECT = 32 << 20
RAW, ZSTD = 0, 1

_FIELDS = struct.Struct("<32sBII")  # digest, codec, stored size, plain size
_CHECK = struct.Struct("<I")
HEADER_SIZE = _FIELDS.size + _CHECK.size
_BUFFER, _MOST_PARTS, _BULK = 1 << 20, 256, 8 << 20
_LONG_RUN = 96 << 10
_SAMPLE = 2 << 10
_size_of = itemgetter(1)
_Data = TypeVar("_Data", bytes, memoryview)
_LIKELY_FIELDS = re.compile(rb"[\0\1](?=...[\0-\2]...[\0-\2])(?!\0{8})", re.DOTALL)


class Location(NamedTuple):
    """Where an entry lies, header included."""

    pack: int
    offset: int
    size: int


class Header(NamedTuple):
    digest: Digest
    codec: int
    stored_size: int
    plain_size: int


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress
        self.in_vain = False
        """The last large object did not shrink, so the next is judged by a sample."""


_codecs = _Codecs()


def pack_path(folder: Path, pack: int) -> Path:
    return folder / f"{pack:016x}.pack"


def sizes(folder: Path) -> dict[int, int]:
    """The size of each pack's file."""
    found = {}
    for name in os.listdir(folder):
        if re.fullmatch(r"[0-9a-f]{16}\.pack", name):
            with suppress(FileNotFoundError):
                found[int(name[:16], 16)] = os.stat(f"{folder}/{name}").st_size
    return found


def encode_entry(digest: Digest, data: Bytes) -> bytes:
    stored = _compressed(data)
    codec = RAW if stored is data else ZSTD
    fields = _FIELDS.pack(digest, codec, len(stored), len(data))
    return b"".join((fields, _CHECK.pack(xxh3_64_intdigest(fields) & 0xFFFFFFFF), stored))


def _compressed(data: Bytes) -> Bytes:
    """`data` itself if that is no longer."""
    codecs, size = _codecs, len(data)
    large = size >= MIN_CHUNK
    if large and codecs.in_vain and len(codecs.compress(data[size // 2 :][:_SAMPLE])) >= _SAMPLE:
        return data
    stored = codecs.compress(data)
    if large:
        codecs.in_vain = len(stored) >= size
    return stored if len(stored) < size else data


def decode_header(entry: bytes) -> Header:
    fields = entry[: _FIELDS.size]
    if entry[_FIELDS.size : HEADER_SIZE] != _CHECK.pack(xxh3_64_intdigest(fields) & 0xFFFFFFFF):
        raise Damaged("A pack entry's header is damaged.")
    header = Header(*_FIELDS.unpack(fields))
    if not header.stored_size <= header.plain_size <= MAX_OBJECT:
        raise Damaged("A pack entry is larger than any that cowfs writes.")
    return header


def decode_entry(digest: Digest, entry: bytes) -> bytes:
    """The object's bytes, proven to be those that `digest` names."""
    data = decode_chunk(digest, entry[HEADER_SIZE:], decode_header(entry).plain_size, MAX_OBJECT)
    if data is None:
        raise Damaged(f"Object {digest.hex()[:16]} is damaged.")
    return data


def read_entry(folder: Path, location: Location) -> bytes:
    # No descriptor is kept, or a live mount would hold on to the space that gc frees.
    fd = os.open(f"{folder}/{location.pack:016x}.pack", os.O_RDONLY)
    try:
        return disk.read(fd, location.size, location.offset)
    finally:
        os.close(fd)


def read_chunks(
    folder: Path, places: Iterable[tuple[Digest, tuple[int, int, int]]]
) -> dict[Digest, Bytes]:
    """Those chunks that read back right. Neighbours take one read."""
    runs: dict[int, list[tuple[int, list[tuple[Digest, int]]]]] = defaultdict(list)
    follows = None
    for digest, (pack, offset, size) in places:
        if HEADER_SIZE < size <= HEADER_SIZE + MAX_CHUNK:
            if (pack, offset) != follows:
                runs[pack].append((offset, []))
            runs[pack][-1][1].append((digest, size))
            follows = pack, offset + size
    found: dict[Digest, Bytes] = {}
    for pack, stretches in runs.items():
        path = f"{folder}/{pack:016x}.pack"
        with suppress(OSError, OverflowError, struct.error), disk.opened(path) as fd:
            for offset, run in stretches:
                size = sum(map(_size_of, run))
                if size >= _LONG_RUN:  # A new descriptor has no read-ahead of its own yet.
                    disk.read_ahead(fd, offset + size, 4 * size)
                _decode_run(disk.read(fd, size, offset), run, found)
    return found


def _decode_run(entries: bytes, run: list[tuple[Digest, int]], found: dict[Digest, Bytes]) -> None:
    view, at = memoryview(entries), 0
    for digest, size in run:
        plain_size = _FIELDS.unpack_from(entries, at)[-1]
        if data := decode_chunk(digest, view[at + HEADER_SIZE : at + size], plain_size):
            found[digest] = data
        at += size


def decode_chunk(
    digest: Digest, stored: _Data, size: int, limit: int = MAX_CHUNK
) -> _Data | bytes | None:
    """None if it is damaged. The address vouches for it, so its header needs no check."""
    data: _Data | bytes = stored
    try:
        # zstd trusts the size that a frame declares, so compare it first.
        if len(stored) != size and zstandard.frame_content_size(stored) == size <= limit:
            data = _codecs.decompress(stored)
    except zstandard.ZstdError:
        return None
    return data if len(data) == size and address(data) == digest else None


def scan(folder: Path, pack: int) -> Iterator[tuple[Digest, Location]]:
    """The entries that a pack's headers announce, unverified. Damaged stretches are skipped."""
    with disk.opened(pack_path(folder, pack)) as fd:
        offset, end = len(MAGIC), os.fstat(fd).st_size
        while offset + HEADER_SIZE <= end:
            try:
                header = decode_header(disk.read(fd, HEADER_SIZE, offset))
            except (Damaged, OSError):
                # What follows may be file content that looks like a pack, so trust no length.
                yield from _search(fd, pack, offset + 1, end)
                return
            yield header.digest, Location(pack, offset, HEADER_SIZE + header.stored_size)
            offset += HEADER_SIZE + header.stored_size


def _search(fd: int, pack: int, start: int, end: int) -> Iterator[tuple[Digest, Location]]:
    stride = 64 << 10
    for base in range(start, end, stride):
        with suppress(OSError):
            window = disk.read(fd, stride + HEADER_SIZE - 1, base)
            for found in _LIKELY_FIELDS.finditer(window, DIGEST_SIZE):
                at = found.start() - DIGEST_SIZE
                with suppress(Damaged):
                    header = decode_header(window[at : at + HEADER_SIZE])
                    yield header.digest, Location(pack, base + at, HEADER_SIZE + header.stored_size)


class PackWriter:
    """Appends to one new pack. Only the process that created a pack ever appends to it."""

    def __init__(self, folder: Path) -> None:
        self.pack = int.from_bytes(os.urandom(8))
        self.path = pack_path(folder, self.pack)
        self.size = len(MAGIC)
        self._fd: int | None = disk.create(self.path)
        self._unwritten, self._written = [MAGIC], 0
        self._named, self._trusted = False, True
        self._kept = self._unsynced_entries = 0

    def append(self, entry: bytes) -> Location:
        location = Location(self.pack, self.size, len(entry))
        self._unwritten.append(entry)
        self._unsynced_entries += 1
        self.size += len(entry)
        if (size := self.size - self._written) >= _BUFFER:
            # This starts the write-out, so no checkpoint's sync queues behind a whole pack.
            disk.write_ahead(self.write_out(), self.size - size, size)
        return location

    def write_out(self) -> int:
        """Make the appended entries readable. Returns the descriptor."""
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDWR)
        if parts := self._unwritten:
            parts = parts if len(parts) <= _MOST_PARTS else [b"".join(parts)]
            disk.write(self._fd, parts, self.size - self._written, self._written)
            self._unwritten, self._written = [], self.size
        return self._fd

    def sync(self) -> None:
        if not self._trusted:  # The kernel may have dropped the pages, so success proves nothing.
            raise OSError(errno.EIO, "an earlier sync of the pack failed")
        fd, self._trusted = self.write_out(), False
        disk.sync(fd)
        if not self._named:
            disk.sync_folder(self.path.parent)
        self._named = self._trusted = True
        if self.size - self._kept >= max(_BULK, self._unsynced_entries * MIN_CHUNK):
            # Large files are cached where they were written. Twice would push all else out.
            disk.write_ahead(fd, 0, 0)
        self._kept, self._unsynced_entries = self.size, 0

    def abandon(self) -> None:
        """Give back all that follows the last sync, or one failed write would fill the disk."""
        with suppress(OSError):
            if not self._kept:
                disk.remove(self.path)
            elif self._fd is not None:
                disk.truncate(self._fd, self._kept)
        self.close()

    def close(self) -> None:
        """Let go of the descriptor; a later append opens the pack again."""
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
