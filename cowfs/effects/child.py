"""Run a command, passing its output on and keeping the start of it."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from cowfs.effects.once import NotSent
from cowfs.text import quoted

MAX_OUTPUT = 256 << 10
TIMED_OUT = 124
_POLL = 0.05


class Output(Struct):
    returncode: int = 0
    stdout: bytes = b""
    stderr: bytes = b""
    truncated: bool = False


class NotStarted(NotSent):
    """The command could not be run. `returncode` is what a shell would give."""

    returncode = 127


def run(
    words: Sequence[str],
    folder: Path,
    key: str,
    *,
    timeout: float | None = None,
    echo: bool = False,
    inherit: Sequence[int] = (),
    stdin: int | None = None,
) -> Output:
    if not folder.is_dir():  # Anywhere else, a check could give the wrong answer.
        raise NotStarted(
            f"The command's folder {quoted(folder)} does not exist.",
            hint="Mount or restore it, or give the command again from another folder.",
        )
    try:
        child = subprocess.Popen(
            words,
            cwd=folder,
            env=os.environ | {"COWFS_EFFECT_KEY": key.replace("\0", ""), "PWD": str(folder)},
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=inherit,
            process_group=0 if timeout else None,  # So that a timeout ends all of it.
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        failure = NotStarted(
            f"Cannot run {quoted(words[0])}: {cause}.",
            hint="Nothing was sent. Repeat it once that is mended, or use a new key for another "
            "command.",
        )
        failure.returncode = 127 if isinstance(error, FileNotFoundError) else 126
        raise failure from None
    with child:
        try:
            return _watch(child, timeout, echo)
        except BaseException:
            _kill(child, group=bool(timeout))
            raise


def _watch(child: subprocess.Popen[bytes], timeout: float | None, echo: bool) -> Output:
    assert child.stdout and child.stderr
    deadline = time.monotonic() + (timeout or float("inf"))
    kept, timed_out = {1: b"", 2: b""}, False
    with selectors.DefaultSelector() as pipes:
        pipes.register(child.stdout, selectors.EVENT_READ, 1)
        pipes.register(child.stderr, selectors.EVENT_READ, 2)
        ended = False
        # A daemon that it leaves may keep the pipes open, so its own end is what counts.
        while not ended:
            if not pipes.get_map():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL)
            if child.poll() is None and time.monotonic() >= deadline:
                _kill(child, group=True)
                timed_out = True
            ended = child.poll() is not None
            for pipe, _ in pipes.select(_POLL if pipes.get_map() and not ended else 0):
                if not (data := os.read(pipe.fd, 1 << 20)):
                    pipes.unregister(pipe.fileobj)
                kept[pipe.data] += data[: MAX_OUTPUT + 1 - len(kept[pipe.data])]
                if echo:
                    pass_on(pipe.data, data)
    status = child.returncode if child.returncode >= 0 else 128 - child.returncode
    truncated = any(len(data) > MAX_OUTPUT for data in kept.values())
    stdout, stderr = kept[1][:MAX_OUTPUT], kept[2][:MAX_OUTPUT]
    return Output(TIMED_OUT if timed_out else status, stdout, stderr, truncated)


def pass_on(fd: int, data: bytes) -> None:
    """A reader that has gone away must not interrupt the action."""
    with suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]


def _kill(child: subprocess.Popen[bytes], *, group: bool) -> None:
    if group and child.poll() is None:
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()
