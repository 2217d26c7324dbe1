"""The exact checker's record in the catalogue, and cowfs's edits in the checker's terms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from shlex import quote

import msgspec

from cowfs.effects import exact, trail
from cowfs.effects.edit import Edit
from cowfs.errors import Error, Invalid, Refused
from cowfs.rows import Checkpoint, get_checkpoint
from cowfs_store import disk
from cowfs_store.catalogue import Rows, Table

_RECORD = Table("plan", msgspec.Raw)
_VERSION = Table("plan-version", int)
"""By time, which places checkpoints in the record's history."""
_QUESTION = "\0"


class Rejected(Refused):
    """An outcome of the plan would become impossible."""

    certificate: Path | None = None
    """The proof, for `cowfs plan check-proof`."""


def load(rows: Rows) -> exact.Record | None:
    stored = rows.get(_RECORD, "")
    return msgspec.msgpack.decode(stored, type=exact.Record) if stored else None


def preload(rows: Rows) -> None:
    """Import the checker if an edit will need it. A mount must not import while it is paused."""
    if rows.get(_RECORD, ""):
        exact.load()


def save(rows: Rows, record: exact.Record, moment: datetime) -> None:
    rows.put(_RECORD, "", msgspec.Raw(msgspec.msgpack.encode(record)))
    rows.put(_VERSION, trail.newest_first(moment), record.version)


def forget(rows: Rows) -> None:
    rows.delete(_RECORD, "")
    for moment, _ in list(rows.items(_VERSION)):
        rows.delete(_VERSION, moment)


def require(verdict: exact.Verdict) -> exact.Record:
    """A rejection takes its question along in the hint, which alone reaches another process."""
    if verdict.kind == "reject":
        question = msgspec.json.encode(verdict.question).decode()
        raise Rejected(verdict.message, verdict.hint + _QUESTION + question)
    return verdict.require()


@contextmanager
def certifying(store: Path) -> Iterator[None]:
    """Write the certificate of a rejection. Enter it outside the transaction: proofs are slow."""
    try:
        yield
    except Rejected as error:
        error.hint, _, question = error.hint.partition(_QUESTION)
        if question:
            try:
                error.certificate = _write_certificate(store, question)
                error.hint += f" Proof: `cowfs plan check-proof {quote(str(error.certificate))}`."
            except Error as failure:
                error.hint += f" There is no certificate. {failure.message}"
        raise


def admit(rows: Rows, branch: str, edit: Edit, target: Checkpoint, moment: datetime) -> bool:
    """Refuse the edit or install it. False if no plan covers it."""
    question = _question(rows, branch, edit, target.id)
    if question:
        save(rows, require(exact.edit(*question)), moment)
    elif edit.rule:
        raise Invalid(
            f"No plan covers this {edit.action}, so there is no rule {edit.rule!r}.",
            hint="Leave out --rule, or see `cowfs plan show`.",
        )
    return question is not None


def require_decidable(rows: Rows, branch: str, edit: Edit, target: str = "") -> None:
    """Call before the branch is paused: the search that reaches its limit is the longest one.

    It only reads. `target` is the id of a rollback's checkpoint.
    """
    question = _question(rows, branch, edit, target)
    if question and (verdict := exact.edit(*question)).kind == "too-large":
        verdict.require()


def _question(
    rows: Rows, branch: str, edit: Edit, target: str
) -> tuple[exact.Record, exact.Request] | None:
    record = None if edit.action in ("restore", "revert") else load(rows)
    reads = [branch, edit.subject or ""] if edit.action in ("merge", "pick") else [branch]
    reads = [edit.subject or branch] if edit.action == "delete" else reads
    if not record or not all(exact.covers(record, b) for b in reads):
        return None
    if (edit.action == "rollback" or edit.from_past) and target not in record.checkpoints:
        point = get_checkpoint(rows, target)
        earlier = rows.items(_VERSION, start=trail.newest_first(point.time))
        version = next((version for _, version in earlier), 0)
        record = exact.checkpoint(record, target, point.branch, version)
    request = _request(branch, edit, target)
    consents = edit.force or (edit.action == "rollback" and _is_retry(record, branch, target))
    if consents and isinstance(
        request, exact.RestoreReplace | exact.MergeSelect | exact.DeleteBranch
    ):
        request = exact.waived(record, request, record.owner)
    return record, request


def _is_retry(record: exact.Record, branch: str, checkpoint: str) -> bool:
    """`rewind` also covers a rollback that leaves the work as it is, however often it is made."""
    point = record.checkpoints[checkpoint]
    then, now = (
        record.remaining(point.stint, point.calls),
        record.remaining(exact.leaf_of(record, branch)),
    )
    return "rewind" in record.waive and then == now


def _request(branch: str, edit: Edit, target: str) -> exact.Request:
    subject, rule = edit.subject or branch, edit.rule or ""
    match edit.action:
        case "rollback":
            return exact.RestoreReplace(branch, target, rule)
        case "merge":
            return exact.MergeJoin(branch, subject, rule)
        case "pick":
            return exact.MergeSelect(branch, subject, rule)
        case "delete":
            return exact.DeleteBranch(subject)
    if edit.group:
        return exact.ForkChoice(branch, subject, edit.group, rule, target * edit.from_past)
    if edit.from_past:
        return exact.RestoreLive(branch, subject, target, rule)
    return exact.ForkParallel(branch, subject, rule)


def _write_certificate(store: Path, question: str) -> Path:
    verdict = exact.edit(*msgspec.json.decode(question, type=tuple[exact.Record, exact.Request]))
    path = store / "certificates" / f"{verdict.digest[:16]}.json"
    with disk.explained("write the certificate"):
        disk.make_folder(path.parent)
        disk.replace(path, exact.certify(verdict))
    return path
