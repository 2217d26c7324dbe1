"""Immutable objects by BLAKE3 address: file chunks and tree nodes alike."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

from cowfs_store import disk, locks, packs
from cowfs_store.chunks import Digest, Piece, address
from cowfs_store.disk import Bytes
from cowfs_store.errors import Damaged, Error
from cowfs_store.index import Index
from cowfs_store.packs import Location, PackWriter

_REMEMBERED = 4096
_BURST = 0.002


class Missing(Damaged):
    """No pack in this store holds the object."""

    def __init__(self, digest: Digest) -> None:
        super().__init__(f"Object {digest.hex()[:16]} is missing from the store.")
        self.digest = digest


class _Batch(threading.local):
    """What this thread has written and not yet indexed."""

    def __init__(self) -> None:
        self.open = False
        self.pack: PackWriter | None = None
        self.pending: dict[Digest, Location] = {}
        self.proven: set[Digest] = set()
        self.epoch, self.vetted_until = 0, 0.0
        self.flushing: Future[None] | None = None
        """Until it is done, another thread has `pack` and `pending`."""

    def reset(self) -> None:
        self.open, self.pack, self.flushing = False, None, None
        self.pending, self.proven = {}, set()


class Objects:
    def __init__(self, store: Path) -> None:
        self.folder = store / "packs"
        self.lock_path = store / "gc.lock"
        self.index = Index(store / "index.mdb")
        self.elsewhere: Callable[[Digest], bytes | None] | None = None
        """Gives the entry of an object that no local pack holds, as for a lazy clone."""
        self._batch = _Batch()
        self._idle_packs: list[tuple[PackWriter, int]] = []

    def get(self, digest: Digest) -> bytes:
        """The object's verified bytes."""
        return packs.decode_entry(digest, self.entry(digest))

    def at_hand(self, digests: Iterable[Digest]) -> dict[Digest, Bytes]:
        """Many verified chunks at once. For one that is left out, `get` tries harder."""
        try:
            with self.index.finding() as find:
                places = [(digest, place) for digest in digests if (place := find(digest))]
        except Error:
            return {}
        return packs.read_chunks(self.folder, places)

    def entry(self, digest: Digest) -> bytes:
        """The object as its pack holds it, unverified."""
        batch = self._batch
        location = batch.pending.get(digest)
        if location and batch.pack:
            batch.pack.write_out()
        tried = None
        while (location := location or self.index.find(digest)) != tried and location:
            with suppress(FileNotFoundError):
                entry = packs.read_entry(self.folder, location)
                if len(entry) == location.size:
                    return entry
            tried, location = location, None  # gc may have moved it since the look-up.
        if self.elsewhere and (fetched := self.elsewhere(digest)):
            return fetched
        raise Missing(digest)

    def has(self, digest: Digest) -> bool:
        return digest in self._batch.pending or self.index.find(digest) is not None

    def is_fresh(self, digest: Digest) -> bool:
        """Whether this thread has just written the object, and the index may not know yet."""
        return digest in self._batch.pending

    def is_intact(self, digest: Digest) -> bool:
        """Whether the index leads to a local copy that reads back right."""
        batch, now = self._batch, monotonic()
        # No repair can replace the index during a batch, so a burst of look-ups shares one check.
        just_vetted = batch.open and now < batch.vetted_until
        try:
            location = self.index.find(digest, just_vetted=just_vetted)
            if not just_vetted:
                batch.vetted_until = now + _BURST
            if location:
                packs.decode_entry(digest, packs.read_entry(self.folder, location))
        except (Damaged, OSError):
            return False
        return location is not None

    def put(self, data: Bytes) -> Digest:
        """Store `data` unless an intact copy is there already. Call inside `writing`."""
        if len(data) > packs.MAX_OBJECT:
            raise Error(f"An object of {len(data)} bytes is past the limit of {packs.MAX_OBJECT}.")
        if not self._is_kept(digest := address(data)):
            self.put_entry(digest, packs.encode_entry(digest, data))
        return digest

    def put_all(self, pieces: list[Piece], encode: Callable[[Digest, Bytes], bytes]) -> None:
        """`put` for chunks whose addresses are known. `encode` makes a new one's entry."""
        absent: set[Digest] = set()
        if len(pieces) > 1:
            with suppress(Damaged), self.index.finding() as find:
                absent = {digest for digest, _ in pieces if not find(digest)}
        for digest, data in pieces:
            if not (self.is_fresh(digest) if digest in absent else self._is_kept(digest)):
                self.put_entry(digest, encode(digest, data))

    def put_entry(self, digest: Digest, entry: bytes) -> None:
        """Append an encoded entry, replacing any earlier copy in the index."""
        batch = self._batch
        assert batch.open, "objects are written inside Objects.writing()"
        if batch.flushing:
            batch.flushing.result()
        if batch.pack is None:
            batch.pack = self._next_pack()
        batch.pending[digest] = batch.pack.append(entry)
        if batch.pack.size >= packs.FULL_PACK:
            self.flush()

    def flush(self) -> None:
        """Make this thread's objects durable: the pack first, then the index that points to it."""
        batch = self._batch
        if batch.flushing:
            batch.flushing.result()
        if pack := batch.pack:
            self._make_durable(pack, batch.pending)
            self._retire(pack)

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """`flush`, while the block does something else.

        A put in the block, such as a lazy clone's download, waits for it and needs the next flush.
        """
        batch = self._batch
        if (pack := batch.pack) is None:
            yield
            return
        pack.write_out()
        size = pack.size
        with ThreadPoolExecutor(1) as pool:
            durable = batch.flushing = pool.submit(self._make_durable, pack, batch.pending)
            try:
                yield
            finally:
                batch.flushing = None
                durable.result()
                if batch.pack is pack and pack.size == size:
                    self._retire(pack)

    @contextmanager
    def writing(self, *, exclusive: bool = False) -> Iterator[None]:
        """Hold off gc, from the check for a duplicate until a catalogue row names the objects.

        Blocks may nest. gc and repair ask for `exclusive`, which also closes every existing
        pack to further appends, so that they may rewrite it afterwards.
        """
        batch = self._batch
        if batch.open:
            assert not exclusive, "the shared lock cannot become exclusive"
            yield
            return
        operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        with disk.explained("write to the store"), locks.locked(self.lock_path, operation) as lock:
            try:
                if exclusive:  # Two seconds show on any filesystem's clock.
                    later = os.fstat(lock).st_mtime_ns + 2_000_000_000
                    os.utime(lock, ns=(later, later))
                batch.open, batch.epoch = True, os.fstat(lock).st_mtime_ns
                batch.vetted_until = 0
                yield
                self.flush()
            finally:
                if batch.pack is not None:  # After a failed write or sync it is never used again.
                    batch.pack.abandon()
                batch.reset()

    def reset_in_child(self) -> None:
        """After a fork. The packs that were being filled, and what is in them, are the parent's."""
        self._batch.reset()
        self._idle_packs = []

    def _is_kept(self, digest: Digest) -> bool:
        batch = self._batch
        if digest in batch.pending or digest in batch.proven:
            return True
        # Trusting a copy that has rotted would spread its damage to new files.
        if (intact := self.is_intact(digest)) and len(batch.proven) < _REMEMBERED:
            batch.proven.add(digest)
        return intact

    def _make_durable(self, pack: PackWriter, pending: dict[Digest, Location]) -> None:
        pack.sync()
        self.index.add(pending)

    def _retire(self, pack: PackWriter) -> None:
        batch = self._batch
        pack.close()
        if pack.size < packs.FULL_PACK:
            self._idle_packs.append((pack, batch.epoch))
        batch.pack, batch.pending = None, {}

    def _next_pack(self) -> PackWriter:
        with suppress(IndexError):
            while True:
                pack, epoch = self._idle_packs.pop()
                if epoch == self._batch.epoch and pack.path.exists():
                    return pack
        return PackWriter(self.folder)
