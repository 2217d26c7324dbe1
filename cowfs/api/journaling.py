"""Outside actions: the effect journal, leases and the plan."""

from collections.abc import Iterator
from contextlib import contextmanager

from cowfs.api.session import Session
from cowfs.effects import planning
from cowfs.effects.exact import TooLarge
from cowfs.effects.leases import Lease, Leases
from cowfs.effects.planning import Rejected
from cowfs.effects.records import Effect, Entry
from cowfs.effects.steps import Repeat, Unsettled
from cowfs.effects.stepwise import Stepwise as Effects
from cowfs.mount.owner import Owner

__all__ = [
    "Effect",
    "Effects",
    "Entry",
    "Lease",
    "Leases",
    "Rejected",
    "Repeat",
    "TooLarge",
    "Unsettled",
]


class Journaling(Session):
    @property
    def effects(self) -> Effects:
        return Effects(self._store, self.id, self.branch)

    @property
    def leases(self) -> Leases:
        return Leases(self._store, self.id, self.branch)

    @contextmanager
    def _owner(self, *, scan: bool = True) -> Iterator[Owner]:
        """Every edit runs inside this, so here the plan's refusals get their certificates."""
        with planning.certifying(self._store.path), super()._owner(scan=scan) as owner:
            yield owner
