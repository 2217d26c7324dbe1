"""Pays each order on its standard input in a child, which is killed at the step that it names.

A step is the moment just before or after a catalogue commit or a part of the HTTP exchange.
"""

import http.client
import itertools
import json
import os
import signal
import sys
from contextlib import contextmanager

import cowfs
from cowfs_store.catalogue import Catalogue


def pay(port, folder, branch, key, order, fatal):
    steps, writing = itertools.count(), Catalogue.writing

    def step():
        if next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def stepping(self, scope=""):
        with writing(self, scope) as rows:
            yield rows
            step()
        step()

    def ask(method):
        bank = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        bank.request(method, f"/{order}")
        step()
        reply = bank.getresponse().read().decode()
        step()
        return reply or False

    effects = cowfs.Workspace.open(folder).on(branch).effects
    Catalogue.writing = stepping
    return effects.once(
        key, lambda: ask("POST"), label="pay", target=order, check=lambda: ask("GET")
    )


def attempt(job):
    try:
        return pay(**job)
    except cowfs.Error as error:
        return type(error).__name__


if __name__ == "__main__":
    cowfs.Workspace  # noqa: B018 - loaded once, so that each child starts at once.
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            print(attempt(json.loads(line)), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print("killed" if os.WIFSIGNALED(status) else "crashed", flush=True)
