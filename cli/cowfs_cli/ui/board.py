"""The screen, and keeping it current. Whatever may wait runs in a thread."""

import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from textual.app import App, ComposeResult
from textual.containers import Horizontal
from textual.worker import NoActiveWorker, WorkerCancelled, get_current_worker

import cowfs
from cowfs_cli.output import Piece
from cowfs_cli.ui import timeline
from cowfs_cli.ui.asking import Warnings, explained
from cowfs_cli.ui.details import Details, Part
from cowfs_cli.ui.lines import Line
from cowfs_cli.ui.pane import Bar, Pane, keys
from cowfs_cli.ui.timeline import NOW, PAGE, Query, Row

T = TypeVar("T")
_POLL_SECONDS, _MESSAGE_SECONDS = 0.3, 8
_NARROW = 100
_CSS = """
#timeline { width: 40%; max-width: 64; }
#changes { width: 1fr; }
#timeline, #changes { height: 100%; border: round ansi_bright_black; }
#timeline:focus, #changes:focus { border: round ansi_cyan; }
#timeline, #changes, ModalScreen > Vertical { border-title-color: ansi_default; }
ModalScreen { align: center middle; background: transparent; }
ModalScreen > Vertical {
    width: 70; max-width: 100%; height: auto; padding: 0 1;
    border: heavy ansi_yellow; border-title-style: bold; background: ansi_default;
}
"""


