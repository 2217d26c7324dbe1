"""What a git index stages, apart from the file times that `git status` refreshes."""

import struct

_STAT_BYTES, _MODE = 40, slice(24, 28)
_EXTENDED = 0x40
_HASH_SIZES = (20, 32)


def same_staging(one: bytes, other: bytes) -> bool:
    """False also if either cannot be read as an index."""
    for hash_size in _HASH_SIZES:
        try:
            return _staged(one, hash_size) == _staged(other, hash_size)
        except (ValueError, IndexError, struct.error):
            continue
    return False


def _staged(index: bytes, hash_size: int) -> list[bytes]:
    magic, version, count = struct.unpack_from(">4sII", index)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not a git index")
    staged, at = [], 12
    for _ in range(count):
        start, flags = at, at + _STAT_BYTES + hash_size
        at = flags + (4 if index[flags] & _EXTENDED else 2)
        if version == 4:  # The name starts with how much of the last one to drop, as a varint.
            while index[at] & 0x80:
                at += 1
            at += 1
        at = index.index(b"\0", at) + 1
        staged.append(index[start : start + _STAT_BYTES][_MODE] + index[start + _STAT_BYTES : at])
        if version < 4:
            at += -(at - start) % 8
    while at < len(index) - hash_size:
        name, size = struct.unpack_from(">4sI", index, at)
        if not name[:1].isupper():  # The others are caches that git may ignore.
            staged.append(index[at : at + 8 + size])
        at += 8 + size
    if at != len(index) - hash_size:
        raise ValueError("the hashes have another size")
    return staged
