"""Reading a live folder is not one instant, so it is scanned until a pass has seen no change."""

from time import monotonic

from cowfs.plain.files import Stamps
from cowfs.plain.hints import Hints, Lookout
from cowfs.plain.ingest import Scan
from cowfs.progress import Progress
from cowfs.tree.sealed import SealedTree

_PASSES = 4
_PATIENCE = 2.0  # For the passes after the first.


class Reader:
    """Use inside `Objects.writing`."""

    def __init__(
        self,
        top: int,
        floor: int,
        stamps: Stamps,
        progress: Progress | None,
        lookout: Lookout | None = None,
    ) -> None:
        self._top, self._floor, self._stamps = top, floor, stamps
        self._progress, self._lookout = progress, lookout
        self.is_copy = False
        """As for `Intake`."""
        self.with_helpers = True
        """Whether other processes may be started."""
        self.uncovered: set[bytes] = set()
        self.unsettled: set[bytes] = set()
        """What changed during the last pass, but for databases that were read consistently."""

    def read(self, tree: SealedTree, *, own_top: bool = True, settle: bool = True) -> SealedTree:
        """Without `settle`, one pass will do."""
        tree = self._pass(tree, own_top)
        deadline = monotonic() + _PATIENCE
        for _ in range(_PASSES - 1 if settle else 0):
            if not self.unsettled or monotonic() > deadline:
                break
            tree = self._pass(tree, own_top)
        return tree

    def _pass(self, tree: SealedTree, own_top: bool) -> SealedTree:
        lookout, again = self._lookout, Hints()
        hints = lookout.take(tree) if lookout else None
        scans = [self._scan(tree, lookout)]
        tree = scans[0].run(own_top=own_top, hints=hints)
        if suspects := scans[0].suspects:  # Only a search finds a file's other names.
            scans.append(self._scan(tree, None))
            tree = scans[1].run(own_top=own_top, suspects=suspects)
        last = scans[-1]
        self.uncovered = last.uncovered
        again.add_deep(path for scan in scans for path in scan.uncovered)
        again.paths.update(*(scan.again for scan in scans))
        changed = lookout.scanned(tree, again) if lookout else None
        if changed is None:
            changed = last.restless_folders
        self.unsettled = (changed | last.restless) - last.consistent | last.torn
        return tree

    def _scan(self, tree: SealedTree, lookout: Lookout | None) -> Scan:
        return Scan(
            self._top,
            tree,
            self._floor,
            self._stamps,
            self._progress,
            lookout,
            is_copy=self.is_copy,
            with_helpers=self.with_helpers,
        )
