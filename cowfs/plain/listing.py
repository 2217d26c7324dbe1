"""One look at a plain folder's entries. A helper loads this, so it imports next to nothing."""

import os
from collections.abc import Iterator
from operator import attrgetter

from xxhash import xxh3_64_intdigest

Outline = tuple[int, int, list[str]]
"""A listing's digest, how many inodes that covers, and the subfolders."""
_facts = attrgetter("st_ino", "st_ctime_ns", "st_mtime_ns", "st_size")
_ENTRIES_TO_A_MESSAGE = 300


class Listing:
    def __init__(self, fd: int) -> None:
        self.names: list[str] = []
        """Of the entries that are no folders."""
        self.folders: list[str] = []
        own = os.stat(".", dir_fd=fd)
        with os.scandir(fd) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                (self.folders if is_folder else self.names).append(entry.name)
        self.found = [own, *[os.lstat(name, dir_fd=fd) for name in self.names]]
        """The folder itself, then each of `names`."""

    def files(self) -> Iterator[tuple[bytes, os.stat_result]]:
        return zip(_encoded(self.names), self.found[1:], strict=True)

    def all_names(self) -> set[bytes]:
        return set(_encoded(self.names + self.folders))

    def outline(self) -> Outline:
        listed = "/".join(self.names + self.folders).encode(errors="surrogatepass")
        seed = hash(tuple(map(_facts, self.found))) & (1 << 64) - 1
        return xxh3_64_intdigest(listed, seed), len(self.found), self.folders


def listing_of(fd: int) -> Listing | None:
    try:
        return Listing(fd)
    except OSError:
        return None


def scout(top: int, _: object) -> Iterator[dict[bytes, Outline]]:
    """For a helper: the outlines of all folders by path, beginning where a scan ends."""
    outlines, entries = {}, 0
    for path, outline in _backward(top, b".", b""):
        outlines[path], entries = outline, entries + outline[1]
        if entries >= _ENTRIES_TO_A_MESSAGE:
            yield outlines
            outlines, entries = {}, 0
    yield outlines


def _encoded(names: list[str]) -> list[bytes]:
    return os.fsencode("/".join(names)).split(b"/") if names else []


def _backward(parent: int, name: bytes, path: bytes) -> Iterator[tuple[bytes, Outline]]:
    try:
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    except OSError:
        return
    try:
        if listing := listing_of(fd):
            yield path, (outline := listing.outline())
            del listing
            for below in sorted(map(os.fsencode, outline[2]), reverse=True):
                yield from _backward(fd, below, path + b"/" + below if path else below)
    finally:
        os.close(fd)
