"""The replica's header: its format, identity, cipher and wrapped key.

It is two lines: a JSON object, then the BLAKE3 of that line. The checksum tells a damaged header
from a wrong passphrase. Later formats must keep both lines and the `format` key.
"""

import os
import secrets
import unicodedata
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from cowfs_store.replica import frames
from cowfs_store.replica.backend import HEADER_NAME
from cowfs_store.replica.errors import KeyRequired, ObjectAltered, ObjectTruncated, WrongKey

MAX_SIZE = 64 << 10
DEFAULT_COST = 16  # 64 MiB.
_MAX_KEY_FILE = 64 << 10
_CHECKSUM_DIGITS = 64
_NONCE = bytes(12)  # Each wrapping key comes from a fresh salt, and wraps once.


class Wrapping(msgspec.Struct, frozen=True):
    """The replica's key under a passphrase. The bounds cap the work that a header can demand."""

    kdf: Literal["scrypt"]
    log2_n: Annotated[int, msgspec.Meta(ge=1, le=18)]
    r: Literal[8]
    p: Annotated[int, msgspec.Meta(ge=1, le=8)]
    salt: bytes
    key: bytes


class _Versioned(msgspec.Struct, frozen=True):
    format: Annotated[int, msgspec.Meta(ge=1)]


class Header(_Versioned, frozen=True):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    cipher: frames.Cipher
    key_id: str
    wrapping: Wrapping | None


def create(passphrase: str | None, cost: int) -> tuple[Header, bytes]:
    """Return the header and key of a new replica; with no passphrase, an unencrypted one."""
    identity = secrets.token_hex(16)
    key = checksum_key(identity) if passphrase is None else os.urandom(32)
    key_id = frames.key_id(key).hex()
    if passphrase is None:
        return Header(frames.FORMAT, identity, "none", key_id, None), key
    unfilled = Wrapping("scrypt", cost, 8, 2, os.urandom(16), b"")
    msgspec.convert(msgspec.to_builtins(unfilled), Wrapping)  # Never write what cannot be read.
    wrapped = _wrapper(passphrase, unfilled).encrypt(_NONCE, key, identity.encode())
    wrapping = msgspec.structs.replace(unfilled, key=wrapped)
    return Header(frames.FORMAT, identity, "aes-256-gcm", key_id, wrapping), key


def checksum_key(identity: str) -> bytes:
    """The key, no secret, behind the checksums and ids of an unencrypted replica."""
    return frames.derive(identity.encode(), "unencrypted")


def unwrap(location: str, identity: str, wrapping: Wrapping, passphrase: str) -> bytes:
    try:
        return _wrapper(passphrase, wrapping).decrypt(_NONCE, wrapping.key, identity.encode())
    except InvalidTag:
        raise WrongKey(
            f"Wrong passphrase for the replica {location}.",
            hint="Give the key file that the replica was created with.",
        ) from None


def encode(header: Header) -> bytes:
    line = msgspec.json.encode(header)
    return b"%s\n%s\n" % (line, blake3(line).hexdigest().encode())


def decode(location: str, stored: bytes) -> Header:
    line, _, checksum = stored.partition(b"\n")
    if len(checksum) < _CHECKSUM_DIGITS and b'{"format":'.startswith(line[:10]):
        raise ObjectTruncated(location, HEADER_NAME)
    if checksum.strip() != blake3(line).hexdigest().encode():
        raise ObjectAltered(location, HEADER_NAME)
    try:
        version = msgspec.json.decode(line, type=_Versioned).format
        if version > frames.FORMAT:
            raise frames.newer_format(location, version)
        header = msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ObjectAltered(location, HEADER_NAME) from None
    if (header.cipher == "none") != (header.wrapping is None):
        raise ObjectAltered(location, HEADER_NAME)
    return header


def read_passphrase(path: str | os.PathLike[str]) -> str:
    """Read a key file: UTF-8 text, whatever its line endings, without the final ones."""
    hint = "A key file holds a passphrase as UTF-8 text."
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_KEY_FILE + 1)
    except OSError as error:
        raise KeyRequired(f"Cannot read the key file {path}: {error.strerror}.", hint) from None
    except UnicodeError:
        text = None  # Raised below, as this error holds the file's bytes.
    if text is None or "\0" in text:
        raise KeyRequired(f"The key file {path} is not UTF-8 text.", hint)
    if len(text) > _MAX_KEY_FILE:
        raise KeyRequired(f"The key file {path} is over {_MAX_KEY_FILE} characters long.", hint)
    if not text.strip():
        raise KeyRequired(f"The key file {path} is empty.", hint)
    return text.rstrip("\n")


def _wrapper(passphrase: str, wrapping: Wrapping) -> AESGCM:
    # Keyboards disagree on how an accent is encoded.
    secret = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    scrypt = Scrypt(wrapping.salt, 32, 1 << wrapping.log2_n, wrapping.r, wrapping.p)
    return AESGCM(scrypt.derive(secret))
