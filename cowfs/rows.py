"""The catalogue's rows for workspaces, branches and checkpoints."""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from cowfs.errors import Damaged, NotFound
from cowfs_store.catalogue import Rows, Table
from cowfs_store.chunks import Digest
from cowfs_store.store import Store

MAIN = "main"


class Label(Struct, frozen=True, kw_only=True):
    """What the taker of a checkpoint says about it."""

    name: str | None = None
    message: str = ""
    kind: str = "manual"
    """What took it: manual, baseline, auto, saved, side, run, step, restore, and so on."""
    run: str | None = None
    owner: str | None = None
    meta: dict[str, str] = {}
    external: dict[str, str] = {}
    state: str | None = None
    """The address, in hex, of the harness's workflow-state file."""
    services: dict[str, str] = {}
    """For each service whose state it holds, the root in hex of the tree with that state."""


class Checkpoint(Label, frozen=True, kw_only=True):
    """Everything in a workspace at one moment."""

    id: str
    parents: tuple[str, ...] = ()
    time: datetime
    branch: str
    root: str = ""
    """The tree's digest in hex. Empty until the checkpoint is sealed, and once it is dropped."""
    annotations: dict[str, str] = {}
    verified: bool | None = None
    """Whether it passed its latest test, if it had one."""
    pinned: bool = False
    dropped: bool = False
    """gc has taken its files; the row stays for the sake of ancestry."""
    uncovered: tuple[str, ...] = ()
    """Paths that were unreadable, or other mounts. It holds only what was seen there before."""

    unsettled: tuple[str, ...] = ()
    """Paths in a plain folder that kept changing while they were read, and may be inconsistent."""

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def moves_head(self) -> bool:
        """Checkpoints that nobody asked for leave `@` alone, so `rollback` keeps its meaning."""
        return self.kind not in ("auto", "side")


class BranchRow(Struct, frozen=True, kw_only=True):
    name: str
    id: str
    """Names the folder of its log, lock and socket."""
    head: str
    root: Digest
    """The files as of log position `sealed`, which may be later than the head."""
    sealed: int = 0
    next_inode: int = 2
    saved: str | None = None
    base: str | None = None
    """The checkpoint that it was forked from."""
    parent: str | None = None
    group: str | None = None
    path: bytes | None = None
    """Where a fork was last mounted."""


class Mark(Struct, frozen=True):
    """What a rename keeps of a folder, and no copy does. A filesystem may give 0 for the last two.

    The device is left out, since its number can change with a reboot.
    """

    inode: int
    generation: int
    born: int

    @property
    def is_unique(self) -> bool:
        """An inode number alone is used again at once, and by every filesystem."""
        return bool(self.generation or self.born)


class FolderRow(Struct, frozen=True, kw_only=True):
    """A branch's plain folder. Main always has one, and a fork may."""

    id: str
    """Of the workspace."""
    branch: str = MAIN
    path: bytes
    plain_root: Digest
    """What the plain files held when cowfs last read or wrote them all."""
    phase: Literal["plain", "moving", "hidden"] = "plain"
    """Whether the plain files are in their place, or in the hidden folder beneath the mount."""
    mark: Mark | None = None
    """Of its folder."""
    displaced: bool = False
    """Another workspace has taken its path, or has taken it in as a subfolder."""
    earlier_mark: Mark | None = None
    """Of the folder that the present one stands in for, which may yet turn up."""

    @property
    def folder(self) -> Path:
        return Path(os.fsdecode(self.path))


class WorkspaceRow(FolderRow, frozen=True, kw_only=True):
    """Main's, which also stands for the workspace."""


WORKSPACE = Table("workspace", WorkspaceRow)  # In the store's own scope, "".
_FORK_FOLDER = Table("folder", FolderRow)  # There too, so no replica carries it.
BRANCH = Table("branch", BranchRow)
CHECKPOINT = Table("checkpoint", Checkpoint, replicated="history")
NAME = Table("name", str, replicated="history")
TIMELINE = Table("timeline", str, replicated="history")
INDEXED = Table("cache-indexed", dict[str, str], replicated="never")
"""For each edition of the index of paths, the key in the timeline below which it is true."""


def new_id() -> str:
    return os.urandom(8).hex()


def branch_folder(store: Store, branch: BranchRow) -> Path:
    return store.path / "branches" / branch.id


