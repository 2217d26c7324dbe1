"""What a store remembers in order to reach a replica. Importing this loads no client."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from cowfs_store import disk
from cowfs_store.replica.errors import KeyRequired

if TYPE_CHECKING:
    from cowfs_store.replica.vault import Vault


class Link(Struct, frozen=True, kw_only=True):
    id: str
    """Names the private folder of the key, the ledger and the lock."""
    url: bytes
    vault: str
    encrypted: bool

    def home(self, store: Path) -> Path:
        return store / "replicas" / self.id

    def save_key(self, store: Path, key: bytes | None) -> None:
        """In a file, since LMDB keeps deleted values."""
        with disk.explained("save the replica's key"):
            disk.make_folder(self.home(store))
            if key:
                disk.replace(self.home(store) / "key", key)

    def open(self, store: Path, *, hurried: bool = False) -> "Vault":
        """`hurried` gives up within seconds, for callers that a program is waiting on."""
        from cowfs_store.replica.bucket import Limits
        from cowfs_store.replica.location import open_backend
        from cowfs_store.replica.vault import Vault

        limits = Limits(timeout=8, transfer_timeout=20, retries=2, retry_for=2) if hurried else None
        backend = open_backend(os.fsdecode(self.url), limits)
        try:
            key = (self.home(store) / "key").read_bytes() if self.encrypted else None
        except OSError as error:
            raise KeyRequired(
                f"Cannot read the saved key of the replica {backend.location}: {error.strerror}.",
                hint="Add the replica again under the same name, with its --key-file.",
            ) from None
        return Vault.open(backend, key=key, expect_id=self.vault)
