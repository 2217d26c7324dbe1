"""A mount outlives its process. Deaths are planted at the worst moments."""

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import cowfs
from cowfs.mounting import launch
from support import (
    cli,
    cli_json,
    crash,
    eventually,
    is_running,
    kill,
    ordinary_user,
    sh,
    texts,
    write,
)

# A file in the folder `traps` names a function and a moment. The call that finds it removes it,
# unless it says "always", and ends the process.
TRAPS = """
import os
from cowfs.fuse import invalidate, stage
from cowfs.mount import barrier, daemon
from cowfs.system import holders
from cowfs.tree import branch, filesystem, transition

def trap(owner, name):
    real = getattr(owner, name)

    def spring(moment):
        path = f"{os.environ['TRAPS']}/{moment}-{name}"
        if os.path.exists(path):
            if open(path).read() == "always":
                os._exit(70)
            os.unlink(path)
            os.kill(os.getpid(), 9)

    def trapped(*arguments, **named):
        spring("before")
        result = real(*arguments, **named)
        spring("after")
        return result

    setattr(owner, name, trapped)

from cowfs.tree.lasting import LastingNodes
trap(filesystem.Filesystem, "_commit")
trap(filesystem.Filesystem, "link")
trap(LastingNodes, "foresee_switch")
trap(transition.Transition, "apply")
trap(invalidate, "finish")
trap(branch.LiveBranch, "folded")
trap(holders.Holders, "of")
trap(stage.Stage, "remove")
trap(branch.LiveBranch, "checkpoint")
trap(daemon.Mount, "resume")
trap(daemon.Mount, "_hand_back")
"""


@pytest.fixture
def traps(tmp_path, monkeypatch):
    write(tmp_path / "traps", {"sitecustomize.py": TRAPS})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "traps"))
    monkeypatch.setenv("TRAPS", str(tmp_path / "traps"))
    return tmp_path / "traps"


@pytest.fixture
def trapped(traps, project):
    return cowfs.Workspace.mount(project)


def state_of(ws):
    return ws._branch.mount_state()


def uncached(descriptor):
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(descriptor, 8 << 20, 0)


def test_descriptors_mappings_locks_and_working_folders_go_on(ws, project):
    write(project, {"d/open": "open", "mapped": bytes(4096)})
    os.chdir(project / "d")
    opened, first = os.open("open", os.O_RDWR), ws.pid
    fcntl.flock(opened, fcntl.LOCK_EX)
    with (project / "mapped").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:6] = b"before"
        kill(first)
        mapping[6:11] = b"after"
        os.pwrite(opened, b" still", 4)
        assert ws.cat(ws.checkpoint(), "mapped").startswith(b"beforeafter")
    assert uncached(opened) == b"open still" and os.listdir() == ["open"]
    assert sh("flock -n open true", project / "d", check=False).returncode == 1
    os.close(opened)
    status = cli_json("status", cwd=project)
    assert status["restarts"] == 1 and status["pid"] not in (None, first)
    os.chdir("/")
    ws.unmount()
    assert (project / "d/open").read_text() == "open still"


def test_deleted_but_open_files_outlast_seals_gc_and_deaths(ws, project):
    sealed, logged, later = (os.urandom(2 << 20) for _ in range(3))
    write(project, {"sealed": sealed})
    ws.status()
    write(project, {"logged": logged})
    old, young = (os.open(project / name, os.O_RDWR) for name in ("sealed", "logged"))
    sh("rm sealed logged", project)
    os.pwrite(young, later, 1000)
    for _ in range(2):
        kill(ws.pid)
        ws.checkpoint()
        ws.gc(keep_last=0)
    kill(ws.pid)
    assert uncached(old) == sealed and uncached(young) == logged[:1000] + later
    for descriptor in old, young:
        os.close(descriptor)
    ws.status()
    eventually(lambda: not list(ws.store.glob("branches/*/*.held")))


