"""Declaring a task to the exact checker."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from cowfs.effects import exact, journal, planning, trail
from cowfs.effects.exact import limits
from cowfs.effects.journal import Body
from cowfs.errors import Invalid, NotFound, Refused
from cowfs.text import quoted, storable
from cowfs_store.catalogue import Rows
from cowfs_store.store import Store

File = str | os.PathLike[str]
Source = File | Mapping[str, object]


class Plans:
    """`Workspace.plan`. A plan is given as a TOML or JSON file's path, or as a dict."""

    def __init__(self, store: Store, workspace: str, branch: str) -> None:
        self._store, self._workspace, self._branch = store, workspace, branch

    def set(self, source: Source) -> exact.PlanSummary:
        """Put this branch and its later forks under a plan. A finished plan may be replaced."""
        plan = exact.parse_plan(*_text(source))
        with planning.certifying(self._store.path), self._store.publishing(self._workspace) as rows:
            if (old := planning.load(rows)) and _is_unfinished(old):
                raise Refused(
                    "The workspace has a plan that is not finished.",
                    hint="Add to it with `cowfs plan extend`, or drop it with `cowfs plan clear`.",
                )
            planning.forget(rows)
            verdict = exact.set_plan(plan, self._branch, _spent(rows, plan))
            record = self._install(rows, "plan set", verdict)
        return exact.summarize(record)

    def extend(self, source: Source) -> exact.PlanSummary:
        """Add actions, rules, waivers and work, or loosen the policy."""
        text, name = _text(source)
        with planning.certifying(self._store.path), self._store.publishing(self._workspace) as rows:
            record = _required(rows)
            plan = exact.parse_plan(text, name, record)
            verdict = exact.edit(record, exact.Extend(self._branch, plan, _spent(rows, plan)))
            record = self._install(rows, "plan extended", verdict)
        return exact.summarize(record)

    def clear(self, *, force: bool = False, dry_run: bool = False) -> None:
        """Go back to the journal alone. An unfinished plan needs `force`, which is recorded."""
        with self._store.catalogue.writing(self._workspace) as rows:
            if _is_unfinished(_required(rows)) and not force:
                raise Refused(
                    "The plan has unfinished work.",
                    hint="See `cowfs plan show`. --force drops it, and is recorded.",
                )
            if dry_run:
                return
            planning.forget(rows)
            entry = journal.draft(rows, "plan cleared", self._branch, forced=force)
            journal.append(rows, Body(entry=entry), new_epoch=True)

    def show(self) -> exact.PlanSummary | None:
        """What each branch has left to do. None if there is no plan."""
        with self._store.catalogue.reading(self._workspace) as rows:
            record = planning.load(rows)
        return exact.summarize(record) if record else None

    @staticmethod
    def check_proof(path: File) -> exact.CheckedProof:
        """Verify a refusal's certificate. It needs no workspace."""
        return exact.verify(_read(path, limits.CERTIFICATE_BYTES))

    def _install(self, rows: Rows, kind: str, verdict: exact.Verdict) -> exact.Record:
        record = planning.require(verdict)
        planning.save(rows, record, trail.now(rows, self._branch))
        entry = journal.draft(rows, kind, self._branch, facts={"digest": exact.digest_of(record)})
        journal.append(rows, Body(entry=entry), new_epoch=True)
        return record


def _text(source: Source) -> tuple[bytes, str]:
    if not isinstance(source, Mapping):
        return _read(source, limits.PLAN_BYTES), storable(os.fspath(source))
    try:
        return msgspec.json.encode(dict(source)), "plan"
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"plan: {error}.", hint="Use only what JSON can hold.") from None


def _read(path: File, limit: int) -> bytes:
    """One byte past the limit is enough to refuse the file."""
    try:
        with Path(path).open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise Invalid(f"Cannot read {quoted(path)}: {error.strerror}.", "Check the path.") from None


def _required(rows: Rows) -> exact.Record:
    record = planning.load(rows)
    if record is None:
        raise NotFound("The workspace has no plan.", hint="Declare one with `cowfs plan set FILE`.")
    return record


def _is_unfinished(record: exact.Record) -> bool:
    return any(branch.state == "open" for branch in exact.summarize(record).branches)


def _spent(rows: Rows, plan: exact.Plan) -> tuple[tuple[str, str], ...]:
    """The plan's keys that were authorized before it, oldest first."""
    found = (journal.find(rows, action.key) for action in plan.actions.values())
    bodies = sorted((b for b in found if b and b.authorized), key=lambda body: body.authorized)
    return tuple((body.effect.key, body.effect.digest) for body in bodies)
