"""Background work that bounds what is unsynced, unsealed and unsaved. Idle, it does nothing."""

import logging
import threading
from collections.abc import Callable
from time import monotonic, sleep

from cowfs.duties.timer import Timer
from cowfs.errors import Error
from cowfs.mount.space import Space
from cowfs.mount.stream import Stream
from cowfs.tree.branch import LiveBranch

logger = logging.getLogger("cowfs")

_STEP = 1 << 20  # The request loop reports after this much log.
_TICK, _LONGEST_WAIT = 0.25, 10.0
_SYNC_BYTES, _SYNC_SECONDS, _MAX_UNSYNCED = 8 << 20, 1.0, 64 << 20
# Sealing waits out an ordinary burst, with which it would compete for the CPU and the disk.
_SEAL_BYTES, _MAX_UNSEALED_BYTES = 1536 << 20, 3 << 30
_SEAL_CHANGES, _MAX_UNSEALED_CHANGES = 150_000, 300_000
# A stream is held to the sealer's pace, so its log is deleted before it needs a sync, and each byte
# goes to the disk once. Other programs wait too, so it is held only briefly for each step.
_WINDOW, _STREAM_WAIT = _MAX_UNSYNCED - (6 << 20), 0.05
_QUIET_SECONDS, _SEAL_SECONDS, _RETRY_SECONDS = 0.5, 10.0, 2.0


class Upkeep:
    def __init__(self, branch: LiveBranch, barrier: Callable[[], None]) -> None:
        self.branch = branch
        self.watermark = 0
        self._failure = ""  # Why the last background seal or checkpoint failed.
        self._space = Space(branch)
        self._stream = Stream(branch)
        self._timer = Timer(branch)
        self._barrier = barrier
        self._sync_due, self._sync_now = threading.Event(), threading.Event()
        self._stirred = threading.Event()
        self._progress = threading.Condition()
        self._stopped = self._seal_now = False

    @property
    def problem(self) -> str:
        return self._space.problem() or self._failure

    def next_checkpoint(self) -> float | None:
        """When the timer is due, on the monotonic clock."""
        return self._timer.due_at(monotonic()) if self.branch.unsaved else None

    def reload(self) -> None:
        self.branch.files.admitted = 0  # The quota may have changed.
        self._timer.reload()
        self.stir()

    def start(self, *, after_a_death: bool = False) -> None:
        """Each death costs a pause that grows with the log, and one is often followed by more."""
        self._seal_now = after_a_death
        for work in self._sync_forever, self._tend_forever:
            threading.Thread(target=work, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.stir()

    def stir(self) -> None:
        """There may be something new to seal."""
        self._stirred.set()

    def keep_pace(self) -> None:
        """Wake the background work, and hold requests back if it has fallen far behind."""
        log = self.branch.log
        self.watermark = log.position + _STEP
        with self._stream.watching():
            self._sync_due.set()
            self.stir()
            if self._stream.is_on:
                self._hold(self._fills_window, _STREAM_WAIT)
            unsynced = log.position - log.synced
            if unsynced >= _MAX_UNSYNCED:
                self._sync()
            elif unsynced >= _SYNC_BYTES and not self._stream.is_on:
                self._sync_now.set()
            # Not for ever: the sealer may be waiting for a gc that is itself reading the mount.
            self._hold(self._is_far_behind, _LONGEST_WAIT)

    def _hold(self, is_behind: Callable[[], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        with self._progress:
            while is_behind() and not (self._failure or self._stopped) and monotonic() < deadline:
                self._progress.wait(min(seconds, _TICK))  # Other threads seal too, unannounced.

    def _fills_window(self) -> bool:
        return self.branch.log.position - self.branch.sealed >= _WINDOW

    def _is_far_behind(self) -> bool:
        branch = self.branch
        return (
            branch.log.position - branch.sealed >= _MAX_UNSEALED_BYTES
            or branch.unsealed_changes >= _MAX_UNSEALED_CHANGES
            or (self._space.tight and branch.log.position - branch.sealed > _STEP)
        )

    def _sync(self) -> None:
        try:
            self.branch.log.sync()
        except OSError as error:
            outcome = ", so the branch is read-only" if self.branch.log.failure else ""
            if not self._stopped:
                logger.error("The log cannot be synced%s: %s", outcome, error)

    def _sync_forever(self) -> None:
        log = self.branch.log
        while not log.failure:
            self._sync_due.wait()
            if self._stream.is_on:
                owed = log.position
                self._sync_now.wait(_SYNC_SECONDS / 2)
                if log.synced >= owed and log.position > owed:
                    continue
            else:
                self._sync_now.wait(_SYNC_SECONDS)
            self._sync_due.clear()
            self._sync_now.clear()
            with self.branch.lock:
                self.watermark = log.position + 1  # The next change reports.
            self.stir()  # Those since the last report have not.
            self._sync()

    def _tend_forever(self) -> None:
        branch = self.branch
        seen, quiet_since = -1, monotonic()
        unsealed_since = None
        while not self._stopped:
            self._stirred.clear()
            now, position = monotonic(), branch.log.position
            if position != seen:
                seen, quiet_since = position, now
            worth_sealing = branch.last_mark > branch.sealed or position - branch.sealed >= _STEP
            unsealed_since = (unsealed_since or now) if worth_sealing else None
            if self._timer.is_due(now, branch.unsaved):
                self._attempt(self._autosave)
            elif self._stream.is_on and position - branch.sealed >= _WINDOW // 2:
                unsealed_since = None
                self._attempt(branch.seal)
            elif unsealed_since and (
                now - quiet_since >= _QUIET_SECONDS
                or (branch.last_mark > branch.sealed and now - unsealed_since >= _SEAL_SECONDS)
                or position - branch.sealed >= _SEAL_BYTES
                or branch.unsealed_changes >= _SEAL_CHANGES
                or self._space.tight
                or self._seal_now
            ):
                unsealed_since, self._seal_now = None, False
                self._attempt(lambda: branch.seal(background=True))
            elif unsealed_since and self._stream.is_on:
                self._stirred.wait(_TICK)
            elif unsealed_since:
                sleep(_TICK)
            else:
                if not branch.unsaved:
                    self._failure = ""  # Another thread has done what failed here.
                self._stirred.wait(self._timer.patience(now))

    def _autosave(self) -> None:
        self._barrier()
        self.branch.autosave()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._failure = ""
        except Exception as error:
            if str(error) != self._failure and not self._stopped:
                logger.error("%s", error, exc_info=not isinstance(error, Error))
            self._failure = str(error) or repr(error)
            sleep(_RETRY_SECONDS)
        with self._progress:
            self._progress.notify_all()
