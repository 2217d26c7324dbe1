"""Which checkpoints stay."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, timedelta
from functools import reduce
from itertools import count
from operator import or_
from typing import Self

from msgspec import Struct, structs

from cowfs import rows as tables
from cowfs import settings
from cowfs.history import refs
from cowfs.replica.keep import unpushed
from cowfs.rows import Checkpoint
from cowfs.settings import retention
from cowfs.times import parse_span
from cowfs_store.catalogue import Rows
from cowfs_store.store import Store

_NO_CEILING = datetime.min.replace(tzinfo=UTC)


class Policy(Struct, frozen=True, kw_only=True):
    """A checkpoint stays if any rule keeps it, unless it was taken before `ceiling`."""

    keep_last: int = 0
    keep_within: timedelta = timedelta(0)
    keep_daily: int = 0
    keep_named: bool = True
    ceiling: datetime = _NO_CEILING

    @classmethod
    def standing(cls, store: Store, workspace: str) -> Self:
        section = settings.load(store.path, workspace, retention.Section)
        max_age = parse_span(section.max_age)
        return cls(
            keep_last=section.keep_last,
            keep_within=parse_span(section.keep_within),
            keep_daily=section.keep_daily,
            keep_named=section.keep_named,
            ceiling=datetime.now(UTC) - max_age if max_age else _NO_CEILING,
        )

    @property
    def has_ceiling(self) -> bool:
        return self.ceiling != _NO_CEILING


def expired(rows: Rows, policy: Policy, held: Collection[str] = ()) -> list[Checkpoint]:
    """The checkpoints that nothing keeps, oldest first."""
    needed = indispensable(rows, held, policy.ceiling)
    oldest = datetime.now(UTC) - policy.keep_within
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
        wanted = checkpoint.time >= policy.ceiling and (
            checkpoint.kind == "side"
            or (checkpoint.name and policy.keep_named)
            or counts[line] <= policy.keep_last
            or (policy.keep_within and checkpoint.time >= oldest)
            or ends_a_day
        )
        if not (wanted or checkpoint.id in needed):
            found.append(checkpoint)
    young = without_merge_bases(rows, [one for one in found[::-1] if one.time >= policy.ceiling])
    old = [one for one in found[::-1] if one.time < policy.ceiling]
    # Past the ceiling, only the branches themselves must still be able to merge.
    heads = {branch.head for branch in rows.values(tables.BRANCH)}
    bases = dict(_meeting_points(rows, heads)) if old else {}
    return [one for one in old if one.id not in bases] + young


def without_merge_bases(rows: Rows, doomed: list[Checkpoint]) -> list[Checkpoint]:
    """A fork from any checkpoint that stays must be able to merge with one from any other."""
    bases = merge_bases_among(rows, doomed)
    return [checkpoint for checkpoint in doomed if checkpoint.id not in bases]


def merge_bases_among(
    rows: Rows, doomed: list[Checkpoint], *, of_automatic: bool = True
) -> dict[str, list[str]]:
    """Those that a merge of the other checkpoints would start from, each with some of those."""
    if not (going := {checkpoint.id for checkpoint in doomed}):
        return {}
    staying = {c.id for c in refs.timeline(rows) if of_automatic or c.moves_head or c.pinned}
    staying.update(branch.head for branch in rows.values(tables.BRANCH))
    return {one: users for one, users in _meeting_points(rows, staying - going) if one in going}


def indispensable(
    rows: Rows, held: Collection[str] = (), ceiling: datetime = _NO_CEILING
) -> dict[str, str]:
    """The ids that no request may drop, each with the reason."""
    reasons = dict.fromkeys(unpushed(rows), "it has yet to be pushed to a replica")
    reasons |= dict.fromkeys(held, "a step that is still running may go back to it")
    for branch in rows.values(tables.BRANCH):
        verified = refs.latest_verified(rows, branch)
        saved = rows.get(tables.CHECKPOINT, branch.saved) if branch.saved else None
        for found, role in (
            (verified and verified.time >= ceiling and verified.id, "@verified"),
            (saved and saved.time >= ceiling and saved.id, "@saved"),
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
    gone = structs.replace(checkpoint, dropped=True, root="", state=None, services={}, name=None)
    if not checkpoint.run:  # A run's report still lists its dropped steps.
        gone = structs.replace(gone, message="", meta={}, external={})
    tables.put_checkpoint(rows, gone)


def _meeting_points(rows: Rows, staying: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """The merge bases of every two of `staying`, and of those bases, in one walk for them all.

    They are among the checkpoints that lead to more of them than any one of their children does.
    Each comes with the nearest that it leads to. Where history only forks, they are fewer than
    `staying`.
    """
    children: dict[str, list[tuple[int, str]]] = defaultdict(list)
    """For each child, the set in bits of all that it leads to, and the nearest of them."""
    bits = (1 << number for number in count())
    for _, checkpoint_id in rows.items(tables.TIMELINE, reverse=True):
        below = children.pop(checkpoint_id, [])
        if not below and checkpoint_id not in staying:
            continue
        checkpoint = tables.get_checkpoint(rows, checkpoint_id)
        reached = reduce(or_, (mask for mask, _ in below), 0)
        nearest = next((one for mask, one in below if mask == reached), None)
        if below and not nearest:
            yield checkpoint_id, [one for _, one in below]
        if checkpoint_id in staying or not (nearest or checkpoint.dropped):
            reached, nearest = reached | next(bits), checkpoint_id
        for parent in checkpoint.parents:
            children[parent].append((reached, nearest or below[0][1]))
