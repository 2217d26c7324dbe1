"""What `run --sandbox` adds to, and takes from, every sandbox."""

from cowfs.errors import Invalid
from cowfs.settings import Base


class Section(Base, frozen=True):
    allow: tuple[str, ...] = ()
    """Paths outside the workspace that may be written to. Missing ones are passed over."""
    hide: tuple[str, ...] = ()
    """Paths outside the workspace that may not be read."""
    network: bool = True

    def __post_init__(self) -> None:
        for path in *self.allow, *self.hide:
            if not path.startswith(("/", "~/")) or "\0" in path:
                raise Invalid(f"{path!r} is not a full path.", hint="Start it with / or ~/.")
