"""What many tests share."""

import hashlib
import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cowfs.fuse import device
from cowfs.system import family, table

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).parents[1]
NOBODY = 65534

# Distributions open /dev/fuse to all, but containers may not, and the Python that runs these
# tests may lie in root's home. A private mount namespace mends both and alters nothing outside.
AS_NOBODY = f"""
mkdir "$0/own"; mount -t tmpfs tmpfs "$0/own"
mknod -m 666 "$0/own/fuse" c 10 229; [ ! -e /dev/fuse ] || mount --bind "$0/own/fuse" /dev/fuse
mkdir "$0/own/python" "$0/own/libraries" "$0/own/checkout"
mount --bind {sys.base_prefix} "$0/own/python"
mount --bind {sysconfig.get_path("purelib")} "$0/own/libraries"
mount --bind {CHECKOUT} "$0/own/checkout"
exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups bash -ec "$1"
"""


class User(NamedTuple):
    """How a user runs a script, and where that user finds Python and cowfs."""

    shell: tuple = ("bash", "-ec")
    python: Path = Path(sys._base_executable).resolve()
    libraries: Path = Path(sysconfig.get_path("purelib"))
    checkout: Path = CHECKOUT

    def sh(self, script, home, timeout=100, **variables):
        """Run a script at `home`, which holds the store. Its bin is on the PATH."""
        code = (self.checkout, self.checkout / "cli", self.checkout / "store", self.libraries)
        environment = {
            "PATH": f"{home}/bin:/usr/local/bin:/usr/bin:/bin",
            "PYTHON": str(self.python),
            "PYTHONPATH": ":".join(map(str, code)),
            "LD_LIBRARY_PATH": f"{self.python.parents[1]}/lib",
            "HOME": str(home),
            "COWFS_HOME": f"{home}/store",
        }
        done = subprocess.run(
            [*self.shell, script],
            cwd=home,
            env=os.environ | environment | variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done


def ordinary_user(home):
    """The current user, or in place of root `nobody`, who is given the folder `home`."""
    if os.geteuid():
        return User()
    os.chown(home, NOBODY, NOBODY)
    private = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    own, python = Path(home, "own"), User().python.relative_to(Path(sys.base_prefix).resolve())
    shell = (*private, "bash", "-ec", AS_NOBODY, home)
    return User(shell, own / "python" / python, own / "libraries", own / "checkout")


def confined_user(home):
    """An ordinary user as in a default container: with no /dev/fuse, and no working bubblewrap."""
    user = ordinary_user(home)
    hiding = ("bwrap", "--dev-bind", "/", "/", "--dev", "/dev", "--ro-bind", "/bin/false")
    return user._replace(shell=(*hiding, shutil.which("bwrap"), *user.shell))


def sh(script, cwd, check=True, timeout=90):
    """Run a bash script that stops at its first failure, with `cowfs` on its PATH."""
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=cwd,
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="surrogateescape",
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def cli(*words, cwd, status=0, input=""):
    """Run the real command. It must exit with `status`, and never with a traceback."""
    done = subprocess.run(
        [BIN / "cowfs", *map(os.fspath, words)],
        cwd=cwd,
        input=input,
        capture_output=True,
        errors="surrogateescape",
        timeout=90,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli_json(*words, cwd, status=0):
    cut = words.index("--") if "--" in words else len(words)
    return json.loads(cli(*words[:cut], "--json", *words[cut:], cwd=cwd, status=status).stdout)


def on_a_terminal(*words, cwd, **variables):
    """What the real command prints there."""
    ours, theirs = pty.openpty()
    env = os.environ | {"LINES": "24", "COLUMNS": "80"} | variables
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([BIN / "cowfs", *words], cwd=cwd, env=env, **streams):
        os.close(theirs)
        printed = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(65536):
                printed += data
    return printed.decode()


def write(folder, files):
    """Create files from a mapping of relative paths to text or bytes."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def texts(folder):
    """Every file's text by its relative path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def picture(folder, times=True):
    """All that a rollback must bring back, by path."""
    result, first_names = {}, {}
    for path in [folder, *sorted(folder.rglob("*"))]:
        found, name, content = path.lstat(), str(path.relative_to(folder)), None
        if stat.S_ISREG(found.st_mode):
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        elif stat.S_ISLNK(found.st_mode):
            content = os.readlink(path)
        names = os.listxattr(path, follow_symlinks=False)
        result[name] = (
            *(found.st_mode, found.st_uid, found.st_gid, found.st_rdev, content),
            found.st_mtime_ns if times else None,
            first_names.setdefault(found.st_ino, name),
            {key: os.getxattr(path, key, follow_symlinks=False) for key in names},
        )
    return result


def mounts_in(folder):
    return [mount.path for mount in table.mounts() if mount.path.is_relative_to(folder)]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_running(pid):
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return any(t.read_text().rpartition(") ")[2][0] not in "ZX" for t in threads)
    return False


def crash(workspace):
    """Kill a mount for good: its process, and the keeper that would replace it."""
    state = workspace._branch.mount_state()
    os.kill(state.pid, signal.SIGSTOP)  # Or it would start another keeper.
    standby = [m.pid for m in family.with_descendants([state.keeper_pid]) if "standby" in m.name]
    for pid in standby:
        os.kill(pid, signal.SIGSTOP)
    kill(*filter(None, [state.keeper_pid, state.sealer_pid]), *standby)
    kill(state.pid)


def kill(*pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def reboot(workspace):
    """What a restart of the machine leaves of a mount."""
    crash(workspace)
    device.unmount(workspace.path, dead=True)
