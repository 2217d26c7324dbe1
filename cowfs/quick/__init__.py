"""Talk to a mount or a watcher from a process that must start about as fast as Python does.

`re`, `json`, `socket`, `typing` and `pathlib` each cost more than a checkpoint, so none is
imported. Whatever is out of the ordinary raises `Unusual`, and the caller then turns to
`cowfs.Workspace`, which does the work or explains the failure.
"""

import os
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket as Socket
    from typing import Any

FOLDERS = "folders.cache"
"""In the store: the branches' ids and each workspace's `inode:generation`, parted by spaces, then
each workspace's folder, with a NUL before it.
"""
_FS_IOC_GETVERSION = 0x80087601
_LOOK_EVERY = 2


class Unusual(Exception):
    """Nothing has changed, and the full API is needed."""


class Mount:
    """A branch as the kernel's mount table shows it."""

    def __init__(self, line: bytes) -> None:
        fields = line.split(b" ")
        store, _, branch = fields[fields.index(b"-") + 2].split(b":")[1:]
        self.id, self.parent = fields[:2]
        self.read_only = fields[-1].startswith(b"ro,")
        self.path = _unescaped(fields[4], b"\\", 3, 8)
        self.store = _unescaped(store, b"%", 2, 16)
        self.socket = f"{self.store}/branches/{branch.decode()}/control"
        self.device = os.makedev(*map(int, fields[2].split(b":")))

    def connect(self) -> "Connection":
        try:
            if is_below(here(), self.path) and os.stat(".").st_dev != self.device:
                raise Unusual("This process is beneath the mount.")
        except OSError as error:
            raise Unusual(error) from None
        return Connection(self.socket)


class Watched:
    """A branch whose watcher has said that it answers for a path."""

    def __init__(self, store: str, path: str, socket: str, connection: "Connection") -> None:
        self.store, self.path, self.socket, self._connection = store, path, socket, connection

    def connect(self) -> "Connection":
        return self._connection


class Connection:
    def __init__(self, path: str) -> None:
        import _socket

        self.notices: list[str] = []
        """Warnings that came with the replies."""
        self._looked = False
        self._probes: dict[str, tuple[str, list[str]]] | None = {}
        self._path, self._socket = path, _socket.socket(_socket.AF_UNIX)
        self._socket.settimeout(_LOOK_EVERY)
        try:
            connect(self._socket, path)
        except OSError as error:
            self.close()
            raise Unusual(error.strerror) from None

    def outlook(self, run: str | None = None, agent: str = "") -> "dict[str, Any]":
        """The fields of `cowfs.steward.outlook.Outlook`."""
        found: dict[str, Any] = self.ask({"type": "Look", "run": run, "agent": agent})
        self._looked, self._probes = True, found.get("probes", {})
        return found

    def checkpoint(self, label: "dict[str, Any]", only_if_changed: bool) -> "dict[str, Any]":
        """`label` and the result have the fields of a `Checkpoint`. The label is not checked."""
        if not self._looked:
            self.outlook()
        if self._probes is None:
            raise Unusual("A service has to be saved.")
        if self._probes:
            from cowfs.quick.probes import is_unchanged

            if not all(is_unchanged(probe) for _, probe in self._probes.values()):
                raise Unusual("A database has changed.")
            label = label | {"services": {name: found[0] for name, found in self._probes.items()}}
        request = {"type": "TakeCheckpoint", "label": label, "only_if_changed": only_if_changed}
        taken: dict[str, Any] = self.ask(request)
        return taken

    def ask(self, request: "dict[str, Any]") -> "Any":
        """A failure raises the `cowfs.Error` that the other end reports."""
        import _socket

        parts = [b""]
        try:
            self._socket.sendall(dumps(request).encode() + b"\n", _socket.MSG_NOSIGNAL)
            while not parts[-1].endswith(b"\n"):
                parts.append(self._receive())
                if not parts[-1]:
                    raise Unusual("The connection ended.")
        except OSError as error:
            raise Unusual(error.strerror) from None
        reply = loads(b"".join(parts).decode())
        self.notices += reply.get("notices", ())
        if failure := reply.get("error"):
            # Asking again could hide a failure that is reported only once, as a lost write is.
            if failure.get("kind") == "Unmounted" or request["type"] in ("Look", "Covers"):
                raise Unusual(failure["message"])
            from cowfs.system.channel import Failure

            raise Failure(failure.get("kind", ""), failure["message"], failure["hint"]).as_error()
        return reply.get("ok")

    def close(self) -> None:
        self._socket.close()

    def refuse_stopped(self) -> None:
        """It closes the connection."""
        import _socket

        pid = self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED)
        self.close()
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as facts:
            if facts.read().rpartition(b") ")[2].startswith(b"T"):
                self._mind(0)

    def _mind(self, waited: int) -> None:
        from pathlib import Path

        from cowfs.system.patience import mind

        mind(Path(self._path), waited)

    def _receive(self) -> bytes:
        waited = 0
        while True:
            try:
                return self._socket.recv(1 << 16)
            except TimeoutError:
                self._mind(waited := waited + _LOOK_EVERY)


