"""What every process that stays for a branch does: its socket, gc, indexing, pushes, the timer."""

from cowfs.duties import gc, indexing, push
from cowfs.duties.host import Host


def start(host: Host) -> None:
    """It returns quickly. Heavy work belongs in a process: see `Host.spawn`."""
    gc.start(host)
    indexing.start(host)
    push.start(host)
