"""Rebuild the catalogue, say what it lacks, and make what remains fit together."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import structs

from cowfs import quick
from cowfs import rows as tables
from cowfs.effects import journal
from cowfs.errors import Damaged
from cowfs.history.uncovered import some
from cowfs.integrity import logs
from cowfs.plain import identity
from cowfs.retention import maintenance
from cowfs.rows import MAIN, Checkpoint
from cowfs.system import table
from cowfs.text import quoted
from cowfs_store import disk
from cowfs_store.catalogue import Rows
from cowfs_store.rebuild import Beyond, Found, rebuild, set_aside
from cowfs_store.store import Store

_JOURNAL = (b"journal-", b"effect")
_LONG_AGO = datetime.fromtimestamp(0, UTC)


def rebuild_catalogue(store: Store) -> tuple[str, list[str]]:
    """What was done, and what was lost. Raises `Beyond` if too little is left."""
    counts: list[str] = []
    lost: list[str] = []

    def amend(rows: Rows, found: Found) -> None:
        if not found.is_whole:
            lost.extend(_make_do(store, rows, found))
        counts.extend(_counts(rows))

    found = rebuild(store.catalogue, amend)
    done = f"Rebuilt the catalogue: {', '.join(counts)}."
    if found.is_whole:
        return f"{done} Nothing was lost.", []
    for workspace in maintenance.workspace_ids(store):
        for access in maintenance.branches(store, workspace):
            lost += logs.cut_where_it_strays(store, access)
    if (aside := set_aside(store.path)).exists():
        done += f" The damaged file is kept as {quoted(aside)} until the next gc."
    return done, lost


def _counts(rows: Rows) -> Iterator[str]:
    scopes = [rows.within(row.id) for row in rows.values(tables.WORKSPACE)]
    kept = sum(not row.dropped for one in scopes for _, row in one.items(tables.CHECKPOINT))
    for count, one, many in (
        (len(scopes), "workspace", "workspaces"),
        (sum(len(one.values(tables.BRANCH)) for one in scopes), "branch", "branches"),
        (kept, "checkpoint", "checkpoints"),
        (sum(len(one.values(tables.NAME)) for one in scopes), "name", "names"),
        (sum(journal.tip(one).length for one in scopes), "journal entry", "journal entries"),
    ):
        yield f"{count:,} {one if count == 1 else many}"


def _make_do(store: Store, rows: Rows, found: Found) -> Iterator[str]:
    extent = _extent(store, found)
    yield extent
    yield from _without_the_headless(rows, found)
    known: set[str] = set()
    for workspace in rows.values(tables.WORKSPACE):
        ours = rows.within(workspace.id)
        known.update(branch.id for branch in ours.values(tables.BRANCH))
        if missing := _stand_in_for_checkpoints(ours):
            yield f"{quoted(workspace.folder)} has lost these checkpoints: {some(missing)}."
        if found.shadowed and journal.verify(ours):
            _take_the_shadows_journal(ours, found)
            yield f"The journal of {quoted(workspace.folder)} is back to what the shadow had."
        yield from _believe_the_folders(ours)
        with suppress(Damaged):  # The hold stands even where the journal cannot note it.
            reason = f"The catalogue was rebuilt, and the journal may lack effects. {extent}"
            journal.hold_new_effects(ours, reason)
    for home in sorted(store.path.glob("branches/*")):
        disk.remove(home / "stamps")  # They may describe a tree that is lost.
        if home.name not in known:
            yield f"The branch that had {quoted(home)} is unknown. gc will delete that folder."
    disk.remove(store.path / quick.FOLDERS)
    yield "The effect journals may be short, so new effects wait for `cowfs effect acknowledge`."


def _extent(store: Store, found: Found) -> str:
    if found.unreadable:
        return f"These rows are damaged in both copies: {some(found.unreadable)}."
    spans = " and ".join(
        f"from {quoted(first) if first else 'the first'} to {quoted(end) if end else 'the last'}"
        for first, end in found.gaps[:5]
    )
    spans += ", among others" if len(found.gaps) > 5 else ""
    if not found.shadowed:
        what = "The latest change may be" if found.is_everywhere else f"The rows {spans} are"
        return f"{what} lost, since the catalogue had no sound shadow."
    written = datetime.fromtimestamp(store.catalogue.shadow.path.stat().st_mtime, UTC)
    since = f"{written:%Y-%m-%d %H:%M:%S} UTC"
    where = "" if found.is_everywhere else f", as far as they touched the rows {spans}"
    if found.missed:
        return (
            f"The catalogue's last {found.missed:,} of {found.highest:,} commits are lost{where}. "
            f"Its shadow, last written at {since}, does not have them."
        )
    return (
        f"Nothing is known to be lost, but nothing proves that the catalogue did not change after "
        f"{since}, just before a power cut or through cowfs 0.1.0."
    )


def _without_the_headless(rows: Rows, found: Found) -> Iterator[str]:
    """A workspace needs its own row and main's."""
    scopes = {key.partition(b"/")[0].decode() for key in found.rows} - {""}
    for scope in sorted(scopes.union(row.id for row in rows.values(tables.WORKSPACE))):
        row, ours = rows.get(tables.WORKSPACE, scope), rows.within(scope)
        if row and ours.get(tables.BRANCH, MAIN):
            continue
        if not found.shadowed:  # gc would take all of its files.
            raise Beyond(f"it has no sound shadow, and has lost the rows of workspace {scope}")
        for folder in tables.folders(ours):
            tables.forget_folder(ours, folder.branch)
        ours.clear()
        rows.delete(tables.WORKSPACE, scope)
        yield f"The workspace {quoted(row.folder) if row else scope} is lost."


