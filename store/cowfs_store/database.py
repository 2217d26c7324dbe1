"""An LMDB file with checksummed values, since LMDB itself returns damaged ones in silence."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb
from xxhash import xxh3_64_digest

from cowfs_store.errors import Damaged, Error, NoSpace, StorageFailed
from cowfs_store.reserve import Reserve

_MAP_SIZE = 1 << 36  # Address space only: the file grows with its content.
_CHECKSUM = 8
_NEARLY_FULL = 1 << 20

# LMDB refuses a second handle to a file, and a finished transaction keeps the first one open.
_handles: "weakref.WeakValueDictionary[Path, lmdb.Environment]" = weakref.WeakValueDictionary()


def protect(key: bytes, value: bytes) -> bytes:
    return value + xxh3_64_digest(key + value)


def verified(key: bytes, stored: bytes) -> bytes:
    value = stored[:-_CHECKSUM]
    if xxh3_64_digest(key + value) != stored[-_CHECKSUM:]:
        raise Damaged("A database record fails its checksum.")
    return value


class Database:
    def __init__(self, path: Path, remedy: str = "Run `cowfs fsck --repair`.") -> None:
        """`remedy` is the next step if the file is damaged."""
        self.path, self._remedy = path, remedy
        self._reserve = Reserve(path.parent)
        try:
            if (left_over := _handles.pop(path, None)) is not None:
                left_over.close()
            self.environment = _handles[path] = lmdb.open(
                os.fspath(path),
                subdir=False,
                map_size=_MAP_SIZE,
                mode=0o600,
                max_readers=1022,
                readahead=False,
                lib_version=0,
            )
            self.environment.reader_check()  # Killed readers would block the reuse of pages.
            if self._is_cut_short():
                self.close()
                raise Damaged(f"{path} is damaged: it has been cut short.", remedy)
        except lmdb.Error as error:
            raise self.explain(error) from error

    def _is_cut_short(self) -> bool:
        pages = self.environment.info()["last_pgno"] + 1
        full_size = pages * self.environment.stat()["psize"]
        if self.path.stat().st_size >= full_size:
            return False
        from cowfs_store.truncation import has_lost_pages  # Seldom needed, and slow to import.

        return has_lost_pages(self.path, self.environment, full_size)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[lmdb.Transaction]:
        """A write is atomic, and durable when the block ends. It may spend the reserve."""
        if write:
            self._reserve.make_room()
        try:
            with self.environment.begin(write=write) as transaction:
                yield transaction
        except lmdb.Error as error:
            raise self.explain(error) from error

    def get(self, key: bytes) -> bytes | None:
        try:
            with self.environment.begin() as transaction:
                stored = transaction.get(key)
        except lmdb.Error as error:
            raise self.explain(error) from error
        return None if stored is None else verified(key, bytes(stored))

    def explain(self, error: lmdb.Error) -> Error:
        if isinstance(error, lmdb.CorruptedError | lmdb.InvalidError | lmdb.PageNotFoundError):
            return Damaged(f"{self.path} is damaged: {error}.", self._remedy)
        # LMDB reports a full disk as a plain I/O error.
        if isinstance(error, lmdb.DiskError) or self._reserve.free() < _NEARLY_FULL:
            return NoSpace()
        return StorageFailed(f"Cannot use {self.path}: {error}.", hint="Run `cowfs doctor`.")

    def close(self) -> None:
        self.environment.close()
