"""Erase a path from all history. Checkpoints keep their ids and get new trees."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct, structs

from cowfs import replica
from cowfs import rows as tables
from cowfs.errors import Busy, NotFound
from cowfs.history import images, path_index
from cowfs.history.diff import within
from cowfs.progress import Meter, Progress
from cowfs.retention import maintenance, payloads, quota, remnants, roots
from cowfs.retention.collect import collect
from cowfs.retention.erasure import erase_deleted_rows
from cowfs.retention.remnants import Remnant
from cowfs.retention.roots import Root
from cowfs.retention.traces import Fingerprint, Traces
from cowfs.steward.access import report
from cowfs.steward.service import Refresh
from cowfs.text import printable, quoted
from cowfs.tree.editor import Editor
from cowfs.tree.sealed import SealedTree
from cowfs_store import packs
from cowfs_store.catalogue import Rows, Table
from cowfs_store.chunks import Digest, address
from cowfs_store.store import Store

PURGE = Table("purge", list[Fingerprint])
"""By the digest of each purged path: while something remains, how to recognise its content."""
REWRITTEN = Table("rewritten", str)
"""From a tree's old root in hex to the one that purge gave it."""


class Purged(Struct, frozen=True, kw_only=True):
    """What purge did, or in a dry run would do."""

    paths: list[str]
    """The path, and the names of its copies."""
    checkpoints: list[str]
    """The ids of those that were rewritten."""
    records: int
    """How many stored objects of reports, replies, test output and state files were erased.

    For `purge_prompts`, how many prompts.
    """
    freed_bytes: int
    remaining: list[Remnant]
    dry_run: bool
    erased_from: list[str] = []
    """The names of the replicas that it was erased from too."""

    @property
    def complete(self) -> bool:
        return not self.remaining


class _DryRun(Exception):
    """Aborts the transaction."""


