"""Small typed rows that change together: heads, checkpoints, effects.

A row's key is `scope/table/key`. A workspace's id is the scope of all its rows.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, Literal, TypeVar, cast

import lmdb
import msgspec

from cowfs_store import changes
from cowfs_store.checksums import protect, verified
from cowfs_store.database import Database
from cowfs_store.errors import Damaged, StorageFailed
from cowfs_store.shadow import Changes, Recording, Shadow

Row = TypeVar("Row")
Upkeep = Literal["catch up", "erase"] | None
"""To erase is to write the shadow afresh, so that it keeps no deleted row."""
Replicated = Literal["mirrored", "history", "never"]
"""A push passes on all changes to a mirrored table. Only a prune deletes from a history table."""
MAX_KEY = 400
_encode = msgspec.msgpack.Encoder().encode


class Table(Generic[Row]):
    def __init__(self, name: str, row: type[Row], replicated: Replicated = "mirrored") -> None:
        self.name, self.replicated = name, replicated
        self.prefix = f"{name}/".encode()
        """What its rows' keys begin with, inside their scope."""
        self._decoder = msgspec.msgpack.Decoder(row)

    def decode(self, key: bytes, stored: bytes) -> Row:
        try:
            return self._decoder.decode(verified(key, stored))
        except (Damaged, msgspec.DecodeError) as error:
            raise Damaged(f"The catalogue's row {key!r} is damaged.") from error


class Rows:
    """One scope of the catalogue, inside one transaction."""

    def __init__(self, transaction: lmdb.Transaction, scope: str) -> None:
        self.transaction = transaction
        self.scope = scope

    def within(self, scope: str) -> "Rows":
        """Another scope in the same transaction."""
        return Rows(self.transaction, scope)

    def get(self, table: Table[Row], key: str) -> Row | None:
        full = self._key(table, key)
        stored = self.transaction.get(full) if len(full) <= 511 else None
        return None if stored is None else table.decode(full, bytes(stored))

    def put(self, table: Table[Row], key: str, row: Row) -> None:
        full = self._key(table, key)
        self.transaction.put(full, protect(full, _encode(row)))
        changes.note(self.transaction, self.scope, full)

    def delete(self, table: Table[Row], key: str) -> None:
        full = self._key(table, key)
        if self.transaction.delete(full):
            changes.note(self.transaction, self.scope, full)

    def items(
        self,
        table: Table[Row],
        prefix: str = "",
        *,
        start: str = "",
        reverse: bool = False,
        below: str = "",
    ) -> Iterator[tuple[str, Row]]:
        """Rows whose keys begin with `prefix` and are not below `start`, in key order.

        In `reverse`, it begins with the last that is `below` that key, if one is given.
        """
        wanted, lowest = self._key(table, prefix), self._key(table, max(prefix, start))
        if len(wanted) >= 511:
            return
        skip = len(self._key(table, ""))
        cursor = self.transaction.cursor()
        if not reverse:
            found = cursor.set_range(lowest)
        else:
            end = self._key(table, below) if below else wanted + b"\xff"
            found = cursor.prev() if cursor.set_range(end) else cursor.last()
        while found and (key := bytes(cursor.key())).startswith(wanted) and key >= lowest:
            yield key[skip:].decode(), table.decode(key, bytes(cursor.value()))
            found = cursor.prev() if reverse else cursor.next()

    def values(self, table: Table[Row], prefix: str = "") -> list[Row]:
        return [row for _, row in self.items(table, prefix)]

    def clear(self) -> None:
        """Delete every row of this scope."""
        prefix = f"{self.scope}/".encode()
        cursor = self.transaction.cursor()
        while cursor.set_range(prefix) and (key := bytes(cursor.key())).startswith(prefix):
            self.transaction.delete(key)

    def _key(self, table: Table[Row], key: str) -> bytes:
        return f"{self.scope}/{table.name}/{key}".encode(errors="backslashreplace")


class _Watched:
    """A transaction that keeps its changes for the shadow. Its cursors must only read."""

    def __init__(self, transaction: lmdb.Transaction) -> None:
        self._transaction = transaction
        self.get, self.cursor, self.id = transaction.get, transaction.cursor, transaction.id
        self.changes: Changes = {}

    def put(self, key: bytes, value: bytes, overwrite: bool = True) -> bool:
        if done := self._transaction.put(key, value, overwrite=overwrite):
            self.changes[key] = value
        return done

    def delete(self, key: bytes) -> bool:
        if done := self._transaction.delete(key):
            self.changes[key] = None
        return done


class Catalogue:
    def __init__(self, path: Path, store: object = None) -> None:
        """One that belongs to no store is a scratch file: it is created, and has no shadow."""
        self.shadow = shadow = Shadow(path.with_suffix(".shadow"))
        self.database = Database(
            path, create=not store, depth="checksums", least_commit=lambda: shadow.tip().commit
        )
        # LMDB refuses a second handle, so the store must stay findable while any part of it lives.
        self._store = store

    @contextmanager
    def reading(self, scope: str = "") -> Iterator[Rows]:
        """Keep it short: an open reader stops LMDB from reusing pages."""
        with self.database.transaction(write=False) as transaction:
            yield Rows(transaction, scope)

    @contextmanager
    def writing(self, scope: str = "", *, upkeep: Upkeep = None) -> Iterator[Rows]:
        """The store's one writer. It must not nest. Durable when the block ends.

        `upkeep` sees to the shadow even if no row changes.
        """
        recording, committed, process = None, False, os.getpid()
        try:
            with self.database.transaction(write=True) as transaction:
                watched = _Watched(transaction)
                yield Rows(cast("lmdb.Transaction", watched), scope)
                if self._store and process == os.getpid() and (watched.changes or upkeep):
                    recording = Recording(self.shadow, afresh=upkeep == "erase")
                    recording.begin(transaction, watched.changes)
            committed = True
        finally:
            if recording:
                recording.end(committed)

    def catch_up(self) -> None:
        """Give the shadow what it lacks, as after a reboot or a commit by release 0.1.0."""
        with self.reading() as rows:
            commit = rows.transaction.id()
        if self.shadow.is_behind(commit):
            with suppress(StorageFailed), self.writing(upkeep="catch up"):
                pass
