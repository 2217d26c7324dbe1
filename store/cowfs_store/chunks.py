"""Where content is cut, and how a piece is addressed."""

from collections.abc import Iterable, Iterator

from blake3 import blake3
from pyfastcdc import FastCDC

from cowfs_store.disk import Bytes

Digest = bytes
DIGEST_SIZE = 32

MIN_CHUNK = 16 << 10
AVERAGE_CHUNK = 32 << 10
MAX_CHUNK = 128 << 10


def address(data: Bytes) -> Digest:
    return blake3(data).digest()


def cut(blocks: Iterable[Bytes]) -> Iterator[Bytes]:
    """Cut a stream by content. The cuts do not depend on how it was split into blocks."""
    rest: Bytes = b""
    for block in blocks:
        rest = b"".join((rest, block)) if rest else block
        if len(rest) > 2 * MAX_CHUNK:
            # The last piece was ended by the block, not by its content.
            *whole, rest = _pieces(rest)
            yield from whole
    if len(rest) > MIN_CHUNK:
        yield from _pieces(rest)
    elif rest:
        yield rest


def _pieces(data: Bytes) -> list[memoryview]:
    view = memoryview(data)
    cutter = FastCDC(AVERAGE_CHUNK, min_size=MIN_CHUNK, max_size=MAX_CHUNK)
    return [view[piece.offset : piece.offset + piece.length] for piece in cutter.cut_buf(view)]
