"""Listing and searching checkpoints."""

import logging
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import dropwhile, islice, takewhile

from msgspec import Struct

from cowfs import rows as tables
from cowfs.browse.reading import every_tree
from cowfs.client.branch import Branch, Ref
from cowfs.client.places import PathLike
from cowfs.effects import journal
from cowfs.effects.records import Effect
from cowfs.errors import Damaged, Invalid, StorageFailed
from cowfs.history import branches, path_index, refs, turns
from cowfs.history.changes import Change, describe
from cowfs.history.classes import classified
from cowfs.history.fates import Fate, Fates, effects_in, effects_since
from cowfs.history.outline import outlined
from cowfs.history.path_index import Index
from cowfs.history.search import PathSearch
from cowfs.history.timeline import Timeline
from cowfs.history.turns import Turn
from cowfs.progress import Meter
from cowfs.rows import Checkpoint
from cowfs.settings import paths as path_settings
from cowfs.text import storable
from cowfs.times import parse_moment
from cowfs.tree.editor import empty_tree

__all__ = ["History", "LogEntry"]

logger = logging.getLogger("cowfs")
Moment = str | datetime | timedelta
_MATCHES = 1000


class LogEntry(Struct, frozen=True):
    """One checkpoint of a `History`."""

    checkpoint: Checkpoint
    follows: list[str]
    """Its parents as a graph shows them: past dropped checkpoints, and by way of the timer's."""
    branches: list[str]
    """The branches whose `@` it is."""
    matches: list[Change]
    """With a path or `deleted`, the changes looked for: a thousand at most, the person's first."""
    before: str | None
    """The checkpoint that holds those paths as they were."""
    turn: Turn | None = None
    """That of an agent's step."""
    effects: list[Effect] = []
    """The outside actions that were begun since its parent, as they stand now."""
    taken_back: Fate | None = None
    """How this branch has since lost its changes, if it has."""


class History(Struct, frozen=True):
    """A log, with what is needed to draw it."""

    entries: list[LogEntry]
    head: str
    more: bool
    """Whether the limit cut the list."""
    effects: list[Effect] = []
    """The outside actions that were begun since `head`."""


def log(
    here: Branch,
    path: PathLike | None = None,
    *,
    grep: str | None = None,
    deleted: bool = False,
    since: Moment | None = None,
    branch: str | None = None,
    limit: int | None = None,
    run: str | None = None,
) -> list[Checkpoint]:
    """The workspace's checkpoints, newest first. Those that a rollback left behind count.

    Each filter narrows the list: to those that changed `path` (a file, a folder or, if no
    path ever had that name, a pattern), that removed something, whose label or prompt holds `grep`
    in any case, that are no older than `since`, or that were taken on `branch` or lead up to it.
    `run` keeps those of one run, and the start of its id will do.
    """
    found = search_log(
        here, path, grep=grep, deleted=deleted, since=since, branch=branch, limit=limit, run=run
    )
    return [entry.checkpoint for entry in found.entries]


