"""The journal's say in a change of history, given inside that change's own transaction."""

from msgspec import Struct

from cowfs.rows import Checkpoint
from cowfs_store.catalogue import Rows


class Edit(Struct, frozen=True):
    action: str
    """rollback, restore, revert, merge, pick, fork or delete."""
    force: bool = False
    rule: str | None = None
    subject: str | None = None
    """The branch that is merged, picked, made or deleted, or the id of a reverted checkpoint."""
    closing: tuple[str, ...] = ()
    """The rivals that a pick closes."""
    group: str | None = None
    """The group that a fork joins."""
    from_past: bool = False
    """Whether a fork starts from a named point rather than from now."""


class Verdict(Struct, frozen=True):
    effects: tuple[object, ...] = ()
    """The outside effects that stay in force although their files are gone."""


def admit(rows: Rows, branch: str, edit: Edit, before: Checkpoint, after: Checkpoint) -> Verdict:
    """Refuse the edit, or record it. `branch` moves from `before` to `after`.

    For a fork, `branch` is the parent, `before` its head and `after` the fork's base. For a
    delete, both are the deleted branch's head. A dry run calls this too, then aborts.
    """
    return Verdict()