def test_a_file_that_never_had_a_name_can_still_get_one(trapped, traps, project):
    try:
        unnamed = os.open(project, os.O_TMPFILE | os.O_RDWR)
    except OSError as error:
        assert error.errno == errno.EOPNOTSUPP and os.uname().release < "6.1"
        return
    os.write(unnamed, b"written before")
    kill(trapped.pid)
    (traps / "after-_commit").touch()  # Naming it takes several records.
    os.link(f"/proc/self/fd/{unnamed}", project / "named", src_dir_fd=unnamed)
    kill(trapped.pid)
    os.write(unnamed, b", and after")
    os.close(unnamed)
    assert trapped.cat(trapped.checkpoint(), "named") == b"written before, and after"


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_request_takes_effect_once(trapped, traps, project, moment):
    write(project, {"a": "a", "b": "b", "open": "open"})
    os.chdir(project)
    opened = os.open("open", os.O_RDONLY)
    exchange = "import ctypes; assert not ctypes.CDLL(None).renameat2(-100, b'b', -100, b'c', 2)"
    calls = [
        lambda: os.mkdir("d"),
        lambda: os.close(os.open("d/new", os.O_CREAT | os.O_EXCL)),
        lambda: os.symlink("b", "symlink"),
        lambda: os.link("a", "c"),
        lambda: os.rename("a", "renamed"),
        lambda: subprocess.run([sys.executable, "-S", "-c", exchange], check=True),
        lambda: os.setxattr("b", "user.x", b"x", os.XATTR_CREATE),
        lambda: os.removexattr("b", "user.x"),
        lambda: os.chmod("b", 0o600),
        lambda: os.unlink("open"),
        lambda: os.unlink("d/new"),
        lambda: os.rmdir("d"),
    ]
    for call in calls:
        (traps / f"{moment}-_commit").touch()
        call()
    assert trapped.status().restarts == len(calls) and uncached(opened) == b"open"
    os.close(opened)
    os.chdir("/")
    trapped.unmount()
    assert texts(project) == {"renamed": "a", "b": "a", "c": "b", "symlink": "a"}


@pytest.mark.parametrize("dies", [False, True])
def test_a_rollback_names_a_holder_even_if_the_searching_companion_dies(
    trapped, traps, project, dies
):
    base, companion = trapped.checkpoint(), state_of(trapped).helper_pid
    with open(bytes(project) + b"/\xff", "wb", buffering=0) as held:
        held.write(b"new")
        if dies:
            (traps / "before-of").touch()
        outcome = trapped.rollback(base)
    assert [(one.pid, one.writes) for one in outcome.stale] == [(os.getpid(), True)]
    assert not os.listdir(project)
    state = state_of(trapped)
    assert (state.restarts, state.helper_pid != companion) == (0, dies)


@pytest.mark.parametrize(
    "moment",
    ["before-folded", "after-foresee_switch", "before-apply", "after-apply", "before-finish", None],
)
def test_a_rollback_survives_a_death_at_each_stage(trapped, traps, project, moment):
    write(project, {"changed": "old", "removed": "old"})
    base = trapped.checkpoint()
    sh("rm removed; echo new > changed; echo new > added", project)
    stale = os.open(project / "changed", os.O_RDWR)
    assert texts(project) == {"changed": "new\n", "added": "new\n"}
    assert not (project / "removed").exists()
    if moment:
        (traps / moment).touch()
    outcome = trapped.rollback(base)
    assert trapped.cat(outcome.saved, "added") == b"new\n"
    assert [process.pid for process in outcome.stale] == [os.getpid()]
    assert trapped.status().restarts == bool(moment)
    for _ in range(2):
        assert texts(project) == {"changed": "old", "removed": "old"}
        assert uncached(stale) == b"new\n"
        assert os.fstat(stale).st_ino != (project / "changed").stat().st_ino
        with pytest.raises(OSError, match="Stale"):
            os.write(stale, b"late")
        kill(trapped.pid)
    os.close(stale)
    (project / "changed").write_text("edited")
    trapped.rollback(outcome.saved)
    assert texts(project) == {"changed": "new\n", "added": "new\n"}


