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
AVERAGE_CHUNK = 32 << 10
MAX_CHUNK = 128 << 10
_PART = 1 << 20

Piece = tuple[Digest, Bytes]


def address(data: Bytes) -> Digest:
    return blake3(data).digest()


def cut(blocks: Iterable[Bytes]) -> Iterator[list[Piece]]:
    """Cut a stream by content. The cuts do not depend on how it was split into blocks.

    In a long stream a second thread cuts and hashes the next part while the caller stores one.
    """
    rest: Bytes = b""
    ready: list[Piece] = []
    with ExitStack() as stack:
        pool = None
        for part, is_last in _parts(blocks):
            work = partial(_pieces, [rest, *part], whole=is_last)
            if ready and not is_last:
                with suppress(RuntimeError):  # No thread is to be had, as in an `atexit` function.
                    pool = pool or stack.enter_context(ThreadPoolExecutor(1))
                    work = partial(pool.submit(work).result)
            if ready:
                yield ready
            ready, rest = work()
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


def _pieces(blocks: list[Bytes], *, whole: bool) -> tuple[list[Piece], Bytes]:
    """Unless the blocks are all that is left, the last piece is given back: its end is theirs."""
    data = b"".join(blocks)
    if len(data) <= MIN_CHUNK:
        return [(address(data), data)] if data else [], b""
    view = memoryview(data)
    cutter = FastCDC(AVERAGE_CHUNK, min_size=MIN_CHUNK, max_size=MAX_CHUNK)
    found = [view[piece.offset : piece.offset + piece.length] for piece in cutter.cut_buf(view)]
    rest = b"" if whole else bytes(found.pop())
    return [(address(piece), piece) for piece in found], rest
