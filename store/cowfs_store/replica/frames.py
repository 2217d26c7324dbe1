"""The bytes of an object: frames that can each be verified alone. Does no I/O.

    frame  = header (42 bytes) | payload (16 KiB; the last may be less) | tag (16 bytes)
    header = "cowo" | format u8 | cipher u8 | key id (8) | salt (16) | object size u64 | CRC-32

Every frame repeats the header, so any range takes one request. The salt is random and gives the
object a key of its own; the nonce is the frame's number. The tag covers the header and the
object's name, so frames cannot be reordered, dropped or moved between objects. The CRC only tells
an altered header from a newer or a truncated object; later formats must keep it in its place.
"""

import hmac
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Literal

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cowfs_store.errors import NewerFormat
from cowfs_store.replica.backend import Data
from cowfs_store.replica.errors import ObjectAltered, ObjectTruncated

Cipher = Literal["aes-256-gcm", "none"]

FORMAT = 1
_MAGIC = b"cowo"
_CIPHER_NUMBERS = {"none": 0, "aes-256-gcm": 1}
_FIELDS = struct.Struct("<4sBB8s16sQ")
_HEADER = _FIELDS.size + 4
_TAG = 16
PAYLOAD = 16 << 10
FRAME = _HEADER + PAYLOAD + _TAG


def derive(key: bytes, purpose: str) -> bytes:
    """Return an independent key for one purpose."""
    return blake3(key, derive_key_context=f"cowfs replica 1 {purpose}").digest()


def key_id(key: bytes) -> bytes:
    """Name a key without revealing it."""
    return derive(key, "key id")[:8]


def frame_count(size: int) -> int:
    return max(1, -(-size // PAYLOAD))


def stored_size(size: int) -> int:
    """The bytes that an object of `size` bytes takes up at the destination."""
    return size + frame_count(size) * (_HEADER + _TAG)


def is_frame(stored: bytes) -> bool:
    """Whether these bytes start as an object of some replica does."""
    fields, crc = stored[: _FIELDS.size], stored[_FIELDS.size : _HEADER]
    return fields.startswith(_MAGIC) and _crc(fields) == crc


def newer_format(location: str, found: int) -> NewerFormat:
    return NewerFormat(
        f"The replica {location} uses format {found}; this cowfs reads up to format {FORMAT}.",
        hint="Upgrade cowfs.",
    )


class _Checksum:
    """Stands in for the cipher of an unencrypted replica. Detects damage, not forgery."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def encrypt(self, nonce: bytes, data: memoryview, context: bytes) -> bytes:
        return bytes(data) + self._tag(nonce, data, context)

    def decrypt(self, nonce: bytes, data: memoryview, context: bytes) -> bytes:
        if not hmac.compare_digest(self._tag(nonce, data[:-_TAG], context), data[-_TAG:]):
            raise InvalidTag
        return bytes(data[:-_TAG])

    def _tag(self, nonce: bytes, data: memoryview, context: bytes) -> bytes:
        # The payload goes first: BLAKE3 is fastest on aligned input.
        return blake3(data, key=self._key).update(nonce + context).digest(_TAG)


class Codec:
    """Seals and unseals the objects of one replica."""

    def __init__(self, location: str, cipher: Cipher, key: bytes) -> None:
        self._location = location
        self._cipher = cipher
        self._identity = (_MAGIC, FORMAT, _CIPHER_NUMBERS[cipher], key_id(key))
        self._objects_key = derive(key, "objects")

    def seal(self, name: str, data: Data) -> bytearray:
        plain = memoryview(data).cast("B")
        salt = os.urandom(16)
        fields = _FIELDS.pack(*self._identity, salt, len(plain))
        header = fields + _crc(fields)
        cipher, context = self._cipher_for(salt), header + name.encode()
        sealed = bytearray(stored_size(len(plain)))
        with memoryview(sealed) as out:
            for number in range(frame_count(len(plain))):
                payload = plain[number * PAYLOAD : (number + 1) * PAYLOAD]
                frame = out[number * FRAME : (number + 1) * FRAME]
                frame[:_HEADER] = header
                frame[_HEADER:] = cipher.encrypt(_nonce(number), payload, context)
        return sealed

    def unseal(self, name: str, stored: bytes, first: int, count: int | None) -> Iterator[bytes]:
        """Yield the payloads of `count` frames from number `first`, or of all that remain."""
        salt, size = self._parse_header(name, stored)
        header, view = stored[:_HEADER], memoryview(stored)
        cipher, context = self._cipher_for(salt), header + name.encode()
        remaining = stored_size(size) - first * FRAME
        expected = remaining if count is None else min(remaining, count * FRAME)
        if len(stored) < expected:
            raise ObjectTruncated(self._location, name)
        if len(stored) > expected:
            raise ObjectAltered(self._location, name)
        for number, start in enumerate(range(0, expected, FRAME), first):
            if not stored.startswith(header, start):
                raise ObjectAltered(self._location, name)
            try:
                yield cipher.decrypt(_nonce(number), view[start + _HEADER : start + FRAME], context)
            except InvalidTag:
                raise ObjectAltered(self._location, name) from None

    def _parse_header(self, name: str, stored: bytes) -> tuple[bytes, int]:
        if len(stored) < _HEADER:
            raise ObjectTruncated(self._location, name)
        if not is_frame(stored):
            raise ObjectAltered(self._location, name)
        magic, version, cipher, key, salt, size = _FIELDS.unpack_from(stored)
        if version > FORMAT:
            raise newer_format(self._location, version)
        if (magic, version, cipher, key) != self._identity:
            raise ObjectAltered(self._location, name)
        return salt, size

    def _cipher_for(self, salt: bytes) -> AESGCM | _Checksum:
        key = blake3(salt, key=self._objects_key).digest()
        return _Checksum(key) if self._cipher == "none" else AESGCM(key)


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")


def _crc(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(4, "little")
