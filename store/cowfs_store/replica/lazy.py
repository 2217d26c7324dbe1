"""The objects of lazy clones, fetched when they are first read and then kept in the store."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from cowfs_store import packs
from cowfs_store.catalogue import Catalogue, Table
from cowfs_store.chunks import Digest
from cowfs_store.errors import Error
from cowfs_store.objects import Objects
from cowfs_store.replica.errors import Unreachable
from cowfs_store.replica.link import Link

if TYPE_CHECKING:
    from cowfs_store.replica.fetch import Fetcher

_HELD_BYTES = 32 << 20
_OUTAGE_SECONDS = 2.0


class Origin(Struct, frozen=True):
    link: Link
    namespace: str


ORIGIN = Table("lazy", Origin)
"""In the store's own scope, by the id of the lazy clone."""


class NotYetHere(Exception):
    """The object must be fetched first. Not an `Error`, so that nobody takes it for damage."""

    def __init__(self, digest: Digest) -> None:
        self.digest = digest


class Elsewhere:
    """A store's `Objects.elsewhere`. Threads may share it."""

    def __init__(self, objects: Objects, catalogue: Catalogue) -> None:
        self._objects, self._catalogue = objects, catalogue
        self.may_wait: Callable[[], bool] = lambda: True
        """Whether the calling thread can afford a download. If not, it gets `NotYetHere`."""
        self._fetchers: dict[Origin, Fetcher] = {}
        self._held: dict[Digest, bytes] = {}
        self._held_bytes = 0
        self._lock = threading.Lock()
        self._turns = [threading.Lock() for _ in range(16)]
        self._outages: dict[Origin, tuple[float, Unreachable | None]] = {}

    def __call__(self, digest: Digest) -> bytes | None:
        if entry := self.held(digest):
            return entry
        if not self.may_wait():
            raise NotYetHere(digest)
        failure = None
        for origin in self.origins():
            try:
                if entry := self._fetch(origin, digest):
                    return entry
            except Error as error:  # Another clone's replica may still have it.
                failure = error
        if failure:
            raise failure
        return None

    def origins(self) -> list[Origin]:
        with self._catalogue.reading() as rows:
            return rows.values(ORIGIN)

    def held(self, digest: Digest) -> bytes | None:
        """An entry that was fetched when the store could not take it."""
        return self._held.get(digest)

    def _fetch(self, origin: Origin, digest: Digest) -> bytes | None:
        with self._sparing(origin):
            fetcher = self._fetcher(origin)
            record = fetcher.locate(digest)
        if record is None:
            return None
        # Readers of one pack take turns, since each download brings its neighbours along.
        with self._turns[record.pack[-1] % len(self._turns)], self._sparing(origin):
            if entry := self.held(digest) or self._stored(digest):
                return entry
            entries = fetcher.around(record)
            self._keep(digest, entries)
            return entries[digest]

    @contextmanager
    def _sparing(self, origin: Origin) -> Iterator[None]:
        """Just after a timeout fail at once, or queued readers would each wait for their own."""
        until, outage = self._outages.get(origin, (0.0, None))
        if outage and time.monotonic() < until:
            raise Unreachable(outage.message, outage.hint)
        try:
            yield
        except Unreachable as error:
            self._outages[origin] = time.monotonic() + _OUTAGE_SECONDS, error
            raise

    def _fetcher(self, origin: Origin) -> "Fetcher":
        from cowfs_store.replica.archive import Archive
        from cowfs_store.replica.fetch import Fetcher

        if origin not in self._fetchers:
            vault = origin.link.open(self._objects.folder.parent, hurried=True)
            self._fetchers[origin] = Fetcher(Archive(vault, origin.namespace))
        return self._fetchers[origin]

    def _stored(self, digest: Digest) -> bytes | None:
        with suppress(OSError):
            if location := self._objects.index.find(digest):
                return packs.read_entry(self._objects.folder, location)
        return None

    def _keep(self, wanted: Digest, entries: dict[Digest, bytes]) -> None:
        objects = self._objects
        with suppress(OSError, Error):
            lock = os.open(objects.lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                # Never wait for gc: it may itself be waiting for whoever is reading.
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                with objects.writing():
                    for digest, entry in entries.items():
                        if digest == wanted or not objects.has(digest):
                            objects.put_entry(digest, entry)
                return
            finally:
                os.close(lock)
        with self._lock:
            self._held_bytes += sum(len(entries[new]) for new in entries.keys() - self._held.keys())
            self._held |= entries
            while self._held_bytes > _HELD_BYTES and len(self._held) > len(entries):
                self._held_bytes -= len(self._held.pop(next(iter(self._held))))
