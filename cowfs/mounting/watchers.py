"""Start a watcher's process."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from cowfs.errors import Error
from cowfs.mounting.launch import DIARY, clear_messages
from cowfs.steward.access import Access
from cowfs.steward.service import Inspect, State
from cowfs.system.channel import Channel, Gone


class Options(msgspec.Struct, frozen=True):
    """What the watcher is told when it starts."""

    store: bytes
    workspace: str
    branch: str
    temporary: bool
    """Nobody asked for it, so it ends when it has been idle."""
    lock: int
    """The descriptor that holds the branch's lock."""
    report: int
    """The socket on which to say that it answers, or why not."""


def launch(access: Access, lock: int, temporary: bool) -> Channel:
    """The watcher takes over the lock. Returns the channel on which it reports."""
    ours, theirs = socket.socketpair()
    with theirs, clear_messages(access.home).open("ab") as messages:
        store = bytes(access.store.path)
        options = Options(store, access.workspace, access.name, temporary, lock, theirs.fileno())
        # -P and the folder "/" keep a workspace's own `lmdb.py` from being imported.
        words = sys.executable, "-P", "-m", "cowfs.watcher", msgspec.json.encode(options).decode()
        subprocess.run(  # The shell ends at once, and leaves the caller no child to wait for.
            ["/bin/sh", "-c", '"$@" &', "sh", *words],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=messages,
            stderr=messages,
            pass_fds=(lock, theirs.fileno()),
            start_new_session=True,
        )
    return Channel(ours)


def await_start(access: Access, report: Channel) -> None:
    with closing(report):
        try:
            report.reply(int)
        except Gone:
            raise Error("The watcher did not start.", hint=f"See {access.home / DIARY}.") from None


@contextmanager
def back_on_failure(*branches: Access) -> Iterator[None]:
    """For a block that ends these branches' watchers. If it fails, they are started again."""
    plain = [access for access in branches if access.plain_folder()]
    found = [(access, access.ask_mount(Inspect(), State)) for access in plain]
    try:
        yield
    except Error:
        for access, state in found:
            if state and state.watched:
                with suppress(Error, OSError):
                    _start_again(access, state.temporary)
        raise


def _start_again(access: Access, temporary: bool) -> None:
    with access.mount_or_lock() as lock:
        if not isinstance(lock, int) or access.why_unusable() or not access.plain_folder():
            return
        report = launch(access, lock, temporary)
    await_start(access, report)
