"""Which pack holds each object. It can be rebuilt from the packs."""

import struct
from collections.abc import Mapping
from pathlib import Path

from cowfs_store.chunks import Digest
from cowfs_store.database import Database, protect
from cowfs_store.packs import Location

_LOCATION = struct.Struct("<QII")


class Index:
    def __init__(self, path: Path) -> None:
        self.database = Database(path)

    def find(self, digest: Digest) -> Location | None:
        value = self.database.get(digest)
        return None if value is None else Location._make(_LOCATION.unpack(value))

    def add(self, locations: Mapping[Digest, Location]) -> None:
        """The entries must already be durable in their packs."""
        with self.database.transaction(write=True) as transaction:
            transaction.cursor().putmulti(
                (digest, protect(digest, _LOCATION.pack(*locations[digest])))
                for digest in sorted(locations)
            )
