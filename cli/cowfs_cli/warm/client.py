"""The caller's side. It lends its streams, and starts whatever program the command needs."""

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`.
import _socket
import os
import sys

from cowfs.quick import Watched, connect, find, is_below, is_on_a_mount
from cowfs.system.terminal import in_foreground
from cowfs_cli.warm.line import name_for, receive, send, standing_of

COMMANDS = "log", "status", "diff", "show", "rollback", "run"
_FROM_KEYBOARD = _signal.SIGINT, _signal.SIGQUIT
_STOPPING = *_FROM_KEYBOARD, _signal.SIGTERM, _signal.SIGHUP
_PATIENCE = 1
_IS_LINUX = sys.platform == "linux"


def attempt(words: list[str]) -> None:
    """End the process, or return, having done nothing, if it must run the command itself."""
    folder, rest = (words[1], words[2:]) if words[:1] == ["-C"] and words[1:] else (".", words)
    if not (_is_simple(rest) and sys.stdin and sys.stdout and sys.stderr and _IS_LINUX):
        return
    if rest[1:3] == ["--", ""]:  # posix_spawn refuses an empty name.
        return
    try:
        found, standing = find(folder), standing_of(os.getpid())
        if isinstance(found, Watched):
            found.connect().close()
        if not (found and standing) or _holds_file_in(found.path):
            return
    except Exception:  # The full command explains it.
        return
    line = _socket.socket(_socket.AF_UNIX)
    try:
        worker = _greeted(line, f"{found.store}/warm/{name_for(standing)}")
    except OSError:
        line.close()
        _start_server(found.store, found.path, found.socket)
        return
    _Attendant(line, worker).see_through(words)
    line.close()


def _start_server(store: str, top: str, control: str) -> None:
    """For the next command. It gets none of this one's secrets."""
    env = {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LC_", "LANG", "HOME"))}
    try:
        # Code that is loaded from a mount would keep it from being unmounted.
        if any(is_on_a_mount(os.path.realpath(code)) for code in (sys.prefix, __file__)):
            return
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", "cowfs_cli.warm", store, top, control],
            env,
            file_actions=[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)],
            setsid=True,
            setsigmask=(),
            setsigdef=(*_STOPPING, _signal.SIGIO),
        )
    except OSError:
        return


def _is_simple(words: list[str]) -> bool:
    """`--stop` spares the caller's own family, and the options of `run` need the command's."""
    if words[:1] == ["run"]:
        return words[1:2] == ["--"]
    return bool(words) and words[0] in COMMANDS and "--stop" not in words


def _holds_file_in(top: str) -> bool:
    """As after `cowfs rollback >out`. A rollback would take this process for a stranger."""
    for fd in os.listdir("/proc/self/fd"):
        try:
            if is_below(os.readlink(f"/proc/self/fd/{fd}"), top):
                return True
        except FileNotFoundError:  # The listing's own.
            continue
    return False


def _greeted(line: _socket.socket, socket: str) -> int:
    """The id of the process that is ready. Until then it gets nothing, so we can still give up."""
    line.settimeout(_PATIENCE)
    connect(line, socket)
    worker: int = receive(line)[0]
    line.settimeout(None)
    return worker


class _Attendant:
    def __init__(self, line: _socket.socket, worker: int) -> None:
        self._line, self._worker = line, worker
        self._child = self._passed_on = 0

    def see_through(self, words: list[str]) -> None:
        """It returns only if the worker declines."""
        handlers = {number: _signal.getsignal(number) for number in _STOPPING}
        for number, handler in handlers.items():
            if handler != _signal.SIG_IGN:  # As under nohup.
                _signal.signal(number, self._pass_on)
        try:
            self._hand_over(words)
            while (request := receive(self._line))[0] not in ("exit", "decline"):
                if request[0] == "start":
                    self._start(*request[1:])
                else:
                    self._page(*request[1:])
            if request[0] == "exit":
                os._exit(request[1])
        except OSError:
            if self._passed_on:
                _signal.signal(self._passed_on, _signal.SIG_DFL)
                _signal.raise_signal(self._passed_on)
            os.write(2, b"error: The process that ran this command was killed.\n")
            os.write(2, b"hint: `cowfs status` shows where the workspace stands.\n")
            os._exit(125 if self._child else 1)
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if self._passed_on:
            _signal.raise_signal(self._passed_on)

    def _hand_over(self, words: list[str]) -> None:
        lifeline, _ = os.pipe()  # The worker dies when the other end closes.
        lent = 0, 1, 2, os.open("/proc/self/cwd", os.O_PATH), lifeline
        rights = _socket.SCM_RIGHTS, b"".join(fd.to_bytes(4, sys.byteorder) for fd in lent)
        self._line.sendmsg([b"."], [(_socket.SOL_SOCKET, *rights)], _socket.MSG_NOSIGNAL)
        os.close(lent[3])
        codecs = [(one.encoding, one.errors) for one in (sys.stdin, sys.stdout, sys.stderr)]
        send(self._line, [sys.argv[0], *words], dict(os.environ), codecs)

    def _start(self, words: list[str], folder: str, env: dict[str, str]) -> None:
        """As our own child, it has our terminal, process group and descriptors."""
        try:
            os.chdir(folder)
            ignored_by_python = _signal.SIGPIPE, _signal.SIGXFSZ
            self._child = os.posix_spawnp(words[0], words, env, setsigdef=ignored_by_python)
        except OSError as error:
            return send(self._line, -(error.errno or 1))
        send(self._line, self._child)
        status = os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1])
        self._child = -1
        return send(self._line, status)

    def _page(self, text: str) -> None:
        from cowfs_cli.pager import page

        _signal.signal(_signal.SIGINT, _signal.SIG_IGN)  # It is meant for the pager.
        page(text)

    def _pass_on(self, number: int, _: object) -> None:
        if number in _FROM_KEYBOARD and self._child > 0 and in_foreground():
            return  # The terminal has sent it to the command, which may live on.
        self._passed_on = number
        try:
            os.kill(self._worker, number)
        except ProcessLookupError:
            return
