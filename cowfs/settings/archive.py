"""The most that one `cowfs import` takes in."""

from cowfs.settings import Base


class Section(Base, frozen=True):
    max_bytes: int = 64 << 30
    """The sizes of all files together, unpacked."""
    max_entries: int = 5_000_000

    def __post_init__(self) -> None:
        if min(self.max_bytes, self.max_entries) < 1:
            raise ValueError("A limit must be at least 1")
