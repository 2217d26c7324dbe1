"""Tar streams in files: plain, gzip or zstd."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, Literal, cast

import zstandard
from xxhash import xxh3_128

from cowfs.errors import StorageFailed
from cowfs_store import disk

Compression = Literal["gzip", "zstd"] | None
UNREADABLE = (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError)
_GZIP_FRAMING = 31  # zlib's own gzip header holds no name and no time.
_SKIPPABLE_FRAME = b"P*M\x18"  # pzstd begins with one.
_PIECE = 1 << 18
_SYNC_AHEAD = 8 << 20


def write(path: Path, blocks: Iterable[bytes], compression: Compression) -> None:
    """Write a new file, sync it, and check that it reads back as `blocks`."""
    written = xxh3_128()

    def hashed() -> Iterator[bytes]:
        for block in blocks:
            written.update(block)
            yield block

    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        size = started = 0
        for piece in _compressed(hashed(), compression):
            disk.write(fd, (piece,), len(piece), size)
            size += len(piece)
            if size - started >= _SYNC_AHEAD:
                # On dirty pages this only starts the write-out, so the sync has little left to do.
                os.posix_fadvise(fd, started, size - started, os.POSIX_FADV_DONTNEED)
                started = size
        disk.sync(fd)
    finally:
        os.close(fd)
    found = xxh3_128()
    with suppress(*UNREADABLE), path.open("rb") as file, unpacked(file) as stream:
        while piece := stream.read(_PIECE):
            found.update(piece)
        if found.digest() == written.digest():
            return
    raise misread()


def misread() -> StorageFailed:
    return StorageFailed(
        "The export did not read back as it was written.",
        hint="Check that disk, or choose another. An earlier export is still in place.",
    )


@contextmanager
def unpacked(file: BufferedReader) -> Iterator[IO[bytes]]:
    """The first bytes tell the compression."""
    magic = file.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b\x08"):
        with gzip.GzipFile(fileobj=file) as stream:
            yield cast(IO[bytes], stream)
    elif magic in (zstandard.FRAME_HEADER, _SKIPPABLE_FRAME):
        unpacker = zstandard.ZstdDecompressor()
        with unpacker.stream_reader(file, read_across_frames=True, closefd=False) as frames:
            yield frames
    else:
        yield file


def _compressed(blocks: Iterable[bytes], compression: Compression) -> Iterator[bytes]:
    if compression is None:
        yield from blocks
        return
    packer = (
        zlib.compressobj(wbits=_GZIP_FRAMING)
        if compression == "gzip"
        else zstandard.ZstdCompressor(write_checksum=True).compressobj()
    )
    yield from map(packer.compress, blocks)
    yield packer.flush()
