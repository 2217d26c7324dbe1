"""Reading a file in /proc. The light client does too, so this imports nothing slow."""

import os

_boot: list[str] = []  # Not `functools.cache`, which is slow to import.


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


def stat(pid: int) -> list[bytes]:
    """The fields after a process's name, its state first. None are left once it has gone."""
    return read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()


def boot() -> str:
    """Tells this start of the machine from others."""
    if not _boot:
        with open("/proc/sys/kernel/random/boot_id") as file:
            _boot.append(file.read(8))
    return _boot[0]