def test_what_is_acted_out_for_watchers_never_becomes_real(trapped, traps, project):
    (project / "was-a-file").mkdir()
    base = trapped.checkpoint()
    sh("rmdir was-a-file; mkdir gone; touch was-a-file", project)
    other = trapped.checkpoint()
    libc = ctypes.CDLL(None)
    watcher = libc.inotify_init()
    assert libc.inotify_add_watch(watcher, bytes(project), 0xFFF) > 0
    for target in base, other:
        (traps / "before-remove").touch()
        trapped.rollback(target)
        assert not (traps / "before-remove").exists()
        assert not trapped.status().changes
    os.close(watcher)
    assert sorted(os.listdir(project)) == ["gone", "was-a-file"]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_name_is_given_once(trapped, traps, moment):
    (traps / f"{moment}-checkpoint").touch()
    taken = trapped.checkpoint("once")
    assert trapped.resolve("once").id == taken.id and len(list(trapped.log())) == 2
    with pytest.raises(cowfs.Error, match="already used"):
        trapped.checkpoint("once")


def test_an_unmount_survives_a_death(trapped, traps, project):
    write(project, {"f": "kept"})
    (traps / "before-_hand_back").touch()
    trapped.unmount()
    assert not trapped.mounted and texts(project) == {"f": "kept"}


def test_a_request_that_crashes_the_process_fails_alone(trapped, traps, project):
    write(project, {"f": "kept"})
    (traps / "before-link").write_text("always")
    with pytest.raises(OSError) as failure:
        os.link(project / "f", project / "g")
    assert failure.value.errno == errno.EIO
    (traps / "before-checkpoint").write_text("always")
    with pytest.raises(cowfs.Error, match="crashed the mount process twice"):
        trapped.checkpoint()
    assert trapped.mounted and texts(project) == {"f": "kept"}


def test_a_process_that_keeps_crashing_is_given_up(trapped, traps, project, tmp_path):
    write(project, {"f": "kept"})
    (traps / "before-resume").write_text("always")
    kill(trapped.pid)
    with pytest.raises(OSError):
        (project / "g").touch()
    said = cli("-C", project, "checkpoint", cwd=tmp_path, status=1).stderr
    assert "times in a row" in said and "status 70" in " ".join(said.split())
    cowfs.Workspace.mount(project)
    assert texts(project) == {"f": "kept"}


def test_a_new_keeper_takes_the_mounts_of_a_dead_one(ws, project, tmp_path):
    fork = ws.fork("fork", tmp_path / "fork")
    for number in range(2):
        dead = state_of(ws).keeper_pid
        assert dead == state_of(fork).keeper_pid
        kill(dead)
        for one in ws, fork:
            write(one.path, {"f": str(number)})
            assert one.cat(one.checkpoint(), "f") == b"%d" % number
            eventually(lambda one=one, dead=dead: state_of(one).keeper_pid not in (None, dead))
        for one in ws, fork:
            kill(one.pid)
            write(one.path, {"g": "healed"})


def test_a_keeper_ends_with_its_last_mount(ws):
    state = state_of(ws)
    ws.unmount()
    eventually(lambda: not any(map(is_running, [state.pid, state.keeper_pid, state.helper_pid])))


def test_restart_moves_mounts_to_the_installed_code(ws, project, tmp_path, monkeypatch):
    fork = ws.fork("fork", tmp_path / "fork")
    old = state_of(ws)
    upgrade = "from cowfs.fuse import protocol\nprotocol._BLOCK_SIZE = 8192"
    write(tmp_path / "site", {"sitecustomize.py": upgrade})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    deleted = os.open(project / "deleted", os.O_CREAT | os.O_RDWR)
    os.unlink(project / "deleted")
    os.write(deleted, b"kept")
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(sh, "until test -e stop; do mkdir d; mv d e; rmdir e; done", project)
        assert "main" in cli("mount", "--restart", cwd=project).stdout
        (project / "stop").touch()
        busy.result()
    assert uncached(deleted) == b"kept"
    os.close(deleted)
    for one in ws, fork:
        write(one.path, {"new": ""})
        assert (one.path / "new").stat().st_blksize == 8192 and one.status().restarts == 1
    eventually(lambda: not is_running(old.keeper_pid))


