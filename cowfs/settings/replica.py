"""How replicas and the effect journal work together."""

from cowfs.settings import Base


class Section(Base, frozen=True):
    effects_wait: bool = False
    """An effect starts only once every replica holds its journal entry."""