class Purge:
    def __init__(
        self, store: Store, workspace: str, path: bytes, *, copies: bool, progress: Progress | None
    ) -> None:
        self.store, self.workspace, self.path = store, workspace, path
        self.copies, self.progress = copies, progress
        self.key = address(path).hex()
        self.names: dict[Digest, set[bytes]] = {}
        """What is to go from each checkpoint's tree."""
        self.checkpoints: list[str] = []
        self.records = 0
        self.remaining: list[Remnant] = []
        self._in_rows: set[bytes] = set()

    def run(self, *, replicas: bool, dry_run: bool) -> Purged:
        store = self.store
        with maintenance.maintaining(store):
            before = quota.store_size(store.path)
            self._empty_logs()
            traces = self._traces()
            quotes = traces.quotes(lines=self.copies)
            if not dry_run:
                self._refresh(plain=self._plain_files_hold(traces))
            with store.objects.writing(), suppress(_DryRun):
                self._erase(traces, quotes, dry_run)
            if not dry_run:
                path_index.erase(store, self.workspace)
                self._refresh(plain=False)
                self.remaining += [damaged_pack(store, p) for p in collect(store, self.progress)]
                erase_deleted_rows(store)
            self.remaining += self._remnants(traces, quotes, dry_run)
            if not self.remaining and not dry_run:
                with store.catalogue.writing(self.workspace) as rows:
                    rows.put(PURGE, self.key, [])
            freed = 0 if dry_run else max(before - quota.store_size(store.path), 0)
        cleared, left = purge_replicas(store, self.workspace, replicas, dry_run)
        self.remaining += left
        return Purged(
            paths=list(map(printable, sorted({self.path}.union(*self.names.values())))),
            checkpoints=list(self.checkpoints),
            records=self.records,
            freed_bytes=freed,
            remaining=list(self.remaining),
            dry_run=dry_run,
            erased_from=cleared,
        )

    def _empty_logs(self) -> None:
        for workspace in maintenance.workspace_ids(self.store):
            ours = workspace == self.workspace
            for branch, error in maintenance.empty_logs(self.store, workspace, wait=ours).items():
                if ours:
                    self._leave("log", f"the log of branch {branch!r} ({error})", error.hint)

    def _traces(self) -> Traces:
        with self.store.catalogue.reading(self.workspace) as rows:
            earlier = rows.get(PURGE, self.key)
        traces = Traces(self.store.forest, earlier or ())
        trees = [root for root in roots.catalogued(self.store) if root.is_tree]
        ours = dict.fromkeys(root.digest for root in trees if root.workspace == self.workspace)
        if not traces.add_versions(ours, self.path) and earlier is None:
            hint = "`cowfs log --deleted` lists deleted paths. `cowfs gc` sweeps unsaved data."
            if replica.holding(self.store, self.workspace):
                hint += " A replica still has what gc dropped here, until `cowfs replica prune`."
            raise NotFound(f"No checkpoint has {quoted(self.path)}.", hint)
        search = traces.copy_search()
        for root in {root.digest for root in trees} if earlier else ():
            tree = SealedTree(self.store.forest, root)
            for inode in search.within(root):
                if traces.is_copy(tree, inode):
                    traces.add(tree, inode)
        return traces

    def _plain_files_hold(self, traces: Traces) -> bool:
        with self.store.catalogue.reading(self.workspace) as rows:
            trees = [SealedTree(self.store.forest, row.plain_root) for row in tables.folders(rows)]
        search = traces.chunk_search()
        return any(tree.at(self.path) or any(search.within(tree.root)) for tree in trees)

    def _refresh(self, *, plain: bool) -> None:
        for access in maintenance.branches(self.store, self.workspace):
            with suppress(NotFound, Busy):
                report(access.ask_mount(Refresh(plain), list[str]) or [])

    def _erase(self, traces: Traces, quotes: set[bytes], dry_run: bool) -> None:
        rewritten = self._rewrite(traces, dry_run)
        with self.store.catalogue.reading(self.workspace) as rows:
            doomed = payloads.holding(self.store.objects, rows, quotes, traces.chunks)
            self._in_rows = payloads.quoted_in_rows(rows, quotes)
        names = {self.path}.union(*self.names.values())
        with self.store.publishing(self.workspace) as rows:
            self._swap_roots(rows, rewritten)
            images.drop_layers_of(rows, self.checkpoints)
            self.records = payloads.erase(
                rows, doomed, self.path, lambda name: name in names or within(name, self.path)
            )
            payloads.redact_messages(rows, self._in_rows)
            if dry_run:  # The file has yet to be scrubbed, so only the rows can tell.
                self._in_rows = payloads.quoted_in_rows(rows, self._in_rows)
            rows.put(PURGE, self.key, sorted(traces.fingerprints))
            if dry_run:
                raise _DryRun

    def _rewrite(self, traces: Traces, dry_run: bool) -> dict[str, str]:
        with self.store.catalogue.reading(self.workspace) as rows:
            found = {row.root for _, row in rows.items(tables.CHECKPOINT) if row.root}
        search, meter = traces.copy_search(), Meter("Rewriting checkpoints", self.progress)
        rewritten = {}
        for root in map(bytes.fromhex, found):
            tree = SealedTree(self.store.forest, root)
            names = {self.path} if tree.at(self.path) else set()
            for inode in search.within(root) if self.copies else ():
                paths = [p for p in map(tree.path_of, inode.links) if not within(p, self.path)]
                names.update(paths if paths and traces.is_copy(tree, inode) else ())
            if names:
                self.names[root] = names
                rewritten[root.hex()] = (root if dry_run else _without(tree, names)).hex()
            meter.add(1, 0)
        return rewritten

    def _swap_roots(self, rows: Rows, rewritten: dict[str, str]) -> None:
        for row in rows.values(tables.CHECKPOINT):
            if root := rewritten.get(row.root):
                tables.put_checkpoint(rows, structs.replace(row, root=root))
                self.checkpoints.append(row.id)
        for old, new in rewritten.items():
            rows.put(REWRITTEN, old, new)

    def _remnants(self, traces: Traces, quotes: set[bytes], dry_run: bool) -> Iterator[Remnant]:
        store, workspace = self.store, self.workspace

        def erased(root: Root, name: bytes) -> bool:
            in_history = root.role == "checkpoint" and name in self.names.get(root.digest, ())
            return dry_run and (in_history or root.role == "plain")

        yield from remnants.in_trees(store, workspace, self.path, traces, erased)
        yield from remnants.in_open_files(store, workspace, self.path, traces)
        copies = store.catalogue.database.path, store.catalogue.shadow.path
        if any(remnants.in_files(copies, self._in_rows)):
            yield Remnant(
                "record",
                "a label, note or effect in the catalogue's file",
                "Treat the secret as exposed, and change it.",
            )
        homes = [access.home for access in maintenance.branches(store, workspace)]
        set_aside = [path for home in homes for path in home.glob("*.damaged")]
        for path in remnants.in_files(set_aside, quotes) if quotes else set_aside:
            yield Remnant("log", f"{quoted(path)}, which fsck set aside", "Delete that file.")

    def _leave(self, kind: str, what: str, advice: str) -> None:
        self.remaining.append(Remnant(kind, what, advice))


def damaged_pack(store: Store, pack: int) -> Remnant:
    what = f"the damaged pack {packs.pack_path(store.objects.folder, pack)}"
    return Remnant("record", what, "Run `cowfs fsck --repair`, then purge again.")


def purge_replicas(
    store: Store, workspace: str, wanted: bool, dry_run: bool
) -> tuple[list[str], list[Remnant]]:
    """Call after the local purge. Returns the replicas it cleared, and those that it did not."""
    holding = replica.holding(store, workspace)
    left = replica.purge(store, workspace, dry_run=dry_run) if wanted else holding
    advice = "See the warning about it." if wanted else "Purge again with --replicas."
    remaining = [Remnant("replica", f"the replica {name!r}", advice) for name in left]
    return [name for name in holding if name not in left], remaining


def _without(tree: SealedTree, paths: set[bytes]) -> Digest:
    """Times stay as they were, so that neighbouring checkpoints differ no more than before."""
    editor = Editor(tree)
    for path in paths:
        parent, _, name = path.rpartition(b"/")
        if folder := editor.at(parent):
            editor.unlink(folder.ino, name)
    return editor.finish().root
