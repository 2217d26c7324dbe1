"""Give a mounted branch another tree, and bring the kernel and its programs along."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from cowfs.effects import planning
from cowfs.fuse import invalidate
from cowfs.fuse.server import Server
from cowfs.history import uncovered
from cowfs.mount import watchers
from cowfs.mount.companion import Companion
from cowfs.mount.point import Point
from cowfs.rows import get_workspace
from cowfs.steward.stale import naming
from cowfs.steward.switch import Switch, Switched, switch
from cowfs.system import processes
from cowfs.system.holders import Holders
from cowfs.system.processes import DELETED, Descriptor, OpenFile
from cowfs.tree.branch import LiveBranch
from cowfs.tree.nodes import Stamp
from cowfs.tree.transition import Transition

if TYPE_CHECKING:
    from cowfs.fuse.portable import PortableServer


def switch_mount(
    request: Switch, server: "Server | PortableServer", companion: Companion, point: Point
) -> Switched:
    branch = server.branch
    stale: list[OpenFile] = []
    descriptors: list[Descriptor] = []
    outdated: list[invalidate.Outdated] = []
    with branch.store.catalogue.reading(branch.workspace) as rows:
        planning.preload(rows)
        tops = point.path, get_workspace(rows).folder

    def find_stale(transition: Transition) -> None:
        uncovered.require_attached(transition.old, transition.new, point.inner.paths())
        held = []
        if transition.changed.inodes:
            found = searched()
            found = found if found and found.is_fresh else Holders.of(point.device)
            held = found.files
            descriptors.extend(found.watchers)
        stale.extend(file for file in held if _is_replaced(file, transition, tops))
        # SQLite, for one, would copy rolled-back rows from its old WAL into the main file.
        writers = {file.pid for file in stale if file.writable}
        transition.detach_also(f.node for f in held if f.writable and f.pid in writers)
        transition.attributes.update(file.node for file in stale)

    def announce(switched: Switched, transition: Transition, stamp: Stamp | None) -> None:
        if isinstance(server, Server):  # With the other, the kernel caches nothing.
            outdated.append(invalidate.foresee(server, transition))
        answer = request.ticket, naming(switched, stale)
        branch.files.nodes.foresee_switch(transition.replaced, stamp, answer)

    with branch.paused(), _searching(branch, companion, point) as searched:
        switched, transition = switch(branch, request, find_stale, announce)
        if isinstance(server, Server):
            invalidate.begin(server, outdated[0])
    if isinstance(server, Server):
        invalidate.finish(server, outdated[0], companion.notify)
        if watched := processes.watched_nodes(point.device, descriptors):
            watchers.wake(server, companion, point.path, transition, watched)
    return naming(switched, stale)


def _searching(
    branch: LiveBranch, companion: Companion, point: Point
) -> AbstractContextManager[Callable[[], Holders | None]]:
    """The search takes about as long as folding a few changes, so another core does it then."""
    if branch.log.position > branch.sealed:
        return companion.searching(point.device)
    return nullcontext(lambda: None)


def _is_replaced(file: OpenFile, transition: Transition, tops: tuple[Path, ...]) -> bool:
    """A file that was deleted while open counts too, if its name comes back."""
    if file.node in transition.replaced or not file.path.endswith(DELETED):
        return file.node in transition.replaced
    for top in tops:
        name = os.fsencode(file.path.removesuffix(DELETED).removeprefix(f"{top}/"))
        if transition.new.at(name) and not transition.old.at(name):
            return True
    return False