class Board(App[None]):
    CSS, ENABLE_COMMAND_PALETTE, AUTO_FOCUS = _CSS, False, "Pane, Input"

    def __init__(self, workspace: "cowfs.Workspace") -> None:
        super().__init__()
        self.theme = "ansi-dark"  # The terminal's own colours, whether it is dark or light.
        self.workspace, self.warnings = workspace, Warnings()
        self.timeline = Pane[Row]("timeline", wrap=False)
        self.changes = Pane[Part]("changes", wrap=True)
        self._header, self._footer = Bar(), Bar()
        self._query, self._limit = Query(), PAGE
        self._history = cowfs.History([], "", False)
        self._revision, self._fault = "", ""
        self._counts: dict[str, cowfs.Counts] = {}
        self._folded, self._opened = set[str](), set[str]()
        self._with_now = self._secrets = self._to_top = self._outdated = False
        self._shown: Row | None = None
        """The row that `changes` tells of, or will once it has been read."""
        self._drawn: Row | None = None
        self._message: tuple[Sequence[Piece], float] = [], 0
        self._place = workspace.path.name
        workspace.progress = _stop_if_cancelled

    def compose(self) -> ComposeResult:
        self.timeline.border_title, self.changes.border_title = "Timeline", "Changes"
        yield self._header
        yield Horizontal(self.timeline, self.changes)
        yield self._footer

    @property
    def side(self) -> object:
        """The pane that has the focus, also beneath a dialog."""
        return self.screen_stack[0].focused if self.screen_stack else None

    def on_mount(self) -> None:
        self._read()
        self.set_interval(_POLL_SECONDS, self._poll)

    def _start(self, group: str, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """A group's earlier work is dropped. `then` runs on the screen's thread."""

        async def wait() -> None:
            worker = self.run_worker(work, group=f"{group} thread", thread=True, exclusive=True)
            with suppress(WorkerCancelled):
                result = await worker.wait()
                if self.is_running:  # Or the screen is being taken down.
                    then(result)

        self._begin(wait, group)

    def _begin(self, work: Callable[[], Coroutine[None, None, None]], group: str) -> None:
        self.run_worker(cast(Any, work), group=group, exclusive=True)

    def _is_busy(self, *groups: str) -> bool:
        return any(w.group in groups and not w.is_finished for w in self.workers)

    def _poll(self) -> None:
        if not self.is_running:
            return
        if self._query == Query() and not self._is_busy("history", "poll"):
            self._read(self._revision)
        if self._drawn != self._shown:  # One row's changes must not pass for another's.
            self.changes.show([Line([("Reading…", "dim")])])
        self._draw_bars()

    def _read(self, unless: str = "") -> None:
        """`unless` is a revision that need not be read again."""
        query, limit = self._query, self._limit

        def read() -> tuple[str, "cowfs.History | None", str]:
            try:
                revision = self.workspace.revision()
                same = revision == unless
                return revision, None if same else query.ask(self.workspace, limit), ""
            except (cowfs.Error, OSError) as error:
                return "", None, " ".join(explained(error))
            except _Cancelled:
                return "", None, ""

        self.workers.cancel_group(self, "poll")
        self._start("poll" if unless else "history", read, self._take)

    def _take(self, result: tuple[str, "cowfs.History | None", str]) -> None:
        self._revision, history, self._fault = result
        if self._fault and self._query != Query():
            history = cowfs.History([], "", False)
        if history is not None and (history != self._history or self._to_top):
            self._history, self._outdated = history, True
            following = self.timeline.index == 0 and self._is_browsing()
            self._draw_timeline(to_top=self._to_top or following)
            self._to_top = False
        if not self._is_busy("edit") and (texts := self.warnings.take()):
            self._say((" ".join(texts), "yellow"))
        self._draw_bars()

    def _is_browsing(self) -> bool:
        """Otherwise the changes are being read or acted on, and must hold still."""
        return self.side is self.timeline and not self._is_busy("edit")

    def _can_refresh(self) -> bool:
        """A quick agent must not keep a slow diff from ever being drawn."""
        return self._is_browsing() and not self._is_busy("changes")

    def _draw_timeline(self, *, to_top: bool = False) -> None:
        state = self._history, self._query, self._counts, self._folded, self._with_now
        lines, row, index = [*timeline.lines(*state)], self.timeline.item, self.timeline.index
        same = [at for at, line in enumerate(lines) if line.item == row]
        index = min(same, key=lambda at: abs(at - index), default=index)
        if to_top:
            paths = (at for at, line in enumerate(lines) if line.item and line.item.change)
            index = next(paths, 0)
        self.timeline.show(lines, index)

    def on_pane_moved(self) -> None:
        row, at = self.timeline.item, self.timeline.index
        if row != self._shown or (self._outdated and row != NOW and self._can_refresh()):
            self._read_changes()
        near_end = at + self.size.height >= len(self.timeline.lines)
        if self._history.more and near_end and len(self._history.entries) >= self._limit:
            self._limit *= 2
            self._read()
        elif at == 0 and not near_end and self._limit > PAGE and self._has_spare_pages():
            self._limit = PAGE
        self.timeline.display = not (self.side is self.changes and self.size.width < _NARROW)
        self._count()
        self._draw_bars()

    def _has_spare_pages(self) -> bool:
        """Following reads all that is loaded, so it lets go of what a look far back needed."""
        return not self._folded and len(self.timeline.lines) > 2 * PAGE

    def _read_changes(self) -> None:
        row, moved = self.timeline.item, self.timeline.item != self._shown
        self._shown, self._outdated = row, False
        if moved:
            self._opened.clear()
        details = Details(self.workspace, set(self._opened), self._secrets)
        known = self._history.entries if self._query == Query() else []

        def read() -> list[Line[Part]]:
            try:
                _stop_if_cancelled()
                return [*details.lines(row, known)] if row else []
            except (cowfs.Error, OSError) as error:
                return [Line([(text, "red")], prose=True) for text in explained(error)]
            except _Cancelled:
                return []

        def show(lines: list[Line[Part]]) -> None:
            self.changes.show(lines, self.changes.index if row == self._drawn else 0)
            self._drawn = row

        self._start("changes", read, show)

    def _count(self) -> None:
        """After the rows are drawn, since counting an install takes a while."""
        near = (line.item.entry for line in self.timeline.near() if line.item)
        steps = {entry.checkpoint for entry in near if entry}
        wanted = sorted((s for s in steps if s.id not in self._counts), key=lambda s: s.time)
        if not wanted or self._is_busy("counts"):
            return

        def count() -> dict[str, "cowfs.Counts"]:
            found, deadline = {}, time.monotonic() + _POLL_SECONDS
            for step in reversed(wanted):
                found[step.id] = cowfs.Counts()
                with suppress(cowfs.Error, OSError):  # The right side says what is wrong.
                    if step.parents:
                        found[step.id] = self.workspace.counts(step)
                if time.monotonic() > deadline:
                    break
            return found

        def show(found: dict[str, "cowfs.Counts"]) -> None:
            self._counts |= found
            self.call_later(self._draw_timeline)

        self._start("counts", count, show)

    def _say(self, *pieces: Piece) -> None:
        self._message = pieces, time.monotonic() + _MESSAGE_SECONDS
        self._draw_bars()

    def _draw_bars(self) -> None:
        state: Piece = "● live", "green"
        if self._is_busy("edit"):
            state = "working…" * (len(self.screen_stack) == 1), "yellow"
        elif self._query != Query():
            state = "searching…" if self._to_top else f"search: {str(self._query)[:30]}", "yellow"
        elif self.timeline.index and self.side is self.timeline:
            state = "Home follows the newest", "dim"
        place = [("cowfs ", "dim"), (self._place, "bold"), (f" {self.workspace.branch}", "green")]
        self._header.show(place, [("stopped", "red") if self._fault else state])
        message, until = self._message
        if self._fault:
            self._footer.show([(self._fault, "red")])
        elif len(self.screen_stack) > 1:
            self._footer.show([])
        elif time.monotonic() < until:
            self._footer.show(message)
        else:
            self._footer.show(keys(*self._hints()), keys(("?", "keys"), ("q", "quit")))

    def _hints(self) -> list[tuple[str, str]]:
        row, part = self.timeline.item, self.changes.item
        if self.side is self.changes:
            own = [("r", "revert hunk"), ("f", "file")] if part and part.hunk else [("r", "revert")]
            own = [("r", "restore")] if part and part.removed else own
            return [("←", "timeline"), ("[ ]", "hunks"), *(own if part and part.span else [])]
        own = []
        if row and row.change:
            own = [("r", "restore" if row.change.change == "removed" else "revert file")]
        elif row and row.entry and not row.effect:
            own = [("u", "undo turn")] * bool(row.entry.turn and row.entry.taken_back != "undone")
            own += [("r", "revert step")] * (not row.turn)
        rest = [("/", "search"), ("d", "deleted")] if self._query == Query() else [("Esc", "all")]
        return [("→", "diff"), *own, *rest]


class _Cancelled(Exception):
    """Ends a search that nobody waits for."""


def _stop_if_cancelled(doing: str = "Searching", *_: int) -> None:
    """Never a scan or an edit, which must run to its end."""
    with suppress(NoActiveWorker):
        worker = get_current_worker()
        if doing == "Searching" and worker.group != "edit" and worker.is_cancelled:
            raise _Cancelled
