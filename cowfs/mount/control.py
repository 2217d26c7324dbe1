"""The mount process's socket. Each client gets a thread."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cowfs.errors import Error
from cowfs.mount import channel
from cowfs.mount.channel import Channel, Gone
from cowfs.mount.launch import DIARY
from cowfs.mount.service import Request

logger = logging.getLogger("cowfs")


class Control:
    def __init__(self, path: Path, handle: Callable[[Request], object]) -> None:
        self._path, self._handle = path, handle
        self._listener = channel.listen(path)
        self._clients: dict[Channel, threading.Thread] = {}

    def start(self) -> None:
        threading.Thread(target=self._accept_forever, daemon=True).start()

    def stop(self) -> None:
        """Take no more requests. Those in hand are still answered."""
        self._path.unlink(missing_ok=True)
        for connection in [self._listener, *(client.socket for client in list(self._clients))]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    def join(self) -> None:
        for thread in list(self._clients.values()):
            with suppress(RuntimeError):  # Not yet started.
                thread.join(5)

    def _accept_forever(self) -> None:
        with suppress(OSError):  # `stop` ends it so.
            while True:
                client = Channel(self._listener.accept()[0])
                thread = threading.Thread(target=self._serve, args=[client], daemon=True)
                self._clients[client] = thread
                thread.start()

    def _serve(self, client: Channel) -> None:
        with suppress(Gone):
            while True:
                try:
                    result = self._handle(client.request(Request))
                except Gone:
                    break
                except Error as error:
                    result = error
                except Exception as error:
                    logger.exception("A request failed.")
                    result = Error(
                        f"The mount process failed: {error!r}.",
                        hint=f"The details are in {self._path.with_name(DIARY)}.",
                    )
                client.answer(result)
        self._clients.pop(client, None)
        client.close()