def _stand_in_for_checkpoints(rows: Rows) -> list[str]:
    """Give each checkpoint that is named but lost a row, so that history can be walked."""
    rows.delete(tables.INDEXED, "")  # The index of paths may know some that are lost.
    known = dict(rows.items(tables.CHECKPOINT))
    wanted = {parent for row in known.values() for parent in row.parents}
    for branch in rows.values(tables.BRANCH):
        wanted.update(filter(None, (branch.head, branch.base, branch.saved)))
    for key, checkpoint in list(rows.items(tables.TIMELINE)):
        if checkpoint not in known:
            wanted.add(checkpoint)
            rows.delete(tables.TIMELINE, key)
    missing = sorted(wanted - known.keys())
    for one in missing:
        rows.put(
            tables.CHECKPOINT, one, Checkpoint(id=one, time=_LONG_AGO, branch="", dropped=True)
        )
    for branch in rows.values(tables.BRANCH):
        if (head := tables.get_checkpoint(rows, branch.head)).dropped:
            label = tables.Label(kind="restore", message="as fsck found it")
            fresh = tables.new_checkpoint(label, branch.name, (head,), branch.root)
            tables.add_checkpoint(rows, fresh)
            rows.put(tables.BRANCH, branch.name, structs.replace(branch, head=fresh.id))
    for row in known.values():
        if not row.dropped and not rows.get(tables.TIMELINE, tables.timeline_key(row)):
            tables.add_checkpoint(rows, row)
    return missing


def _take_the_shadows_journal(rows: Rows, found: Found) -> None:
    """A journal that is short but whole can go on. A mixture of two states cannot."""
    prefixes = tuple(f"{rows.scope}/".encode() + name for name in _JOURNAL)
    for key in found.rows:
        if key.startswith(prefixes):
            rows.transaction.delete(key)
    for key, stored in found.shadowed.items():
        if key.startswith(prefixes):
            rows.transaction.put(key, stored)


def _believe_the_folders(rows: Rows) -> Iterator[str]:
    """With a row that is out of date, cowfs would write old files back, or miss hidden ones."""
    for row in tables.folders(rows):
        hidden, branch = structs.replace(row, phase="hidden"), rows.get(tables.BRANCH, row.branch)
        if not branch:
            tables.forget_folder(rows, row.branch)
        elif row.phase == "plain":
            is_covered = any(mount.path == row.folder for mount in table.of_branch(branch.id))
            if is_covered or identity.has_hidden_files(hidden, row.folder):
                tables.put_folder(rows, hidden)
            else:
                tables.put_folder(rows, structs.replace(row, plain_root=branch.root))
                yield (
                    f"The files in {quoted(row.folder)} are taken as they are. If a rollback was "
                    "under way there, they are a mixture: see `cowfs diff`."
                )
