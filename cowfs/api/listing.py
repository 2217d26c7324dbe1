"""Listing and searching checkpoints."""

from itertools import islice

from cowfs.api.reading import Reading
from cowfs.history import refs
from cowfs.rows import Checkpoint

__all__: list[str] = []


class Listing(Reading):
    def log(self, *, limit: int | None = None) -> list[Checkpoint]:
        """The workspace's checkpoints, newest first. Those that a rollback left behind count."""
        with self._owner():
            self._seal()
            self._seal_others()
        with self._rows() as rows:
            return list(islice(refs.timeline(rows), limit))
