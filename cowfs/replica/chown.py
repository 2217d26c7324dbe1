"""Give a clone's files to the user who made it, since only root can use another's."""

import os
from collections.abc import Callable, Iterable
from itertools import islice

from msgspec import structs

from cowfs import rows as tables
from cowfs.replica.rows import TAKEN_OVER
from cowfs.tree.inode import ROOT
from cowfs.tree.sealed import INODE, SealedTree, decode_inode, encode_inode
from cowfs_store.btree import Forest
from cowfs_store.chunks import Digest
from cowfs_store.store import Store

_RECORDS_AT_ONCE = 50_000


def take_over(store: Store, workspace: str) -> None:
    """History too, or a rollback would lock the user out. Call it before the first mount."""
    if not (user := os.geteuid()):
        return
    with store.objects.writing():
        with store.catalogue.reading(workspace) as rows:
            main, branches = tables.get_branch(rows, tables.MAIN), rows.values(tables.BRANCH)
            if SealedTree(store.forest, main.root).inode(ROOT).uid == user:
                return
            checkpoints = [found for found in rows.values(tables.CHECKPOINT) if found.root]
        checkpoints.sort(key=lambda found: found.time)
        roots = [bytes.fromhex(found.root) for found in checkpoints] + [b.root for b in branches]
        owner = user, os.getegid()
        owned = _owned(store.forest, dict.fromkeys(roots), lambda _: owner)
        with store.publishing(workspace) as rows:
            for checkpoint in checkpoints:
                root = owned[bytes.fromhex(checkpoint.root)].hex()
                tables.put_checkpoint(rows, structs.replace(checkpoint, root=root))
            for branch in branches:
                rows.put(
                    tables.BRANCH, branch.name, structs.replace(branch, root=owned[branch.root])
                )
            for old, new in owned.items():
                if old != new:
                    rows.put(TAKEN_OVER, old.hex(), new.hex())


def like(model: SealedTree, roots: Iterable[Digest]) -> dict[Digest, Digest]:
    """The trees with each file owned as in `model`, and new files as its top folder is."""
    top = model.inode(ROOT)

    def owner(ino: int) -> tuple[int, int]:
        inode = model.find(ino) or top
        return inode.uid, inode.gid

    return _owned(model.forest, roots, owner)


def _owned(
    forest: Forest, roots: Iterable[Digest], owner: Callable[[int], tuple[int, int]]
) -> dict[Digest, Digest]:
    """Each tree is made from the one before it, so the cost follows what changed between them."""

    def own(key: bytes, value: bytes | None) -> bytes | None:
        if value is None or key[8] != INODE:
            return value
        inode = decode_inode(value)
        inode.uid, inode.gid = owner(inode.ino)
        return encode_inode(inode)

    owned, previous = {}, forest.empty()
    made = previous
    for root in roots:
        updates = ((key, own(key, new)) for key, _, new in forest.differences(previous, root))
        while batch := list(islice(updates, _RECORDS_AT_ONCE)):
            made = forest.update(made, batch)
        owned[root], previous = made, root
    return owned
