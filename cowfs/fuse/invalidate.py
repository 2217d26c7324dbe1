"""Take back from the kernel's caches exactly what a change of tree has outdated."""

from collections.abc import Callable

from cowfs.fuse import protocol as p
from cowfs.fuse.server import Server
from cowfs.tree.transition import Transition


def begin(server: Server, transition: Transition) -> None:
    """Call before requests resume."""
    server.handlers.expiring = set(transition.entries)


def finish(server: Server, transition: Transition, notify: Callable[[list[bytes]], None]) -> None:
    """Call after requests resume, and never from the request thread.

    To drop a name the kernel locks its folder, which a program may hold while it waits for us.
    """
    handlers = server.handlers
    # Names first: that waits out any listing in progress, whose pages are dropped next.
    notify(
        [p.forget_name(*link) for link in transition.entries]
        + [p.forget_attributes(node, and_listing=True) for node in transition.folders]
        + [p.forget_attributes(node, and_listing=False) for node in transition.attributes]
    )
    while True:
        with server.branch.lock:
            moved, handlers.moved = handlers.moved, set()
            if not moved:
                handlers.expiring = set()
                return
        notify([p.forget_name(*link) for link in moved])
