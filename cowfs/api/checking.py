"""fsck."""

from cowfs.api.places import PathLike, resolved
from cowfs.api.retention import existing_store
from cowfs.api.session import Session
from cowfs.integrity import repair as checker
from cowfs.integrity.findings import Checked, Problem
from cowfs.mount import table
from cowfs.mount.plain import Progress

__all__ = ["Checked", "Problem", "fsck"]


class Checking(Session):
    def fsck(self, *, repair: bool = False) -> Checked:
        """Read and check the whole store, since its workspaces share their data."""
        return checker.fsck(self._store, repair=repair, progress=self.progress)


def fsck(
    store: PathLike | None = None,
    *,
    path: PathLike | None = None,
    repair: bool = False,
    progress: Progress | None = None,
) -> Checked:
    """As `Workspace.fsck`, for a store in which no workspace need open.

    Without `store`, a `path` in a mount means that mount's store.
    """
    if not store and path and (mount := table.holding(resolved(path))) and mount.source:
        store = mount.source.store
    return checker.fsck(existing_store(store), repair=repair, progress=progress)
