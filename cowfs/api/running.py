"""Actions with a checkpoint on each side: commands, and blocks of Python."""

import logging
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, structs

from cowfs import rows as tables
from cowfs.api import places
from cowfs.api.checkpoints import MAX_MESSAGE, Checkpoints
from cowfs.api.mounting import Mounting
from cowfs.api.places import PathLike
from cowfs.api.restoring import Restoring
from cowfs.errors import Invalid, Refused
from cowfs.rows import Checkpoint
from cowfs.text import quoted

logger = logging.getLogger("cowfs")


class RunResult(Struct, frozen=True, kw_only=True):
    returncode: int
    """The command's status, or the test's if that failed. 128 + N means killed by signal N."""
    before: Checkpoint
    after: Checkpoint
    """What the command produced. It stays in history even if it was rolled back."""
    test_returncode: int | None = None
    rolled_back: bool = False
    stdout: bytes | None = None
    stderr: bytes | None = None

    @property
    def ok(self) -> bool:
        return self.returncode == 0


@dataclass
class Step:
    before: Checkpoint
    after: Checkpoint | None = None
    """Set when the block ends."""


class Running(Mounting, Checkpoints, Restoring):
    @contextmanager
    def step(self, label: str, *, run: str | None = None) -> Iterator[Step]:
        """Checkpoint around a block. An exception rolls its changes back, and is raised again."""
        step = Step(self._before(run))
        try:
            yield step
        except BaseException:
            step.after = self.checkpoint(None, label, meta={"failed": "true"}, run=run, kind="step")
            self._take_back(step.before)
            raise
        step.after = self.checkpoint(None, label, run=run, kind="step", only_if_changed=False)

    def run(
        self,
        command: Sequence[PathLike],
        *,
        test: str | Sequence[str] | None = None,
        atomic: bool = False,
        run: str | None = None,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        capture: bool = False,
    ) -> RunResult:
        """Checkpoint, run `command`, checkpoint. It mounts if need be, and unmounts again.

        The files are rolled back if `test` fails, or with `atomic` if the command does. A test
        given as one string goes to the shell. `cwd` is the top of the workspace unless given.
        """
        if isinstance(command, str) or not command:
            raise Invalid("The command must be a list of words.", hint='As in ["make", "test"].')
        words = [os.fspath(word) for word in command]
        folder = self.path / os.fsdecode(self._relative(places.resolved(self.path / (cwd or "."))))
        with self._mounted_for_now():
            before = self._before(run)
            done = self._execute(words, folder, env, capture)
            meta = {"status": str(done.returncode)}
            label = shlex.join(words)[:MAX_MESSAGE]
            after = self.checkpoint(None, label, meta=meta, run=run, kind="run")
            tested = None
            if test and done.returncode == 0:
                test_words = ["/bin/sh", "-c", test] if isinstance(test, str) else list(test)
                tested = self._execute(test_words, folder, env, capture)
                after = self._record_test(after, tested.returncode == 0)
            failed = bool(tested.returncode if tested else done.returncode and (atomic or test))
            rolled_back = failed and self._take_back(before)
        outputs = [done, tested] if tested else [done]
        return RunResult(
            returncode=outputs[-1].returncode,
            before=before,
            after=after,
            test_returncode=tested.returncode if tested else None,
            rolled_back=rolled_back,
            stdout=b"".join(output.stdout for output in outputs) if capture else None,
            stderr=b"".join(output.stderr for output in outputs) if capture else None,
        )

    def _before(self, run: str | None) -> Checkpoint:
        """Earlier changes get their own checkpoint, so that the action's holds only the action."""
        return self.checkpoint(None, "earlier edits", run=run, kind="before", only_if_changed=True)

    def _take_back(self, before: Checkpoint) -> bool:
        try:
            self.rollback(before)
        except Refused as refusal:
            logger.warning("Not rolled back, and the files are kept. %s %s", refusal, refusal.hint)
            return False
        return True

    def _record_test(self, checkpoint: Checkpoint, passed: bool) -> Checkpoint:
        self._seal()
        with self._store.catalogue.writing(self.id) as rows:
            checkpoint = structs.replace(
                tables.get_checkpoint(rows, checkpoint.id), verified=passed
            )
            rows.put(tables.CHECKPOINT, checkpoint.id, checkpoint)
        return checkpoint

    def _execute(
        self, words: list[str], folder: Path, env: Mapping[str, str] | None, capture: bool
    ) -> subprocess.CompletedProcess[bytes]:
        folder = folder if folder.is_dir() else self.path  # The command may have removed it.
        environment = {**(os.environ if env is None else env), "PWD": str(folder)}
        pipe = subprocess.PIPE if capture else None
        try:
            child = subprocess.Popen(words, cwd=folder, env=environment, stdout=pipe, stderr=pipe)
        except OSError as error:  # The statuses are the shell's.
            logger.warning("Cannot run %s: %s.", quoted(words[0]), error.strerror)
            status = 127 if isinstance(error, FileNotFoundError) else 126
            return subprocess.CompletedProcess(words, status, b"", b"")
        with _signals_going_to(child):
            stdout, stderr = child.communicate()
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        return subprocess.CompletedProcess(words, status, stdout, stderr)


@contextmanager
def _signals_going_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Outlive the child, so that its work is still saved. Ctrl-C reaches it from the terminal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {
        number: signal.signal(number, lambda sent, _: child.send_signal(sent))
        for number in (signal.SIGTERM, signal.SIGHUP)
    }
    previous[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
