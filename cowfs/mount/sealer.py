"""The sealers: processes of their own, since a busy thread would hold the GIL against requests.

A store's mounts share them. Each borrows one for one seal.
"""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from cowfs.errors import Error
from cowfs.mount.link import Link
from cowfs.mounting import keepers
from cowfs.system.channel import Channel, Gone
from cowfs.tree.branch import LiveBranch
from cowfs.tree.seal import seal
from cowfs_store.store import Store

logger = logging.getLogger("cowfs")
_NICENESS = 10  # Not SCHED_IDLE, which starves under load.
_MOST = 2 + (os.cpu_count() or 1)


class _Job(Struct):
    """The mount's file for messages comes along."""

    store: bytes
    workspace: str
    branch: str
    end: int
    urgent: bool
    environment: list[bytes]


class Sealer:
    def __init__(self, link: Link, branch: LiveBranch) -> None:
        self._link, self._branch = link, branch
        self.pid: int | None = None
        """The one that this mount borrowed last."""

    def __call__(self, end: int, urgent: bool) -> bool:
        """Seal up to `end`. False if no sealer was free or it died: then the caller seals."""
        branch = self._branch
        if not (helper := self._link.borrow(_serve, _MOST)):
            return False
        self.pid = helper.pid
        place = bytes(branch.store.path), branch.workspace, branch.name
        job = _Job(*place, end, urgent, keepers.environment())
        try:
            helper.channel.ask(job, bool, [2])
        except Gone:
            logger.error("The sealer has died.")
            self.pid = None
            return False
        self._link.give_back(helper)  # After an error it ends, with whatever it has left open.
        return True


def _serve(channel: Channel) -> None:
    # Only root may raise a priority again, but each thread has its own.
    humble = ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,))
    while True:
        job = channel.request(_Job)
        keepers.enter(job.environment, *channel.take_descriptors(1))
        try:
            store = Store.open(Path(os.fsdecode(job.store)))  # While named, it stays open.
            if job.urgent:
                seal(store, job.workspace, job.branch, job.end)
            else:
                humble.submit(seal, store, job.workspace, job.branch, job.end).result()
        except Error as error:
            channel.answer(error)
        else:
            channel.answer(True)
            store.forest.drop_cache()  # Of what one seal has written, the next reads little.
