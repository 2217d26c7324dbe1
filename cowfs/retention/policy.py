"""Which checkpoints stay."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Self

from msgspec import Struct, structs

from cowfs import rows as tables
from cowfs import settings
from cowfs.history import refs
from cowfs.replica.keep import unpushed
from cowfs.rows import BranchRow, Checkpoint
from cowfs.settings import retention
from cowfs.times import parse_span
from cowfs_store.catalogue import Rows
from cowfs_store.store import Store


class Policy(Struct, frozen=True, kw_only=True):
    """A checkpoint stays if any rule keeps it."""

    keep_last: int = 0
    keep_within: timedelta = timedelta(0)
    keep_daily: int = 0
    keep_named: bool = True

    @classmethod
    def standing(cls, store: Store, workspace: str) -> Self:
        section = settings.load(store.path, workspace, retention.Section)
        return cls(
            keep_last=section.keep_last,
            keep_within=parse_span(section.keep_within),
            keep_daily=section.keep_daily,
            keep_named=section.keep_named,
        )


def expired(rows: Rows, policy: Policy) -> list[Checkpoint]:
    """The checkpoints that nothing keeps, oldest first."""
    needed, oldest = indispensable(rows), datetime.now(UTC) - policy.keep_within
    branches = {row.name for row in rows.values(tables.BRANCH)}
    counts: dict[str, int] = defaultdict(int)
    days: dict[str, set[date]] = defaultdict(set)
    found = []
    for checkpoint in refs.timeline(rows):
        # Deleted branches share one allowance, or each would keep checkpoints for ever.
        line = checkpoint.branch if checkpoint.branch in branches else ""
        day = checkpoint.time.astimezone().date()
        ends_a_day = day not in days[line] and len(days[line]) < policy.keep_daily
        counts[line] += 1
        days[line].add(day)
        if not (
            checkpoint.id in needed
            or checkpoint.kind == "side"
            or (checkpoint.name and policy.keep_named)
            or counts[line] <= policy.keep_last
            or (policy.keep_within and checkpoint.time >= oldest)
            or ends_a_day
        ):
            found.append(checkpoint)
    return found[::-1]


def indispensable(rows: Rows) -> dict[str, str]:
    """The ids that no request may drop, each with the reason."""
    branches = rows.values(tables.BRANCH)
    reasons = dict.fromkeys(unpushed(rows), "it has yet to be pushed to a replica")
    reasons |= dict.fromkeys(_meeting_points(rows, branches), "a merge would start from it")
    for branch in branches:
        verified = refs.latest_verified(rows, branch)
        for found, role in (
            (verified and verified.id, "@verified"),
            (branch.saved, "@saved"),
            (branch.base, "the base"),
            (branch.head, "the current checkpoint"),
        ):
            if found:
                reasons[found] = f"it is {role} of branch {branch.name!r}"
    return reasons | {found.id: "it is pinned" for found in refs.timeline(rows) if found.pinned}


def drop(rows: Rows, checkpoint: Checkpoint) -> None:
    """Its row stays, for the sake of ancestry. Its name is free again."""
    if checkpoint.name:
        rows.delete(tables.NAME, checkpoint.name)
    gone = structs.replace(checkpoint, dropped=True, root="", state=None, name=None)
    rows.put(tables.CHECKPOINT, checkpoint.id, gone)


def _meeting_points(rows: Rows, branches: list[BranchRow]) -> Iterator[str]:
    """The merge bases of every two branches, in one walk for them all.

    They are among the checkpoints that lead to more heads than any one of their children does.
    """
    children: dict[str, list[int]] = defaultdict(list)  # For each, the heads that it leads to.
    for bit, branch in enumerate(branches):
        children[branch.head].append(1 << bit)
    everyone = (1 << len(branches)) - 1
    for _, checkpoint_id in rows.items(tables.TIMELINE, reverse=True):
        if all(everyone in masks for masks in children.values()):
            return
        if masks := children.pop(checkpoint_id, None):
            heads = 0
            for mask in masks:
                heads |= mask
            if heads not in masks:
                yield checkpoint_id
            for parent in tables.get_checkpoint(rows, checkpoint_id).parents:
                children[parent].append(heads)
