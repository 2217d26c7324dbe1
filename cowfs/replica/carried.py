"""Which catalogue rows a replica carries, and what they refer to."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import structs

from cowfs.blobs import BLOB
from cowfs.client.layouts import ORIGINAL
from cowfs.effects.peers import UNTOLD
from cowfs.history import news
from cowfs.history.branches import THROWAWAY_PREFIX, VIEW_PREFIX
from cowfs.history.changes import COUNTS
from cowfs.history.notes import NOTE
from cowfs.history.services import INSTANCE
from cowfs.history.state import STATELESS
from cowfs.replica.pulled import SEEN
from cowfs.replica.rows import REPLICA, TAKEN_OVER
from cowfs.rows import BRANCH, CHECKPOINT, INDEXED, MAIN, NAME, TIMELINE, BranchRow, Checkpoint
from cowfs_store import changes
from cowfs_store.catalogue import Rows
from cowfs_store.chunks import Digest

SPECIAL_TABLES = (
    *(CHECKPOINT, NAME, TIMELINE, BLOB, NOTE),
    *(
        COUNTS,
        INDEXED,
        INSTANCE,
        STATELESS,
        REPLICA,
        TAKEN_OVER,
        ORIGINAL,
        news.ITEMS,
        news.TOLD,
        SEEN,
        UNTOLD,
    ),
)
"""All that are not simply mirrored. Rows travel undecoded, so a pusher need know no others."""
_HISTORY = tuple(table.prefix for table in SPECIAL_TABLES if table.replicated == "history")
_LOCAL = (
    *(table.prefix for table in SPECIAL_TABLES if table.replicated == "never"),
    *changes.OWN_PREFIXES,
    *(BRANCH.prefix + start.encode() for start in (VIEW_PREFIX, THROWAWAY_PREFIX)),
)
MAIN_KEY = BRANCH.prefix + MAIN.encode()

_decode_branch = msgspec.msgpack.Decoder(BranchRow).decode
_decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode


@dataclass
class Referents:
    roots: dict[Digest, None] = field(default_factory=dict)
    """In order, without repeats."""
    blobs: set[Digest] = field(default_factory=set)


def is_carried(key: bytes) -> bool:
    return not key.startswith(_LOCAL)


def branch_in(key: bytes, value: bytes) -> BranchRow | None:
    return _decode_branch(value) if key.startswith(BRANCH.prefix) else None


def checkpoint_in(key: bytes, value: bytes) -> Checkpoint | None:
    return _decode_checkpoint(value) if key.startswith(CHECKPOINT.prefix) else None


def portable(key: bytes, value: bytes) -> bytes:
    """The row without what only makes sense on this machine."""
    if branch := branch_in(key, value):
        return msgspec.msgpack.encode(structs.replace(branch, id="", sealed=0, path=None))
    return value


def is_forgetting(key: bytes, value: bytes | None) -> bool:
    """Whether this change takes history away. Only a prune passes such changes on."""
    if value is None:
        return key.startswith(_HISTORY)
    checkpoint = checkpoint_in(key, value)
    return bool(checkpoint and checkpoint.dropped)


def referents(rows: Mapping[bytes, bytes | None]) -> Referents:
    found, checkpoints = Referents(), []
    for key, value in rows.items():
        if value is None:
            continue
        if branch := branch_in(key, value):
            found.roots[branch.root] = None
        elif key.startswith(BLOB.prefix):
            found.blobs.add(bytes.fromhex(key[len(BLOB.prefix) :].decode()))
        elif (checkpoint := checkpoint_in(key, value)) and not checkpoint.dropped:
            checkpoints.append(checkpoint)
    # The current files come first, so that they lie together in the replica's packs.
    for checkpoint in sorted(checkpoints, key=lambda found: found.time, reverse=True):
        if checkpoint.root:
            found.roots[bytes.fromhex(checkpoint.root)] = None
        found.roots |= dict.fromkeys(map(bytes.fromhex, checkpoint.services.values()))
        if checkpoint.state:
            found.blobs.add(bytes.fromhex(checkpoint.state))
    return found


def stand_ins(
    rows: dict[bytes, bytes | None], unreadable: Container[Digest]
) -> dict[bytes, bytes | None]:
    """The rows that need unreadable objects, each with what may be sent instead, if anything.

    A checkpoint goes as if gc had dropped it, so that the history around it stays connected.
    """
    found: dict[bytes, bytes | None] = {}
    for key, value in rows.items():
        needs = referents({key: value})
        if value and any(digest in unreadable for digest in (*needs.roots, *needs.blobs)):
            found[key] = None
            if checkpoint := checkpoint_in(key, value):
                dropped = structs.replace(
                    checkpoint, root="", state=None, services={}, dropped=True
                )
                found[key] = msgspec.msgpack.encode(dropped)
    for key, value in rows.items():
        branch = branch_in(key, value) if value else None
        if branch and CHECKPOINT.prefix + branch.head.encode() in found:
            found[key] = None
    return found


def kept_checkpoints(rows: Mapping[bytes, bytes | None]) -> set[str]:
    found = (checkpoint_in(key, value) for key, value in rows.items() if value)
    return {checkpoint.id for checkpoint in found if checkpoint and not checkpoint.dropped}


def pending(rows: Rows, watcher: str) -> Iterator[tuple[float, Checkpoint | None]]:
    """When each change that a replica lacks was made, and the checkpoint if it is one."""
    for key, since in changes.noted(rows.transaction, rows.scope, watcher):
        value = changes.raw_row(rows.transaction, rows.scope, key)
        if is_carried(key) and not is_forgetting(key, value):
            yield since, checkpoint_in(key, value) if value else None