def search_log(
    here: Branch,
    path: PathLike | None = None,
    *,
    grep: str | None = None,
    deleted: bool = False,
    since: Moment | None = None,
    branch: str | None = None,
    limit: int | None = None,
    run: str | None = None,
    scan: bool = True,
) -> History:
    """As `log`, with what it takes to draw the graph and to get a file back.

    Without `scan`, a plain folder is not read, so its latest edits get no checkpoint.
    """
    if limit is not None and limit < 0:
        raise Invalid(f"{limit} cannot be a limit.", hint="Give 0 or more, or None for all.")
    oldest = None if since is None else parse_moment(since)
    search = None
    if path is not None or deleted:
        search = PathSearch(here.relative(path or "."), every_tree(here, scan), deleted=deleted)
    try:
        with here.steward(scan=scan):
            here.seal()
            here.seal_others()
    except (StorageFailed, Damaged) as error:
        logger.warning("%s The newest checkpoints may not be listed yet.", error)
    tips: dict[str, list[str]] = {}
    with here.rows() as rows:
        for row in rows.values(tables.BRANCH):
            if not branches.is_view(row.name):
                tips.setdefault(row.head, []).append(row.name)
        head = tables.get_branch(rows, here.name).head
        start = None if branch is None else tables.get_branch(rows, branch).head
        ended = rows.get(branches.ENDED, branch) if branch else None
        run = refs.run_named(rows, storable(run)) if run else None
        latest = effects_since(rows, here.name, head)
    timeline, fates = Timeline(here.store, here.workspace), Fates(here.name, head)
    narrowed = _Narrowed(here, timeline, search)
    found = iter(timeline if branch else narrowed)
    if oldest:
        found = takewhile(lambda checkpoint: checkpoint.time >= oldest, found)
    if branch and start:
        found = timeline.leading_to(found, start, branch, ended)
    if run:
        found = (checkpoint for checkpoint in found if checkpoint.run == run)
    if grep is not None:
        wanted = storable(grep).casefold()
        found = (one for one in found if wanted in _label_text(one, turn_of(here, one)))

    def entries() -> Iterator[LogEntry]:
        meter = Meter("Searching", here.progress)
        for checkpoint in found:
            meter.add(1, 0)
            matches, before = _matches(here, search, checkpoint, timeline)
            if matches or not search:
                follows, names = timeline.follows(checkpoint), tips.get(checkpoint.id, [])
                turn = turn_of(here, checkpoint)
                with here.rows() as rows:
                    after = effects_in(rows, checkpoint), fates.of(rows, checkpoint, narrowed.index)
                yield LogEntry(checkpoint, list(follows), names, matches, before, turn, *after)

    taken = list(islice(entries(), None if limit is None else min(limit + 1, sys.maxsize)))
    return History(taken[:limit], head, limit is not None and len(taken) > limit, latest)


def revision(here: Branch) -> str:
    """Text that changes whenever `history` may have. It reads no files, so it can be polled."""
    head = here.head  # A mount's newest checkpoint may be only in its log.
    with here.rows() as rows:
        # An effect becomes unknown when its sender ends, which commits nothing.
        unknown = sum(effect.state == "unknown" for effect in journal.effects(rows, only_open=True))
        return f"{head}.{rows.transaction.id()}.{unknown}"


def turn_of(here: Branch, ref: Ref = "@") -> Turn | None:
    """The turn, with its prompt, that a checkpoint belongs to. Only an agent's steps have one."""
    checkpoint = ref if isinstance(ref, Checkpoint) else here.resolve(ref)
    if checkpoint.kind != "step":
        return None
    with here.rows() as rows:
        return turns.of(rows, checkpoint)


class _Narrowed:
    """The checkpoints that may match: all that the index lacks, then those that it chooses."""

    def __init__(self, here: Branch, timeline: Timeline, search: PathSearch | None) -> None:
        self._here, self._timeline = here, timeline
        self._search = search if search and (search.literal or search.deleted) else None
        self.index = path_index.load(here.store, here.workspace) if search else Index()

    def __iter__(self) -> Iterator[Checkpoint]:
        here, search = self._here, self._search
        for count, checkpoint in enumerate(self._timeline):
            if search and count == path_index.LAG:
                self.index = path_index.update(here.store, here.workspace, here.progress)
            if search and (key := tables.timeline_key(checkpoint)) < self.index.below:
                keys = self.index.candidates(search.literal, deleted=search.deleted)
                yield from self._timeline.only(dropwhile(key.__lt__, keys))
                return
            yield checkpoint


def _matches(
    here: Branch, search: PathSearch | None, checkpoint: Checkpoint, timeline: Timeline
) -> tuple[list[Change], str | None]:
    if search is None:
        return [], None
    for before in timeline.compared_with(checkpoint):
        old = here.tree(before) if before else empty_tree(here.store.forest)
        new = here.tree(checkpoint)
        if found := [*map(describe, search.between(old, new))]:
            rules = here.settings_anyway(path_settings.Section)
            whole = outlined(classified(found, rules), old, new, rules, [search.path])
            return whole.cut(_MATCHES), before.id if before else None
    return [], None


def _label_text(checkpoint: Checkpoint, turn: Turn | None) -> str:
    pairs = (
        *checkpoint.meta.items(),
        *checkpoint.annotations.items(),
        *checkpoint.external.items(),
    )
    prompt = turn.prompt if turn else None
    texts = checkpoint.name, checkpoint.message, checkpoint.run, prompt, *map("=".join, pairs)
    return "\n".join(filter(None, texts)).casefold()
