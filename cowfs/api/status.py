"""Where a workspace stands."""

from pathlib import Path

from msgspec import Struct

from cowfs import rows as tables
from cowfs.api.session import Session
from cowfs.errors import Error
from cowfs.history.changes import Change, changes
from cowfs.mount.owner import Local
from cowfs.mount.service import Inspect, State
from cowfs.rows import Checkpoint


class Status(Struct, frozen=True, kw_only=True):
    path: Path
    store: Path
    branch: str
    mounted: bool
    pid: int | None
    sealer_pid: int | None
    head: Checkpoint
    changes: list[Change]
    """Since the head."""
    problems: list[str]
    """What needs attention, each with its next step."""


class Standing(Session):
    def status(self) -> Status:
        problems = []
        with self._owner() as owner:
            if isinstance(owner, Local) and owner.refusal:
                problems.append(f"{owner.refusal} {owner.refusal.hint}")
            try:
                state = self._seal(everything=True)
            except Error as error:  # A full or failing disk is when status matters most.
                problems.append(f"{error} {error.hint}")
                state = owner.ask(Inspect(), State)
        with self._rows() as rows:
            head = rows.get(tables.CHECKPOINT, state.head) or tables.get_checkpoint(
                rows, tables.get_branch(rows, self.branch).head
            )
        return Status(
            path=self.path,
            store=self.store,
            branch=self.branch,
            mounted=state.pid is not None,
            pid=state.pid,
            sealer_pid=state.sealer_pid,
            head=head,
            changes=changes(self._tree(head), self._tree(state)),
            problems=[*problems, *state.problems],
        )
