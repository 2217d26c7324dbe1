"""Where content is cut, and how a piece is addressed."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

from blake3 import blake3
from pyfastcdc import FastCDC

from cowfs_store.disk import Bytes

Digest = bytes
DIGEST_SIZE = 32

MIN_CHUNK = 16 << 10
MAX_CHUNK = 128 << 10
_FINE = FastCDC(32 << 10, min_size=MIN_CHUNK, max_size=MAX_CHUNK)
# Deep in a large file, bytes that look random are seldom edited, and long chunks halve the work.
_COARSE = FastCDC(80 << 10, min_size=80 << 10, max_size=MAX_CHUNK, normalized_chunking=2)
DEEP = 64 << 20
_VALUES = bytes(range(256))
_SAMPLE, _MOST_MISSING = 256, 115  # So many random bytes lack about 94 of the values.
_PART = 1 << 20

Piece = tuple[Digest, Bytes]


def address(data: Bytes) -> Digest:
    return blake3(data).digest()


def cut(blocks: Iterable[Bytes], offset: int = 0) -> Iterator[list[Piece]]:
    """Cut a stream that begins at `offset` of its file. How it is split into blocks has no effect.

    In a long stream a second thread cuts and hashes the next part while the caller stores one.
    """
    rest: Bytes = b""
    ready: list[Piece] = []
    with ExitStack() as stack:
        pool = None
        for part, is_last in _parts(blocks):
            work = partial(_pieces, [rest, *part], offset, whole=is_last)
            if ready and not is_last:
                with suppress(RuntimeError):  # No thread is to be had, as in an `atexit` function.
                    pool = pool or stack.enter_context(ThreadPoolExecutor(1))
                    work = partial(pool.submit(work).result)
            if ready:
                yield ready
            ready, rest, offset = work()
    if ready:
        yield ready


def _parts(blocks: Iterable[Bytes]) -> Iterator[tuple[list[Bytes], bool]]:
    part: list[Bytes] = []
    size = 0
    for block in blocks:
        part.append(block)
        if (size := size + len(block)) >= _PART:
            yield part, False
            part, size = [], 0
    yield part, True


def _pieces(blocks: list[Bytes], offset: int, *, whole: bool) -> tuple[list[Piece], Bytes, int]:
    """Unless the blocks are all that is left, the last piece is given back, with its offset."""
    data = b"".join(blocks)
    if len(data) <= MIN_CHUNK:
        return [(address(data), data)] if data else [], b"", offset
    rest, pieces = memoryview(data), list[Piece]()
    while rest:
        is_coarse = offset >= DEEP and len(_VALUES.translate(None, rest[:_SAMPLE])) <= _MOST_MISSING
        size = next((_COARSE if is_coarse else _FINE).cut_buf(rest)).length
        if size == len(rest) and not whole:
            break
        pieces.append((address(piece := rest[:size]), piece))
        rest, offset = rest[size:], offset + size
    return pieces, bytes(rest), offset
