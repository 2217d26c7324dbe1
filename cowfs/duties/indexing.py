"""Index the paths of new checkpoints in a process of its own, so that no search has to."""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

from cowfs.duties.host import Host
from cowfs.errors import Error
from cowfs.history import path_index
from cowfs.system.channel import Channel, Gone
from cowfs_store.store import Store

_LOOK_SECONDS = 60.0


def start(host: Host) -> None:
    threading.Thread(target=_keep_looking, args=[host], daemon=True).start()


def _keep_looking(host: Host) -> None:
    """A branch that nobody uses costs one comparison a look."""
    seen = None
    while not host.closed.wait(_LOOK_SECONDS):
        if (now := (host.branch.log.position, host.branch.base.root)) != seen:
            seen = now
            with suppress(Error, OSError, Gone):  # The next search does it, then.
                _look(host)


def _look(host: Host) -> None:
    store, workspace = host.branch.store, host.branch.workspace
    with store.catalogue.reading(workspace) as rows:
        is_due = path_index.is_behind(rows)
    if is_due and (process := host.spawn(_update)):
        process.send((bytes(store.path), workspace))


def _update(channel: Channel) -> None:
    store, workspace = channel.request(tuple[bytes, str])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.nice(19)
    with suppress(Error):
        path_index.update(Store.open(Path(os.fsdecode(store))), workspace)