def test_a_restart_that_another_overtakes_moves_the_mount_once(ws, tmp_path, monkeypatch):
    fork, greet = ws.fork("fork", tmp_path / "fork"), launch.greet

    def overtaken(keeper):
        monkeypatch.setattr(launch, "greet", greet)
        pid = greet(keeper)
        fork.restart()
        return pid

    monkeypatch.setattr(launch, "greet", overtaken)
    assert "main" in ws.restart()
    assert ws.status().restarts == 1


def test_restart_leaves_the_mount_alone_if_the_installed_code_is_broken(ws, tmp_path, monkeypatch):
    pid = ws.pid
    write(tmp_path / "site", {"lmdb.py": "raise ImportError"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with pytest.raises(cowfs.MountFailed, match="does not start"):
        ws.restart()
    assert ws.pid == pid


def test_a_stopped_process_is_named(ws, project, tmp_path):
    write(project, {"f": "changed"})
    pid = ws.pid
    os.kill(pid, signal.SIGSTOP)
    with ExitStack() as ending, ThreadPoolExecutor() as pool:
        ending.callback(kill, pid)  # Or a failure would hang the clean-up.
        commands = ["status"], ["checkpoint"], ["unmount"], ["rollback"]
        runs = [pool.submit(cli, "-C", project, *c, cwd=tmp_path, status=1) for c in commands]
        with pytest.raises(cowfs.Busy, match=f"{pid}.*stopped"):
            ws.checkpoint()
        assert all(f"Process {pid}" in run.result().stderr for run in runs)
    assert texts(project) == {"f": "changed"}


@pytest.mark.parametrize("role", ["helper_pid", "keeper_pid"])
def test_a_stopped_helper_holds_nothing_up(ws, project, role):
    pid = getattr(state_of(ws), role)
    os.kill(pid, signal.SIGSTOP)
    write(project, {"large": (data := os.urandom(2 << 20))})
    assert ws.cat(ws.checkpoint(), "large") == data
    ws.unmount()
    assert (project / "large").read_bytes() == data
    kill(pid)


def test_run_brings_a_dead_mount_back(ws, project, tmp_path):
    write(project, {"f": "kept"})
    crash(ws)
    assert cli("-C", project, "run", "--", "cat", "f", cwd=tmp_path).stdout == "kept"


def test_a_run_on_a_fork_brings_back_the_dead_mount_at_its_path(ws, project):
    write(project, {"f": "kept"})
    fork = ws.fork("try")
    write(project, {"later": ""})  # The kernel now has to ask about the top folder.
    crash(ws)
    assert fork.run(["cat", "f"], capture=True).stdout == b"kept"
    assert ws.mounted and (project / "later").exists()


def test_an_ordinary_users_mounts_heal_and_restart(scratch):
    script = """import os, pathlib, cowfs
from cowfs.system import family
ws = cowfs.Workspace.mount("project")
for one in ws, ws.fork("try", "try"):
    os.kill(pid := one.pid, 9)
    while family.find(pid):  # A call that meets it dying may fail, under User-mode Linux.
        pass
    (one.path / "f").write_text("healed")
assert sorted(ws.restart()) == ["main", "try"] and ws.status().restarts == 2
assert pathlib.Path("try/f").read_text() == "healed"
ws.on("try").unmount()
ws.unmount()
"""
    write(scratch, {"script.py": script})
    ordinary_user(scratch).sh("mkdir project; $PYTHON script.py", scratch)
    assert texts(scratch / "project") == {"f": "healed"}
