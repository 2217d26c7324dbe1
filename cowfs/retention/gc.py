"""Drop the checkpoints that have expired, then give their space back."""

import logging
from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from functools import partial

from msgspec import Struct

from cowfs import rows as tables
from cowfs import settings
from cowfs.errors import NoSpace, Refused
from cowfs.git import states
from cowfs.history import path_index, refs
from cowfs.progress import Progress
from cowfs.retention import ceiling, holds, maintenance, output, policy, prompts, quota
from cowfs.retention.ceiling import Overdue
from cowfs.retention.collect import collect, reclaimable
from cowfs.retention.erasure import erase_deleted_rows
from cowfs.retention.policy import Policy
from cowfs.rows import Checkpoint
from cowfs.settings import retention
from cowfs.times import parse_span
from cowfs_store import packs
from cowfs_store.catalogue import Rows
from cowfs_store.store import Store

logger = logging.getLogger("cowfs")
_DROPPED_AT_ONCE = 500  # A transaction must fit in the reserve of a full disk.
_ROOMY_DISK = 1 << 30

Choice = Policy | list[str]
"""What a workspace gives up: what has expired, or just these checkpoints."""
Chooser = Callable[[Rows, Collection[str]], list[Checkpoint]]
"""Picks a workspace's checkpoints to drop, given the ids that steps hold."""


class Collected(Struct, frozen=True, kw_only=True):
    """What gc did, or in a dry run would do."""

    dropped: list[str]
    """The ids of the checkpoints."""
    kept: int
    freed_bytes: int
    store_bytes: int
    dry_run: bool
    overdue: list[Overdue] = []
    """What stays although it is older than `retention.max_age`."""


def _chooser(choice: Choice) -> Chooser:
    if isinstance(choice, Policy):
        return lambda rows, held: policy.expired(rows, choice, held)
    return _by_id(choice)


def _by_id(ids: list[str]) -> Chooser:
    def choose(rows: Rows, held: Collection[str]) -> list[Checkpoint]:
        named = (tables.get_checkpoint(rows, wanted) for wanted in dict.fromkeys(ids))
        doomed = [checkpoint for checkpoint in named if not checkpoint.dropped]
        # A timer's checkpoints branch off nearly every other, and would leave none to drop.
        bases = policy.merge_bases_among(rows, doomed, of_automatic=False)
        needed = {
            base: f"a merge of {' and '.join(users[:2])} would start from it"
            for base, users in bases.items()
        } | policy.indispensable(rows, held)
        for wanted in ids:
            if wanted in needed:
                raise Refused(
                    f"Checkpoint {wanted} cannot be dropped: {needed[wanted]}.",
                    hint="Nothing has changed. Drop it once that is no longer so.",
                )
        return doomed

    return choose


def run(
    store: Store, choices: Mapping[str, Choice], *, dry_run: bool, progress: Progress | None
) -> Collected:
    """`choices` is by workspace. The sweep always covers the whole store."""
    with maintenance.maintaining(store):
        before = quota.store_size(store.path)
        failures = [e for one in choices for e in maintenance.empty_logs(store, one).values()]
        dropped = _drop_all(store, choices, dry_run)
        if dry_run:
            freed = reclaimable(store, set(dropped), progress)
        else:
            _erase_old_records(store, choices)
            unreadable = collect(store, progress)
            if any(isinstance(error, NoSpace) for error in failures):  # There may be room now.
                failures = [
                    e for one in choices for e in maintenance.empty_logs(store, one).values()
                ]
                dropped += _drop_all(store, choices, False)
                unreadable = collect(store, progress)
            erase_deleted_rows(store)
            for one in choices:
                states.sweep(store, one)
                path_index.update(store, one, progress, recheck=True)
            for pack in unreadable:
                path = packs.pack_path(store.objects.folder, pack)
                logger.warning("%s cannot be read in full. Run `cowfs fsck --repair`.", path)
            freed = max(before - quota.store_size(store.path), 0)
        for error in failures:
            logger.warning("A branch's log could not be sealed, and stays. %s", error)
        with store.catalogue.reading() as rows:
            kept = sum(1 for one in choices for _ in refs.timeline(rows.within(one)))
        return Collected(
            dropped=list(dropped),
            kept=kept - len(dropped) * dry_run,
            freed_bytes=freed,
            store_bytes=quota.store_size(store.path) - freed * dry_run,
            dry_run=dry_run,
            overdue=_overdue(store, choices, set(dropped)),
        )


