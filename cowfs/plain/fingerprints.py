"""What earlier scans have established, so that the next need not read it again.

All of it is a cache. A part that is lost or out of date costs time, and never a wrong answer.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from cowfs.errors import Error
from cowfs.history.diff import deltas
from cowfs.tree.sealed import SealedTree
from cowfs_store.chunks import DIGEST_SIZE

_WORD = 8
_MOST_LOOSE = 50_000
_SLACK = 20_000


class Numbers:
    """A set of 64-bit numbers in a file. It takes 8 bytes for each, and saving only appends."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._loose: set[int] = set()
        self._unsaved = array("q")
        self._rewrite = False

    @cached_property
    def _sorted(self) -> "array[int]":
        stored = array("q")
        with suppress(OSError):
            data = self._path.read_bytes() if self._path else b""
            self._rewrite = bool(len(data) % _WORD)
            stored.frombytes(data[: len(data) // _WORD * _WORD])
        return array("q", sorted(stored))

    def __len__(self) -> int:
        return len(self._sorted) + len(self._loose)

    def __contains__(self, number: int) -> bool:
        at = bisect_left(ordered := self._sorted, number)
        return (at < len(ordered) and ordered[at] == number) or number in self._loose

    def add(self, number: int) -> None:
        if number not in self:
            self._loose.add(number)
            self._unsaved.append(number)
            if len(self._loose) > _MOST_LOOSE:
                self._sorted, self._loose = array("q", sorted([*self._sorted, *self._loose])), set()

    def replace(self, numbers: Iterable[int]) -> None:
        if (ordered := array("q", sorted(numbers))) != self._sorted or self._loose:
            self._sorted, self._loose, self._rewrite = ordered, set(), True

    def save(self) -> None:
        if len(self._unsaved) > _SLACK:  # Or everyone who loads them would have to sort them.
            self.replace([*self._sorted, *self._loose])
            self._rewrite = True
        if self._path and (self._rewrite or self._unsaved):
            with suppress(OSError), self._path.open("wb" if self._rewrite else "ab") as file:
                file.write(
                    self._sorted + array("q", self._loose) if self._rewrite else self._unsaved
                )
        self._unsaved, self._rewrite = array("q"), False


class Summaries:
    """For each folder, a digest of its listing at a time when it was equal to the tree at `root`.

    A scan that finds the same digest passes over the folder, and never looks at the tree.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.root = b""
        self.entries = 0
        """How many the last scan of the whole folder met."""
        self.digests: dict[int, int] = {}
        """By `key`. The file holds no names, which a purge would have to erase."""
        self._saved = b""
        with suppress(OSError, ValueError):
            data = path.read_bytes() if path else b""
            check, body = data[:_WORD], data[_WORD:]
            if xxh3_64_digest(body) == check:
                self.entries, *words = array("Q", body[DIGEST_SIZE:])
                self.root, self._saved = body[:DIGEST_SIZE], check
                self.digests = dict(zip(words[::2], words[1::2], strict=True))

    @staticmethod
    def key(folder: bytes) -> int:
        return xxh3_64_intdigest(folder)

    def follow(self, tree: SealedTree) -> None:
        """Keep only those that hold for `tree` too."""
        if self.digests:
            try:
                for delta in deltas(SealedTree(tree.forest, self.root), tree):
                    self.forget(delta.path)
                    self.forget(delta.path.rpartition(b"/")[0])
            except Error:  # gc has taken the earlier tree.
                self.digests = {}
        self.root = tree.root

    def forget(self, folder: bytes) -> None:
        self.digests.pop(self.key(folder), None)

    def are_outgrown_by(self, stamps: Numbers) -> bool:
        """Only a scan that passes over nothing can tell which stamps are no longer needed."""
        return len(stamps) > 2 * self.entries + _SLACK

    def save(self) -> None:
        words = array("Q", [self.entries, *(n for pair in self.digests.items() for n in pair)])
        check = xxh3_64_digest(body := self.root + words.tobytes())
        if self._path and self.root and check != self._saved:
            with suppress(OSError):
                self._path.write_bytes(check + body)
                self._saved = check
