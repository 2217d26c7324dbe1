"""What a report holds. Its text is all valid Unicode: a name's stray bytes are escaped."""

import re
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from cowfs.effects import Effect
from cowfs.errors import Invalid
from cowfs.evidence.baseline import Baseline
from cowfs.history.changes import Change, Counts
from cowfs.rows import Checkpoint
from cowfs.text import STEERING

Format = Literal["md", "html", "json"]
FORMATS: tuple[Format, ...] = ("md", "html", "json")
_STEERS_A_TERMINAL = re.compile(f"[{STEERING}]")  # JSON does not have to escape these.


class StepRecord(Checkpoint, frozen=True, kw_only=True):
    """A checkpoint, with what it changed."""

    returncode: int | None
    """The exit status, if a command produced it."""
    seconds: float | None
    rolled_back: bool
    """Whether its branch has since gone on without it."""
    counts: Counts
    changes: list[Change]
    """The first of those outside caches. Their patches stop when the report is full."""
    in_caches: int

    @property
    def failed(self) -> bool:
        return bool(self.returncode) or self.verified is False or self.meta.get("failed") == "true"


class TestRecord(Struct, frozen=True, kw_only=True):
    """One result of a test, in a report."""

    __test__ = False  # Or pytest would collect it from users' tests.

    checkpoint: str
    time: datetime
    passed: bool
    command: str | None
    returncode: int | None
    output: str | None
    """The end of it, if it was kept."""
    output_digest: str | None


class EffectRecord(Effect, frozen=True, kw_only=True):
    """An effect as it stood when the report was made."""

    began: datetime
    history: list[str]
    entry: str
    """The number and hash of its latest journal entry."""


class RollbackRecord(Struct, frozen=True, kw_only=True):
    """A rollback, a revert, or any other edit of history that was forced or left effects behind."""

    action: str
    time: datetime
    branch: str
    saved: str
    to: str
    forced: bool
    effects: list[str]
    """The keys of those that stayed in force."""
    entry: str


class Report(Struct, frozen=True, kw_only=True):
    """The evidence of a run, or of the whole history."""

    id: str
    time: datetime
    run: str | None
    """None for the workspace's whole history."""
    workspace: str
    path: str
    secrets: bool
    baseline: Baseline
    baseline_root: str
    steps: list[StepRecord]
    earlier_steps: int
    """How many were left out of a very long history."""
    tests: list[TestRecord]
    effects: list[EffectRecord]
    rollbacks: list[RollbackRecord]
    open_items: list[str]
    start: str
    end: str
    """`counts` and `changes` are the net change from `start` to this checkpoint."""
    counts: Counts
    changes: list[Change]
    in_caches: int
    verified: str | None
    journal_head: str | None

    def render(self, format: Format = "md") -> str:
        from cowfs.evidence import html, markdown

        check_format(format)
        if format == "json":
            text = msgspec.json.encode(self).decode()
            return _STEERS_A_TERMINAL.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"
        return html.render(self) if format == "html" else markdown.render(self)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise Invalid(f"There is no report format {format!r}.", hint="Use md, html or json.")