def connect(line: "Socket", path: str) -> None:
    """A socket's address holds 107 bytes, and a store's path may be longer."""
    above, name = os.path.split(path)
    folder = os.open(above or ".", os.O_PATH)
    try:
        line.connect(f"/proc/self/fd/{folder}/{name}")
    finally:
        os.close(folder)


def find(*paths: str) -> Mount | Watched | None:
    """What serves the first path that is in a workspace, or None. A view is no workspace."""
    try:
        lines = _mount_table()
        mounts = [Mount(line) for line in lines if b" cowfs:" in line]
        for path in map(resolved, paths):
            found = [mount for mount in mounts if is_below(path, mount.path)]
            # A fork that is shown at the workspace's path lies on top of main.
            covered = {mount.parent for mount in found}
            found = [mount for mount in found if mount.id not in covered]
            if len(found) == 1:
                if found[0].read_only:
                    continue
                if any(line.split(b" ", 2)[1] == found[0].id for line in lines):
                    raise Unusual("Something is mounted inside, which a checkpoint must say.")
                return found[0]
            if not found and (watched := _watcher_of(path)):
                return watched
            if found or _may_be_in_workspace(path):
                raise Unusual("The workspace is not simply mounted.")
    except (OSError, ValueError) as error:
        raise Unusual(error) from None
    return None


def is_on_a_mount(path: str) -> bool:
    mounts = (Mount(line) for line in _mount_table() if b" cowfs:" in line)
    return any(is_below(path, mount.path) for mount in mounts)


def sign_of(store: str, folder: os.stat_result) -> str:
    """Where a folder's watcher puts a link to its branch's folder."""
    return f"{store}/watched/{folder.st_dev}-{folder.st_ino}"


