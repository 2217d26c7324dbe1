"""The sealer: a process of its own, since a busy thread would hold the GIL against requests."""

import logging
import os
from pathlib import Path

from msgspec import Struct

from cowfs.errors import Error
from cowfs.mount.channel import Channel, Gone
from cowfs.mount.companion import Companion
from cowfs.tree.branch import LiveBranch
from cowfs.tree.seal import seal
from cowfs_store.store import Store

logger = logging.getLogger("cowfs")
_NICENESS = 10  # Not SCHED_IDLE, which starves under load.


class _Job(Struct):
    store: bytes
    workspace: str
    branch: str
    end: int


class Sealer:
    def __init__(self, companion: Companion, branch: LiveBranch) -> None:
        self._companion, self._branch = companion, branch
        self._process = companion.spawn(_serve)

    @property
    def pid(self) -> int | None:
        return self._process[0] if self._process else None

    def __call__(self, end: int) -> bool:
        """Seal up to `end`, restarting a dead sealer. False if none will stay alive."""
        branch = self._branch
        job = _Job(bytes(branch.store.path), branch.workspace, branch.name, end)
        for _ in range(3):
            if self._process is None:
                break
            try:
                return self._process[1].ask(job, bool)
            except Gone:
                logger.error("The sealer has died; starting another.")
                self._process = self._companion.spawn(_serve)
        return False


def _serve(channel: Channel) -> None:
    os.nice(_NICENESS)
    store = None
    while True:
        job = channel.request(_Job)
        try:
            store = store or Store.open(Path(os.fsdecode(job.store)))
            seal(store, job.workspace, job.branch, job.end)
        except Error as error:
            channel.answer(error)
        else:
            channel.answer(True)
