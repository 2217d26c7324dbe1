"""Reports: the evidence of a run, gathered from the catalogue and the journal, and kept."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from cowfs import rows as tables
from cowfs.api.journaling import Journaling
from cowfs.api.reading import Reading
from cowfs.api.status import Resume
from cowfs.effects import journal
from cowfs.errors import Damaged, NotFound, Refused
from cowfs.evidence import archive, attention, notes, scope
from cowfs.evidence.archive import KeptReport
from cowfs.evidence.baseline import BASELINE, Baseline
from cowfs.evidence.excerpts import Excerpt, Excerpts
from cowfs.evidence.git import Git
from cowfs.evidence.notes import NOTE, Note
from cowfs.evidence.report import (
    FORMATS,
    EffectRecord,
    Format,
    Report,
    RollbackRecord,
    StepRecord,
    TestRecord,
    check_format,
)
from cowfs.history.changes import Counts
from cowfs.history.diff import visible_deltas
from cowfs.mount.service import State
from cowfs.rows import Checkpoint
from cowfs.text import printable, storable

__all__ = [
    "Baseline",
    "EffectRecord",
    "Git",
    "KeptReport",
    "Note",
    "Report",
    "Resume",
    "RollbackRecord",
    "StepRecord",
    "TestRecord",
]

MAX_STEPS = 1000
_NO_ACTION = ("auto", "side", "saved")


class Reporting(Journaling, Reading):
    def report(self, run: str | None = None, *, secrets: bool = False) -> Report:
        """Gather the evidence of a run, or of the whole history, and keep it as a new report."""
        run = storable(run) if run else None
        with self._owner():
            now = self._seal(everything=True)
            self._seal_others()
        excerpts = Excerpts(self._classes(), secrets)
        report = self._gather(run, now, excerpts, secrets)
        kept = KeptReport(id=report.id, run=run, time=report.time, secrets=secrets, digests={})
        texts = {str(form): report.render(form).encode() for form in FORMATS}
        archive.keep(self._store, self.id, kept, texts, excerpts.quoted)
        return report

    def reports(self, run: str | None = None) -> list[KeptReport]:
        """Those made so far, newest first."""
        with self._rows() as rows:
            return [kept for kept in archive.listing(rows) if run in (None, kept.run)]

    def read_report(self, id: str, *, format: Format = "md", secrets: bool = False) -> str:
        """A kept report, exactly as it was first made. The start of its id will do."""
        check_format(format)
        with self._rows() as rows:
            kept, parts = archive.find(rows, id)
        if kept.secrets and not secrets:
            raise Refused(f"Report {kept.id} shows secret paths.", hint="Ask with --secrets.")
        return b"".join(self._blob(part, f"report {kept.id}") for part in parts[format]).decode()

    def _gather(self, run: str | None, now: State, excerpts: Excerpts, secrets: bool) -> Report:
        leases = self.leases.list()
        with self._rows() as rows:  # One transaction, so that the parts agree.
            known = {c.id: c for c in sorted(rows.values(tables.CHECKPOINT), key=lambda c: c.time)}
            lines = {b.name: scope.ancestry(known, b.head) for b in rows.values(tables.BRANCH)}
            baselines, all_notes = rows.values(BASELINE), rows.values(NOTE)
            baseline = _baseline(run, known, baselines)
            entries, runs = list(journal.entries(rows)), scope.Runs(known.values(), baselines)
            ours = [entry for entry in entries if run in (None, runs.of(entry))]
            effects = scope.effect_records(journal.effects(rows), entries, ours)
            members = [c for c in known.values() if (c.run == run if run else not c.dropped)]
            cited = {baseline.checkpoint, *(c.id for c in members)}
            standing = notes.standing(rows, lines[self.branch] & cited)
            items = [*journal.verify(rows), *attention.problems(rows, effects, leases)]
        start = known[baseline.checkpoint] if run else members[0]
        actions = [c for c in members if _is_step(c, start, known)]
        # Newest first, since the room for patches may run out.
        steps = [self._step(c, lines, excerpts) for c in reversed(actions[-MAX_STEPS:])][::-1]
        in_force = [c for c in actions if c.id in lines[self.branch]]
        end = (in_force[-1] if in_force else start) if run else known[now.head]
        net = Excerpt(Counts(), [], 0)
        if not (start.dropped or end.dropped):
            net = excerpts.of(self._tree(start), self._tree(end), patch=False)
        items += attention.unfinished(effects)
        items += _loose_ends(steps, standing, end, start)
        if end.root == known[now.head].root and any(
            visible_deltas(self._tree(end), self._tree(now))
        ):
            items.append(f"The files have changed since the last checkpoint, {end.id}.")
        tests = [note for note in all_notes if note.checkpoint in cited and note.passed is not None]
        return Report(
            id=tables.new_id(),
            time=datetime.now(UTC),
            run=run,
            workspace=self.id,
            path=printable(self._folder),
            secrets=secrets,
            baseline=baseline,
            baseline_root=known[baseline.checkpoint].root if baseline.checkpoint in known else "",
            steps=steps,
            earlier_steps=len(actions) - len(steps),
            tests=[self._test(note) for note in sorted(tests, key=lambda note: note.time)],
            effects=effects,
            rollbacks=scope.rollbacks(ours),
            open_items=[*map(storable, items)],
            start=start.id,
            end=end.id,
            counts=net.counts,
            changes=net.changes,
            in_caches=net.in_caches,
            verified=next((c.id for c in reversed([start, *in_force]) if c.verified), None),
            journal_head=scope.cited(entries[-1]) if entries else None,
        )

    def _step(
        self, checkpoint: Checkpoint, lines: Mapping[str, set[str]], excerpts: Excerpts
    ) -> StepRecord:
        excerpt = Excerpt(Counts(), [], 0)
        if not checkpoint.dropped:
            excerpt = excerpts.of(self._parent_tree(checkpoint), self._tree(checkpoint), patch=True)
        status, line = checkpoint.meta.get("status", ""), lines.get(checkpoint.branch)
        return StepRecord(
            **{field: getattr(checkpoint, field) for field in Checkpoint.__struct_fields__},
            **excerpt._asdict(),
            returncode=_returncode(status) if checkpoint.kind == "run" else None,
            seconds=scope.seconds(checkpoint),
            rolled_back=checkpoint.id not in line
            if line
            else notes.ROLLED_BACK in checkpoint.annotations,
        )

    def _test(self, note: Note) -> TestRecord:
        try:
            output = note.output and self._blob(note.output, "it").decode(errors="backslashreplace")
        except Damaged as damage:
            output = str(damage)
        return TestRecord(
            checkpoint=note.checkpoint,
            time=note.time,
            passed=bool(note.passed),
            command=note.facts.get(notes.TEST_COMMAND),
            returncode=_returncode(note.facts.get(notes.TEST_STATUS, "")),
            output=output,
            output_digest=note.output,
        )


def _baseline(
    run: str | None, known: Mapping[str, Checkpoint], baselines: list[Baseline]
) -> Baseline:
    """The one recorded; for the whole history, the earliest. Failing that, the first checkpoint."""
    if recorded := [b for b in baselines if run in (None, b.run) and b.checkpoint in known]:
        return min(recorded, key=lambda baseline: baseline.time)
    if first := next((c for c in known.values() if run in (None, c.run)), None):
        return Baseline(run=run, checkpoint=first.id, branch=first.branch, time=first.time)
    names = [*dict.fromkeys(c.run for c in reversed([*known.values()]) if c.run)][:10]
    raise NotFound(
        f"There is no run {run!r}.",
        hint=f"The latest are {', '.join(map(repr, names))}."
        if names
        else "`cowfs run --run ID` starts one; without --run, a report covers everything.",
    )


def _returncode(fact: str) -> int | None:
    """A user's note may hold anything under that key."""
    return int(fact) if fact.isdecimal() and len(fact) < 10 else None


def _is_step(checkpoint: Checkpoint, start: Checkpoint, known: Mapping[str, Checkpoint]) -> bool:
    if checkpoint.kind == "before" and checkpoint.root == known[checkpoint.parents[0]].root:
        return False
    starting = checkpoint.id == start.id and checkpoint.kind in ("before", "baseline")
    return bool(checkpoint.parents) and not starting and checkpoint.kind not in _NO_ACTION


def _loose_ends(
    steps: list[StepRecord], standing: Mapping[str, Note], end: Checkpoint, start: Checkpoint
) -> Iterator[str]:
    for step in steps:
        if notes.KEPT in step.annotations and not step.rolled_back:
            yield f"Step {step.id} failed, and was not rolled back. {step.annotations[notes.KEPT]}"
    for key, heading in (notes.PAUSE, "Paused"), (notes.NEXT, "Next step, noted"):
        if note := standing.get(key):
            yield f"{heading} at {note.checkpoint}: {note.facts[key]}"
    if end.root != start.root and not any(s.verified and s.root == end.root for s in steps):
        yield f"The files of the last checkpoint, {end.id}, have not passed a test."