def here() -> str:
    """The working folder's path, even if a rollback has removed the folder."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        path = os.readlink("/proc/self/cwd")
        if not path.endswith(" (deleted)") or not _is_attached("/proc/self/cwd"):
            raise
        return path.removesuffix(" (deleted)")


def resolved(path: "str | os.PathLike[str]") -> str:
    """As `os.path.realpath`, starting from `here`."""
    full = os.fspath(path) if os.path.isabs(path) else os.path.join(here(), path)
    _refuse_stopped(full)
    return os.path.realpath(full)


def _refuse_stopped(path: str) -> None:
    """A look at a path in a mount whose process is stopped would wait as long as that is."""
    if monotonic() > _Lately.until:  # One command resolves many paths.
        _Lately.mounts, _Lately.until = [], monotonic() + 1
        try:
            ours = (line for line in _mount_table() if b" cowfs:" in line)
            _Lately.mounts = [(line.split(b" ", 5)[4], line) for line in ours]
        except OSError:
            return
    plain = os.fsencode(f"{path}/")
    for entry in _Lately.mounts[:]:
        if b"\\" in entry[0] or plain.startswith(entry[0]):
            try:
                if is_below(path, (mount := Mount(entry[1])).path):
                    Connection(mount.socket).refuse_stopped()
                    _Lately.mounts = [other for other in _Lately.mounts if other != entry]
            except (Unusual, OSError, ValueError):
                continue


class _Lately:
    until = 0.0
    mounts: "list[tuple[bytes, bytes]]"
    """Those that have not been looked at since: the path as the table spells it, and the line."""


def _mount_table() -> list[bytes]:
    with open("/proc/self/mountinfo", "rb", buffering=0) as table:
        return table.read().split(b"\n")[:-1]


def generation(folder: str) -> int:
    """What tells a folder from an earlier one with its inode number, or 0."""
    import fcntl

    if sys.platform != "linux":
        return 0
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8)), "little")
        finally:
            os.close(fd)
    except OSError:
        return 0


def is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def loads(text: str) -> "Any":
    """As `json.loads`, which is imported only to explain a mistake."""
    from _json import make_scanner

    text = text.strip(" \t\r\n")
    try:
        value, end = make_scanner(_Decoding)(text, 0)  # type: ignore[arg-type]
        if end == len(text):
            return value
    except (StopIteration, ValueError, SystemError):
        pass
    import json

    return json.loads(text)


def dumps(value: object) -> str:
    """As `json.dumps`, for strings, integers, booleans, None, lists and dictionaries."""
    from _json import encode_basestring_ascii as quote

    if isinstance(value, str):
        return quote(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quote(k)}: {dumps(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dumps, value)) + "]"
    return "null" if value is None else str(value).lower()


class _Decoding:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


def _is_attached(path: str) -> bool:
    """In a mount that has been detached, the kernel gives paths from that mount's top."""
    fd = os.open(path, os.O_PATH)
    try:
        with open(f"/proc/self/fdinfo/{fd}", "rb") as facts:
            mount = facts.read().partition(b"mnt_id:")[2].split()[:1]
    finally:
        os.close(fd)
    with open("/proc/self/mountinfo", "rb") as table:
        return any(line.split()[:1] == mount for line in table)


def default_store() -> str:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.expanduser(os.environ.get("COWFS_HOME") or f"{data}/cowfs")


def _watcher_of(path: str) -> Watched | None:
    store, top = default_store(), path
    while top != "/":
        try:
            found = os.stat(top)
            socket = f"{store}/watched/{os.readlink(sign_of(store, found))}/control"
        except OSError:
            top = os.path.dirname(top)
            continue
        connection, below = Connection(socket), os.fsencode(path[len(top) + 1 :]).hex()
        request = {"type": "Covers", "device": found.st_dev, "inode": found.st_ino, "below": below}
        if not connection.ask(request):
            connection.close()
            raise Unusual("Another workspace is meant.")
        return Watched(store, top, socket, connection)
    return None


def _may_be_in_workspace(path: str) -> bool:
    """Of the default store. Every new workspace adds a branch, which makes the cache stale."""
    store = default_store()
    if not os.path.exists(f"{store}/format"):
        return False
    with open(f"{store}/{FOLDERS}", "rb", buffering=0) as cache:
        known, *folders = os.fsdecode(cache.read()).split("\0")
    branches = os.listdir(f"{store}/branches") if os.path.exists(f"{store}/branches") else []
    if not set(branches) <= set(known.split()):
        raise Unusual("The list of workspaces is out of date.")
    if any(is_below(path, folder) for folder in folders):
        return True
    known = f" {known} "
    while path != "/":  # A workspace may have been moved here.
        try:
            inode = os.stat(path).st_ino
        except OSError:
            inode = 0
        if f" {inode}:" in known and f" {inode}:{generation(path)} " in known:
            return True
        path = os.path.dirname(path)
    return False


def _unescaped(text: bytes, mark: bytes, digits: int, base: int) -> str:
    first, *rest = text.split(mark)
    parts = (bytes([int(part[:digits], base)]) + part[digits:] for part in rest)
    return os.fsdecode(first + b"".join(parts))
