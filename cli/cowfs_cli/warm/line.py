"""What both ends share: who may serve whom, and the messages between them."""

import marshal
import os
import sys

from cowfs.system import proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

_RIGHTS = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cap", b"Seccomp", b"Cpus_allowed:")
_PLACES = "root", *(f"ns/{kind}" for kind in ("mnt", "pid", "user", "net", "ipc"))


def standing_of(pid: int) -> bytes | None:
    """All that limits a process. Only equals serve each other, so nobody gains a right by it.

    None if it is traced, or may be under Landlock, whose rules nobody can read.
    """
    top = f"/proc/{pid}"
    status = proc.read(f"{top}/status")
    if b"NoNewPrivs:\t0" not in status or b"TracerPid:\t0" not in status:
        return None
    parts = [line for line in status.split(b"\n") if line.startswith(_RIGHTS)]
    parts += [proc.read(f"{top}/{name}") for name in ("limits", "cgroup", "attr/current")]
    try:
        parts.append(b"%d" % os.getpriority(os.PRIO_PROCESS, pid))
        parts += [b"%d %d" % os.stat(f"{top}/{name}")[1:3] for name in _PLACES]
    except OSError:
        return None
    return b"\n".join(parts)


def name_for(standing: bytes) -> str:
    """Of the socket. Callers that would load other code, or load it differently, do not meet."""
    from binascii import crc32

    variables = sorted(pair for pair in os.environ.items() if pair[0].startswith("PYTHON"))
    python = sys.executable, __file__, sys.getfilesystemencoding(), variables
    return f"{crc32(standing):08x}{crc32(ascii(python).encode()):08x}"


def send(line: "socket", *message: "Any") -> None:
    from _socket import MSG_NOSIGNAL

    data = marshal.dumps(message)
    line.sendall(len(data).to_bytes(8) + data, MSG_NOSIGNAL)


def receive(line: "socket") -> "tuple[Any, ...]":
    message: tuple[Any, ...] = marshal.loads(_exactly(line, int.from_bytes(_exactly(line, 8))))
    return message


def _exactly(line: "socket", size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (piece := line.recv(min(size - len(data), 1 << 20))):
            raise ConnectionResetError
        data += piece
    return data
