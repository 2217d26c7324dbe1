"""Before a push, make the ledger agree with the replica."""

import logging

from msgspec import structs

from cowfs.errors import Busy
from cowfs.replica.rows import ReplicaRow, update_replica
from cowfs.rows import new_id
from cowfs_store.replica.archive import Archive, Record, pack_name
from cowfs_store.replica.ledger import Ledger
from cowfs_store.store import Store

logger = logging.getLogger("cowfs")


def reconcile(
    store: Store, workspace: str, row: ReplicaRow, archive: Archive, ledger: Ledger
) -> ReplicaRow:
    """It may move `archive` to a new namespace, and then returns the changed row."""
    latest, base = archive.latest(), ledger.state.base
    known = base.sequence if base else 0
    if latest is None:
        if known:
            logger.warning(
                "The replica %r has lost this workspace; sending it all again.", row.name
            )
        if known or _lost_unlisted(archive, ledger):
            ledger.mirror(archive, None)
        if row.origin and ledger.state.base is None:
            _borrow(row.origin, archive, ledger)
    elif base and latest.id == base.id:
        if _lost_unlisted(archive, ledger):
            ledger.mirror(archive, latest)
    elif not known or latest.id == ledger.state.intent or latest.sequence < known:
        # A new ledger, a crash just after the manifest, or a replica put back to an earlier state.
        ledger.mirror(archive, latest)
    else:
        logger.warning(
            "A copy of this store also pushes to the replica %r. From now on this workspace has "
            "a place of its own there, so that neither hides the other.",
            row.name,
        )
        ledger.mirror(archive, None)
        with store.catalogue.writing(workspace) as rows:
            row = update_replica(rows, row.name, namespace=new_id(), origin=row.namespace)
        archive.namespace = row.namespace
        return reconcile(store, workspace, row, archive, ledger)
    return row


def _lost_unlisted(archive: Archive, ledger: Ledger) -> bool:
    """Whether packs of an unfinished push are gone, as when someone has tidied up after it."""
    sent = {pack_name(Record.decode(raw).pack) for raw in ledger.unlisted()}
    listing = archive.vault.list(f"packs/{archive.namespace}") if sent else ()
    return not sent <= {entry.name for entry in listing}


def _borrow(origin: str, archive: Archive, ledger: Ledger) -> None:
    """Build on the packs of the workspace that this one came from.

    A prune writes its manifest and then reads the claims. So if no prune has happened once our
    claim is written, every later one sees it.
    """
    lender = Archive(archive.vault, origin)
    if (manifest := lender.latest()) is None:
        return
    archive.claim(
        [*(run.name for run in manifest.runs), *map(pack_name, lender.packs_of(manifest))]
    )
    again = lender.latest()
    if again is None or again.prunes != manifest.prunes:
        raise Busy(f"{archive.location} is being pruned.", hint="Push again.")
    ledger.mirror(archive, structs.replace(manifest, id="", sequence=0, prunes=0, parts=[]))
