"""The start of a scan's helper process. `helpers.py` is the other end."""

import marshal
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from queue import SimpleQueue
from threading import Thread

import cowfs_store

LENGTH = 8


def _installation() -> str:
    """Tells this one from the next. It is empty if the code does not lie in folders."""
    try:
        folders = os.path.dirname(__file__), *cowfs_store.__path__
        return " ".join(str(os.stat(folder).st_ctime_ns) for folder in folders)
    except OSError:
        return ""


INSTALLED = _installation()


def framed(message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(LENGTH) + body


def _requests(channel: int) -> Iterator[object]:
    with open(channel, "rb", closefd=False) as stream:
        while size := int.from_bytes(stream.read(LENGTH)):
            yield marshal.loads(stream.read(size))


def _send(channel: int, replies: "SimpleQueue[bytes]") -> None:
    try:
        with open(channel, "wb") as stream:
            while reply := replies.get():
                stream.write(reply)
                stream.flush()
    finally:
        os._exit(0)


def _main(installed: str, module: str, function: str, top: str, channel: str) -> None:
    if installed != INSTALLED:
        return
    replies: SimpleQueue[bytes] = SimpleQueue()
    # So that work goes on while the scan is too busy to listen.
    Thread(target=_send, args=(int(channel), replies), daemon=True).start()
    requests = _requests(int(channel))
    for reply in getattr(import_module(module), function)(int(top), requests):
        replies.put(framed(reply))
    next(requests, None)


if __name__ == "__main__":
    _main(*sys.argv[1:])