def get_workspace(rows: Rows) -> WorkspaceRow:
    workspace = rows.within("").get(WORKSPACE, rows.scope)
    if workspace is None:
        raise NotFound("The workspace has been deleted.", hint="See `cowfs workspace list`.")
    return workspace


def update_workspace(rows: Rows, **changes: object) -> None:
    put_folder(rows, structs.replace(get_workspace(rows), **changes))


def find_folder(rows: Rows, branch: str) -> FolderRow | None:
    if branch == MAIN:
        return get_workspace(rows)
    return rows.within("").get(_FORK_FOLDER, f"{rows.scope}/{branch}")


def get_folder(rows: Rows, branch: str) -> FolderRow:
    if (row := find_folder(rows, branch)) is None:
        raise NotFound(f"Branch {branch!r} has no folder.", hint="See `cowfs branch list`.")
    return row


def folders(rows: Rows) -> list[FolderRow]:
    """Those of one workspace or, in the store's scope, of all. Main's come first."""
    top = rows.within("")
    return [*top.values(WORKSPACE, rows.scope), *top.values(_FORK_FOLDER, rows.scope)]


def put_folder(rows: Rows, row: FolderRow) -> None:
    if isinstance(row, WorkspaceRow):
        rows.within("").put(WORKSPACE, row.id, row)
    else:
        rows.within("").put(_FORK_FOLDER, f"{row.id}/{row.branch}", row)


def update_folder(rows: Rows, branch: str, **changes: object) -> None:
    put_folder(rows, structs.replace(get_folder(rows, branch), **changes))


def forget_folder(rows: Rows, fork: str) -> None:
    rows.within("").delete(_FORK_FOLDER, f"{rows.scope}/{fork}")


def get_branch(rows: Rows, name: str) -> BranchRow:
    branch = rows.get(BRANCH, name)
    if branch is None:
        get_workspace(rows)
        raise NotFound(f"There is no branch {name!r}.", hint="See `cowfs branch list`.")
    return branch


def get_checkpoint(rows: Rows, checkpoint_id: str) -> Checkpoint:
    checkpoint = rows.get(CHECKPOINT, checkpoint_id)
    if checkpoint is None:
        raise NotFound(f"There is no checkpoint {checkpoint_id}.", hint="See `cowfs log`.")
    return checkpoint


def timeline_key(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.time:%Y%m%d%H%M%S%f}{checkpoint.id}"


def add_checkpoint(rows: Rows, checkpoint: Checkpoint) -> None:
    if checkpoint.name:
        if rows.get(NAME, checkpoint.name) in (None, checkpoint.id):
            rows.put(NAME, checkpoint.name, checkpoint.id)
        else:  # A crash came between the log and the claim, and the name went to another.
            checkpoint = structs.replace(checkpoint, name=None)
    put_checkpoint(rows, checkpoint)
    rows.put(TIMELINE, timeline_key(checkpoint), checkpoint.id)


def put_checkpoint(rows: Rows, checkpoint: Checkpoint) -> None:
    """The way to give one a tree, or another, or none: later ones are compared with it."""
    rows.put(CHECKPOINT, checkpoint.id, checkpoint)
    if (editions := indexed(rows)) and (key := timeline_key(checkpoint)) < max(editions.values()):
        rows.put(INDEXED, "", {edition: min(below, key) for edition, below in editions.items()})


def indexed(rows: Rows) -> dict[str, str]:
    with suppress(Damaged):  # A cache must not stop a seal.
        return rows.get(INDEXED, "") or {}
    return {}


def new_checkpoint(
    label: Label,
    branch: str,
    parents: tuple[Checkpoint, ...],
    root: Digest = b"",
    uncovered: tuple[str, ...] = (),
    unsettled: tuple[str, ...] = (),
) -> Checkpoint:
    # Later than its parents even if the clock steps back, so time order is also ancestry order.
    time = max(
        [datetime.now(UTC), *(parent.time + timedelta(microseconds=1) for parent in parents)]
    )
    return Checkpoint(
        **{field: getattr(label, field) for field in Label.__struct_fields__},
        id=new_id(),
        parents=tuple(parent.id for parent in parents),
        time=time,
        branch=branch,
        root=root.hex(),
        uncovered=uncovered,
        unsettled=unsettled,
    )
