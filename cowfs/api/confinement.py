"""Show a fork at the workspace's own path, to one command.

Virtualenvs and build folders hold absolute paths, so a fork that ran anywhere else would use
its parent's code.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cowfs.api.session import Session
from cowfs.errors import MountFailed, NotFound
from cowfs.rows import MAIN
from cowfs.text import printable, quoted

_WHOLE_MACHINE = ("--dev-bind", "/", "/")
_STOPPING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)


def confine(workspace: Session, words: Sequence[str], cwd: Path) -> tuple[list[str], Path]:
    """What to start, and where, so that `words` run in `cwd`. The branch must be mounted."""
    top, home = workspace.path, workspace._folder
    if workspace.branch == MAIN or top == home:
        return list(words), cwd
    if not os.path.lexists(home):
        raise NotFound(
            f"The workspace's folder {quoted(home)} is gone.",
            hint="Create it again: a fork runs at that path.",
        )
    inside = home / os.fsdecode(workspace._relative(cwd))
    # These are for the command. If bubblewrap died of one too, it would kill the command at once.
    heeded = ",".join(s.name for s in _STOPPING if signal.getsignal(s) != signal.SIG_IGN)
    outer = ["/usr/bin/env", f"--ignore-signal={heeded}", _bubblewrap()]
    mounts = [*_WHOLE_MACHINE, "--bind", str(top), str(home), "--chdir", str(inside)]
    inner = ["/usr/bin/env", f"--default-signal={heeded}", "--"]
    if "=" in words[0]:  # env would take it for a variable.
        inner += ["/bin/sh", "-c", 'exec "$@"', "sh"]
    return [*outer, "--die-with-parent", *mounts, "--", *inner, *words], Path("/")


def _bubblewrap() -> str:
    if not (program := shutil.which("bwrap")):
        raise MountFailed(
            "bubblewrap is missing, and a command cannot run in a fork without it.",
            hint="Install it, as with `sudo apt install bubblewrap`.",
        )
    _require_working(program)
    return program


@cache
def _require_working(program: str) -> None:
    """Or bubblewrap's own failure would pass for the command's."""
    trial = subprocess.run(
        [program, *_WHOLE_MACHINE, "/bin/true"],
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if trial.returncode:
        raise MountFailed(
            f"bubblewrap cannot make a mount namespace: {printable(trial.stderr.strip())}",
            hint="Allow unprivileged user namespaces; in Docker, pass `--cap-add SYS_ADMIN`.",
        )
