"""The contract that every place that can hold a replica keeps."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from cowfs_store.replica.errors import ObjectTruncated

HEADER_NAME = "cowfs-replica.json"
"""The one object that every replica holds."""

Data = bytes | bytearray | memoryview

# Lower case only, so that two names stay two files on a disk that ignores case.
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,199}(/[a-z0-9][a-z0-9._-]{0,199}){0,7}")


@dataclass(frozen=True, slots=True, order=True)
class Entry:
    """An object, and the bytes it takes up at the destination."""

    name: str
    size: int


class Backend(ABC):
    """Immutable named objects. Safe to share between threads, but not across a fork.

    A name is up to 8 parts joined by `/`. A part is `[a-z0-9._-]` and starts with a letter or a
    digit. A name must not also be used as the prefix of other names. A bad name is a ValueError;
    every other failure is a `ReplicaError`. An absent destination is never mistaken for an absent
    object or an empty list: it is `MissingBucket` or `DestinationUnmounted`.
    """

    location: str
    """Where the objects are. Holds no secret, and `open_backend` accepts it."""

    @abstractmethod
    def prepare(self) -> None:
        """Make a new destination ready. Only setting up a replica may call this."""

    @abstractmethod
    def put(self, name: str, data: Data) -> None:
        """Create an object, durably and all at once, or raise `ObjectExists`.

        Of several racing writers at most one succeeds. When a reply is lost and the request is
        repeated, `ObjectExists` can refer to the caller's own write.
        """

    @abstractmethod
    def get(self, name: str) -> bytes:
        """Return a whole object, or raise `ObjectMissing`."""

    @abstractmethod
    def get_up_to(self, name: str, offset: int, length: int) -> bytes:
        """Return `length` (at least 1) bytes from `offset`, or as many as the object has there."""

    def get_range(self, name: str, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes from `offset`, or raise `ObjectTruncated`.

        An empty range is answered without asking the destination.
        """
        check_range(offset, length)
        data = self.get_up_to(name, offset, length) if length else b""
        if len(data) != length:
            raise ObjectTruncated(self.location, name)
        return data

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[Entry]:
        """Yield the objects below `prefix`, which is whole parts of a name, in any order.

        Unfinished writes, and files whose names no object could have, are left out.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove an object if it is there. A versioned or locked bucket only hides it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r})"


def is_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def checked_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(f"{name!r} is not an object name.")
    return name


def checked_prefix(prefix: str) -> str:
    return checked_name(prefix.removesuffix("/")) if prefix else ""


def check_range(offset: int, length: int) -> None:
    if offset < 0 or length < 0:
        raise ValueError(f"Offset {offset} and length {length} are not a range.")
