"""Turn a layer into a sealed tree. Only the ranges that it changed are cut and hashed."""

import logging
from collections.abc import Iterable, Iterator
from operator import itemgetter

from cowfs.errors import Damaged
from cowfs.tree import sealed
from cowfs.tree.extents import LOST, Chunk, Extent, Reader, Writes
from cowfs.tree.inode import Inode
from cowfs.tree.layer import Layer
from cowfs.tree.sealed import SealedTree
from cowfs.tree.segments import Payload
from cowfs_store import disk
from cowfs_store.btree import Update
from cowfs_store.chunks import MAX_CHUNK, MIN_CHUNK, cut
from cowfs_store.disk import Bytes
from cowfs_store.objects import Objects
from cowfs_store.packs import encode_entry

logger = logging.getLogger("cowfs")


def fold(layer: Layer) -> SealedTree:
    """Call inside `Objects.writing`. The layer must lie on a sealed tree, and is used up."""
    base = layer.below
    assert isinstance(base, SealedTree)
    reader = Reader(base.forest.objects)
    updates: list[Update] = []
    for ino, inode in layer.inodes.items():
        if not inode.links and ino in layer.unnamed:
            continue
        if writes := layer.writes.get(ino):
            updates += _fold_content(layer, base, inode, writes, reader)
        updates.append((sealed.inode_key(ino), sealed.encode_inode(inode)))
    for ino in layer.deleted:
        updates.append((sealed.inode_key(ino), None))
        gone = base.inode(ino)
        if gone.allocated and not gone.chunk:
            updates += _keyed(ino, base.chunks(gone, 0, gone.size), delete=True).items()
    for parent, entries in layer.entries.items():
        for name, ino in entries.items():
            updates.append((sealed.entry_key(parent, name), ino.to_bytes(8) if ino else None))
    updates.sort(key=itemgetter(0))
    return SealedTree(base.forest, base.forest.update(base.root, updates))


def _fold_content(
    layer: Layer, base: SealedTree, inode: Inode, writes: Writes, reader: Reader
) -> Iterable[Update]:
    """Update the inode's `chunk` and `allocated`; return the changes to its extents."""
    old = None if layer.is_new(inode.ino) else base.inode(inode.ino)
    if not old and len(writes.extents) == 1:  # Most new files are one chunk that is stored already.
        start, end, source, _ = writes.extents[0]
        if isinstance(source, Chunk) and source.size == end - start == inode.size:
            inode.chunk, inode.allocated = source.digest, source.size
            return ()
    replaced: list[tuple[int, Chunk]] = []
    start, end = 0, inode.size
    if old:
        end = max(old.size, inode.size)
        if min(old.size, inode.size) > MAX_CHUNK:  # Only small files can change their form.
            edges = [writes.extents[0][0], writes.extents[-1][1]] if writes.extents else []
            if not old.size == inode.size == writes.floor:
                edges += [writes.floor, end]
            start, end = max(min(edges, default=0) - 1, 0), max(edges, default=0)
        replaced = list(base.chunks(old, start, end))
        if replaced:
            start = min(start, replaced[0][0])
            end = max(end, replaced[-1][0] + replaced[-1][1].size)
    extents = layer.extents(inode.ino, start, min(end, inode.size))
    chunks = list(_rechunk(extents, reader, old.size if old else -1))

    kept = old.allocated - sum(chunk.size for _, chunk in replaced) if old else 0
    inode.allocated = kept + sum(chunk.size for _, chunk in chunks)
    updates = _keyed(inode.ino, replaced, delete=True) if old and not old.chunk else {}
    if len(chunks) == 1 and chunks[0][1].size == inode.size:
        inode.chunk = chunks[0][1].digest
    else:
        inode.chunk = b""
        updates.update(_keyed(inode.ino, chunks))
    return updates.items()


def _keyed(
    ino: int, chunks: Iterable[tuple[int, Chunk]], *, delete: bool = False
) -> dict[bytes, bytes | None]:
    return {
        sealed.extent_key(ino, offset + chunk.size): None if delete else sealed.extent_value(chunk)
        for offset, chunk in chunks
    }


def _rechunk(
    extents: Iterable[Extent], reader: Reader, old_end: int
) -> Iterator[tuple[int, Chunk]]:
    """Keep whole chunks, and cut each unbroken run of anything else anew."""
    run: list[Extent] = []
    held: tuple[int, Chunk] | None = None
    for extent in extents:
        start, end, source, _ = extent
        whole = source if isinstance(source, Chunk) and source.size == end - start else None
        if held:
            offset, chunk = held
            # A short or final chunk joins what follows, or appends would leave many tiny ones.
            loose = chunk.size < MIN_CHUNK or start == old_end
            if loose and not whole and offset + chunk.size == start:
                run.append((offset, start, chunk, 0))
            else:
                yield held
            held = None
        if run and (whole or run[-1][1] != start):
            yield from _store_run(run, reader)
            run = []
        if whole:
            held = start, whole
        else:
            run.append(extent)
    if held:
        yield held
    if run:
        yield from _store_run(run, reader)


def _store_run(run: list[Extent], reader: Reader) -> Iterator[tuple[int, Chunk]]:
    remaining = iter(run)
    damaged: list[Extent] = []

    def intact() -> Iterator[Bytes]:
        for extent in remaining:
            try:
                yield reader.piece(extent)
            except Damaged as error:
                if isinstance(extent[2], Payload):  # If the disk has refused it, this says so.
                    disk.sync(extent[2].segment.fd)
                # One bad range must not stop every other file from being sealed.
                logger.error("Sealing around a damaged range: %s", error)
                damaged.append(extent)
                return

    start = run[0][0]
    while True:
        yield from store_blocks(reader.objects, start, intact())
        if not damaged:
            return
        lost_from, start, source, _ = damaged.pop()
        if isinstance(source, Chunk) and source.size == start - lost_from:
            yield lost_from, source  # With its address, a replica can still heal it.
            continue
        for offset in range(lost_from, start, MAX_CHUNK):
            yield offset, Chunk(LOST, min(MAX_CHUNK, start - offset))


def store_blocks(
    objects: Objects, offset: int, blocks: Iterable[Bytes]
) -> Iterator[tuple[int, Chunk]]:
    """Cut and store a stream that begins at `offset` of its file."""
    for pieces in cut(blocks):
        objects.put_all(pieces, encode_entry)
        for digest, data in pieces:
            yield offset, Chunk(digest, len(data))
            offset += len(data)
