"""Verified chunks in bulk, for a reader that holds off gc."""

import os
from typing import Self

import zstandard
from blake3 import blake3

from cowfs.errors import Damaged
from cowfs.text import quoted
from cowfs_store import packs
from cowfs_store.chunks import Digest
from cowfs_store.objects import Objects

_OPEN_PACKS = 64


class Content:
    """Keeps packs open, and trusts only the address. Anything odd goes the ordinary way."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._find = objects, objects.index.find
        self._decompress = zstandard.ZstdDecompressor().decompress
        self._packs: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._packs:
            os.close(self._packs.popitem()[1])

    def get(self, digest: Digest, size: int, path: bytes) -> bytes:
        try:
            if location := self._find(digest):
                pack, offset, stored = location
                fd = self._packs.get(pack) or self._open(pack)
                data = os.pread(fd, stored - packs.HEADER_SIZE, offset + packs.HEADER_SIZE)
                if len(data) != size and zstandard.frame_content_size(data) == size:
                    data = self._decompress(data)
                if len(data) == size and blake3(data).digest() == digest:
                    return data
        except (OSError, Damaged, zstandard.ZstdError):
            pass
        try:
            data = self._objects.get(digest)
            if len(data) != size:
                raise Damaged("A chunk is not of its recorded size.")
        except Damaged as error:
            raise Damaged(f"Cannot export {quoted(path)}. {error}") from error
        return data

    def _open(self, pack: int) -> int:
        if len(self._packs) >= _OPEN_PACKS:
            self.__exit__()
        fd = self._packs[pack] = os.open(packs.pack_path(self._objects.folder, pack), os.O_RDONLY)
        return fd
