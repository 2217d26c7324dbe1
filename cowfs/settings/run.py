"""What a run's baseline records."""

from cowfs.settings import Base


class Section(Base, frozen=True):
    tools: tuple[str, ...] = ()
    """Shell commands that each print a version, such as "node --version"."""
