"""Reading a file in /proc. The light client does too, so this imports nothing slow."""

import os


def read(path: str) -> bytes:
    """Nothing if it cannot be read, as when its process has ended."""
    try:
        file, parts = os.open(path, os.O_RDONLY), []
        try:
            while part := os.read(file, 1 << 16):
                parts.append(part)
        finally:
            os.close(file)
    except OSError:
        return b""
    return b"".join(parts)
