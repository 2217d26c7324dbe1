"""How checkpoints, changes and outcomes look."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import cowfs
from cowfs_cli.context import Context
from cowfs_cli.output import SHORT_ID, Piece, complain, counted, plain_data, say

_MARKS = {"added": ("A", "green"), "modified": ("M", "yellow"), "removed": ("D", "red")}
_LINE_STYLES = {"+": "green", "-": "red", "@": "cyan", " ": "", "\\": "dim"}


def short(checkpoint: "cowfs.Checkpoint") -> Piece:
    return checkpoint.id[:SHORT_ID], "yellow"


def title(checkpoint: "cowfs.Checkpoint") -> list[Piece]:
    """Its name and the first line of its message."""
    pieces: list[Piece] = [(f"{checkpoint.name} ", "cyan")] if checkpoint.name else []
    text = checkpoint.message.partition("\n")[0]
    if checkpoint.kind in ("auto", "side"):
        pieces.append((f"({checkpoint.kind}) {text}", "dim"))
    else:
        pieces.append(text if len(text) <= 120 else text[:119] + "…")
    if checkpoint.meta.get("status", "0") != "0":
        pieces.append((f" [exit {checkpoint.meta['status']}]", "red"))
    if checkpoint.verified is not None:
        pieces.append(
            (" [test passed]", "green") if checkpoint.verified else (" [test failed]", "red")
        )
    return pieces


def tally(counts: "cowfs.Counts") -> list[Piece]:
    parts = (
        (counts.added, "+", "green"),
        (counts.modified, "~", "yellow"),
        (counts.removed, "-", "red"),
    )
    pieces: list[Piece] = []
    for count, sign, colour in parts:
        if count:
            pieces.append((f"{' ' if pieces else ''}{sign}{count}", colour))
    return pieces or [("none", "dim")]


def list_changes(changes: Sequence["cowfs.Change"], limit: int | None = None) -> None:
    for change in changes[:limit]:
        say("  ", _MARKS[change.change], " ", change.path + "/" * (change.kind == "folder"))
    if limit is not None and len(changes) > limit:
        say((f"  and {len(changes) - limit:,} more", "dim"))


def print_patch(changes: Sequence["cowfs.Change"]) -> None:
    """Exact bytes for a pipe, so that it applies; escaped and coloured for a terminal."""
    for change in changes:
        if not sys.stdout.isatty():
            sys.stdout.flush()
            sys.stdout.buffer.write(os.fsencode(change.patch or ""))
            continue
        in_hunks = False
        for line in (change.patch or "").split("\n")[:-1]:
            in_hunks = in_hunks or line.startswith("@@")
            say((line.removesuffix("\r"), _LINE_STYLES.get(line[:1], "") if in_hunks else "bold"))


def outcome_data(outcome: "cowfs.Outcome") -> dict[str, Any]:
    data: dict[str, Any] = plain_data(outcome)
    saved = outcome.saved.id if outcome.saved else None
    return data | {"saved": saved, "head": outcome.head.id, "changes": outcome.changes}


def report(context: Context, outcome: "cowfs.Outcome", *done: Piece) -> None:
    """The result of a rollback, restore, revert, merge or pick. `done` says what happened."""

    def show() -> None:
        if outcome.saved is None:
            say(f"Would change {counted(len(outcome.changes), 'path')}:")
            list_changes(outcome.changes)
            return
        say(*done, " (", *tally(cowfs.Counts.of(outcome.changes)), ")")
        list_changes(outcome.changes, 10)
        if outcome.saved.id != outcome.head.id:
            say(
                "The replaced state is ",
                short(outcome.saved),
                "; `cowfs rollback @saved` undoes this.",
            )

    context.result(outcome_data(outcome), show)
    for process in outcome.stale:
        if process.pid != os.getpid():
            text = f"Process {process.pid} ({process.command}) holds a replaced file; restart it."
            complain("warning", text, "yellow")