def run_unattended(store: Store, workspace: str) -> None:
    """A mount's gc: each workspace's standing policy, then `workspace`'s quota."""
    with maintenance.maintaining(store, wait=False) as alone:
        if not alone:
            return
        choices = {
            one: Policy.standing(store, one)
            for one in maintenance.workspace_ids(store)
            if parse_span(settings.load(store.path, one, retention.Section).interval)
        }
        dropped = _drop_all(store, choices, False)
        erased = _erase_old_records(store, choices)
        # Under a ceiling, dropped data must leave the disk, however little room that gains.
        collect(store, thorough=bool(_ceilings(choices) and (dropped or erased)))
        standing = Policy.standing(store, workspace)
        least = Policy(keep_last=standing.keep_last, keep_named=standing.keep_named)
        oldest: set[str] = set()
        while quota.is_nearly_full(store, workspace):
            with store.catalogue.reading(workspace) as rows:
                spare = [one.id for one in policy.expired(rows, least) if one.id not in oldest]
            oldest.update(spare[: len(spare) // 3 + 1])
            dropped += _drop(store, workspace, partial(_expired_among, oldest, least))
            collect(store)
            if len(spare) <= 1:
                break
        if dropped or erased:
            erase_deleted_rows(store)
            logger.info("gc dropped %d checkpoints.", len(dropped))
        for one in choices:
            path_index.update(store, one, recheck=True)


def _ceilings(choices: Mapping[str, Choice]) -> dict[str, datetime]:
    return {one: c.ceiling for one, c in choices.items() if isinstance(c, Policy) and c.has_ceiling}


def _erase_old_records(store: Store, choices: Mapping[str, Choice]) -> int:
    erased = 0
    for workspace, oldest in _ceilings(choices).items():
        with store.catalogue.writing(workspace) as rows:
            erased += ceiling.erase_records(rows, oldest)
    return erased


def _overdue(store: Store, choices: Mapping[str, Choice], going: Collection[str]) -> list[Overdue]:
    found = []
    for workspace, oldest in _ceilings(choices).items():
        with store.catalogue.reading(workspace) as rows:
            found += ceiling.overdue(rows, oldest, holds.held(store, rows), going)
    return found


def _expired_among(
    ids: set[str], rules: Policy, rows: Rows, held: Collection[str]
) -> list[Checkpoint]:
    expired = policy.expired(rows, rules, held)
    return policy.without_merge_bases(rows, [one for one in expired if one.id in ids])


def _drop_all(store: Store, choices: Mapping[str, Choice], dry_run: bool) -> list[str]:
    choosers = {one: _chooser(choice) for one, choice in choices.items()}
    if not dry_run:
        return [gone for one, choose in choosers.items() for gone in _drop(store, one, choose)]
    with store.catalogue.reading() as rows:
        scopes = ((rows.within(one), choose) for one, choose in choosers.items())
        return [c.id for scope, choose in scopes for c in choose(scope, holds.held(store, scope))]


def _drop(store: Store, workspace: str, choose: Chooser) -> list[str]:
    dropped: list[str] = []
    while True:
        # Chosen in the transaction that drops them, so that no pin or fork can come between.
        with store.catalogue.writing(workspace) as rows:
            chosen = choose(rows, holds.held(store, rows))
            # The newest first, so that none of those that are left loses its merge base.
            batch = chosen[-_DROPPED_AT_ONCE:] if store.reserve.spare() < _ROOMY_DISK else chosen
            for checkpoint in batch:
                policy.drop(rows, checkpoint)
            output.release(rows, {checkpoint.id for checkpoint in batch})
            prompts.release(rows, batch)
        dropped[:0] = [checkpoint.id for checkpoint in batch]
        if len(batch) == len(chosen):
            return dropped
