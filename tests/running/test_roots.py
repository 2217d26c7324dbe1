"""`run --root` and sessions, on a root made of busybox."""

import asyncio
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from stat import S_IFCHR

import pytest

import cowfs
from cowfs import aio
from cowfs.running import walls
from roots import busybox_root, own_sandboxes, running
from support import BIN, cli, eventually, mounts_in, ordinary_user, write

needs_root = pytest.mark.skipif(os.geteuid(), reason="only root has other users")


@pytest.fixture
def env(project, tmp_path):
    return cowfs.Workspace.init(project, image=busybox_root(tmp_path / "root"))


@pytest.fixture
def session(env):
    with env.fork() as fork, fork.session() as opened:
        yield opened
    assert not own_sandboxes() and not mounts_in(env.store)


def said(ws, script, **options):
    done = ws.run(["sh", "-ec", script], root=True, capture=True, **options)
    assert done.ok, done.stderr
    return done.stdout.decode()


def test_the_workspace_is_all_that_a_command_sees(env, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "x")
    script = f"""test ! -e {env.store}; test ! -e {tmp_path}; test -z "$HOST_SECRET$(ls /tmp)"
        test ! -e /proc/1/root/bin; ! mount -t tmpfs none /app 2>/dev/null || exit 1
        grep -q ' /proc/sys proc ro' /proc/self/mounts; test -c /dev/null; echo x >/tmp/private
        echo $$ $(id -u) $(ls /proc/self/fd); cat /etc/resolv.conf"""
    assert said(env, script) == "2 0 0 1 2 3\n" + Path("/etc/resolv.conf").read_text()
    assert env.diff("image") == [] and not own_sandboxes()


def test_a_rollback_takes_back_the_whole_system_and_a_fork_is_apart(env):
    fork = env.fork("f")
    said(fork, "echo changed >/app/data; echo '10.0.0.1 db' >>/etc/hosts; sleep 7002 &")
    assert not running("sleep\x007002") and said(env, "cat /app/data") == "one\n"
    assert [change.path for change in fork.diff("image")] == ["app/data", "etc/hosts"]
    done = fork.run(["rm", "-r", "/lib", "/app"], root=True, test="cat /app/data", capture=True)
    assert done.rolled_back and said(fork, "cat /app/data") == "changed\n"
    assert not mounts_in(env.store)


def test_allowed_paths_and_the_network(env, tmp_path):
    write(tmp_path, {"shared/in": "hello"})
    allowing = cowfs.Sandbox(allow=[tmp_path / "shared"])
    said(env, f"cp {tmp_path}/shared/in {tmp_path}/shared/out", sandbox=allowing)
    assert (tmp_path / "shared/out").read_text() == "hello"
    with pytest.raises(cowfs.Refused, match="overlaps the store"):
        said(env, "true", sandbox=cowfs.Sandbox(allow=[env.store]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = f"{server.getsockname()[1]:04X}"
        assert port in said(env, "cat /proc/net/tcp")
        words = "run", "--root", "--no-network", "--", "cat", "/proc/net/tcp"
        assert port not in cli(*words, cwd=env.path).stdout


def test_symlinks_at_mount_points_stay_inside(project, tmp_path):
    write(busybox_root(project).parent, {"host/resolv.conf": "the host's"})
    (project / "etc/resolv.conf").symlink_to(tmp_path / "host/resolv.conf")
    (project / "scratch").mkdir()
    (project / "tmp").symlink_to("/../scratch")
    said(cowfs.Workspace.init(project), "echo mine >/etc/resolv.conf; touch /tmp/a /scratch/b")
    assert (tmp_path / "host/resolv.conf").read_text() == "the host's"
    assert not os.listdir(project / "scratch")


def test_the_command_line_passes_on_streams_status_and_signals(env):
    run = "run", "--root", "--cwd", "/app", "--env", "A=b", "--"
    done = cli(
        *run, "sh", "-c", "cat - data; echo $A; exit 7", cwd=env.path, input="in\n", status=7
    )
    assert done.stdout == "in\none\nb\n"
    assert "cannot run 'nothing'" in cli(*run, "nothing", cwd=env.path, status=127).stderr
    script = "trap 'echo bye >/said; exit 3' TERM; echo up; sleep 7003 & wait"
    words = [BIN / "cowfs", *run, "sh", "-c", script]
    with subprocess.Popen(words, cwd=env.path, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"up\n"
        process.terminate()
    assert process.returncode == 3 and env.cat("@", "said") == b"bye\n"


def test_a_root_that_cannot_be_entered_leaves_nothing_behind(plain_ws):
    with plain_ws.fork() as fork:
        fork.write("proc", "not a folder")
        for attempt in lambda: fork.session(root=True), lambda: fork.run(["true"], root=True):
            with pytest.raises(cowfs.MountFailed, match="a root: /proc: File exists"):
                attempt()
            assert not own_sandboxes() and not mounts_in(plain_ws.store)


def test_a_project_is_not_taken_for_a_system(plain_ws, project):
    done = cli("run", "--root", "--", "true", cwd=project, status=125)
    assert "does not look like a system" in done.stderr and not os.listdir(project)


@needs_root
def test_an_images_devices_are_dead_and_the_sandboxs_own_work(project):
    os.mknod(busybox_root(project) / "node", S_IFCHR | 0o666, os.makedev(1, 5))
    script = "head -c1 /node 2>&1 || head -c3 /dev/zero | wc -c; exec 3<>/dev/ptmx; ls /dev/pts"
    lines = said(cowfs.Workspace.init(project), script).splitlines()
    assert "Permission denied" in lines[0] and lines[1:] == ["3", "0", "ptmx"]


def test_a_python_whose_libraries_lie_elsewhere_still_starts(env, monkeypatch):
    monkeypatch.setattr(walls, "_LIBRARIES", ())
    assert said(env, "echo up") == "up\n"


def test_without_namespaces_the_error_is_clear_and_nothing_is_left(env, tmp_path, monkeypatch):
    denial = f'echo 0 >/proc/sys/user/max_mnt_namespaces; exec {shutil.which("bwrap")} "$@"'
    write(tmp_path, {"bin/bwrap": f"#!/bin/sh\nexec unshare -r sh -c '{denial}' sh \"$@\"\n"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    with env.fork() as fork:
        for attempt in fork.session, lambda: fork.run(["true"], root=True):
            with pytest.raises(
                cowfs.MountFailed, match=r"cannot make the sandbox.*namespace"
            ) as it:
                attempt()
            assert it.value.hint and not own_sandboxes() and not mounts_in(env.store)


def test_a_session_keeps_its_tmp_and_its_servers(session):
    assert session.exec("echo kept >/tmp/a; cat", input="in").stdout == b"in"
    session.exec("(while echo chatter; do echo >>/tmp/beats; sleep 0.05; done) &")
    eventually(lambda: len(session.read("/tmp/beats")) > 20)
    done = session.exec("cat /tmp/a; sleep 7004 & sleep 7004", timeout=2)
    assert (done.returncode, done.timed_out, done.stdout) == (124, True, b"kept\n")
    eventually(lambda: not running("sleep\x007004"))
    beats = len(session.read("/tmp/beats"))
    eventually(lambda: len(session.read("/tmp/beats")) > beats)
    assert session.exec("kill -9 -1; kill -9 $$").returncode == 137
    assert session.exec(["yes"], timeout=1, max_output=4).stdout == b"y\ny\n"
    assert session.exec(["echo", *["x" * 100_000] * 10]).stdout.count(b"x") == 1_000_000
    assert [session.exec([path]).returncode for path in ("nothing", "/app/data")] == [127, 126]


def test_commands_run_side_by_side(session):
    with ThreadPoolExecutor(8) as pool:
        waiting = pool.submit(session.exec, "until test -e /tmp/go; do sleep 0.05; done")
        outputs = pool.map(lambda n: session.exec(["cat"], input=str(n)).stdout, range(40))
        assert [*map(int, outputs)] == [*range(40)] and not waiting.done()
        session.write("/tmp/go", "")
        assert waiting.result().ok


@needs_root
def test_users_and_files(session):
    done = session.exec("echo $(id -u) $(id -G) $HOME >/dev/stdout", user="bob")
    assert done.stdout == b"1000 1000 50 /home/bob\n"
    assert session.exec("id -u; id -G", user="7:staff").stdout == b"7\n50\n"
    session.write("new/tool", "#!/bin/sh\necho hi", mode=0o700)
    assert session.exec(["/new/tool"]).stdout == b"hi\n"
    for code, attempt in {
        errno.EACCES: lambda: session.read("/new/tool", user="bob"),
        errno.EFBIG: lambda: session.read("/new/tool", limit=5),
        errno.ENOENT: lambda: session.read("/missing"),
        errno.EISDIR: lambda: session.write("/new", ""),
        errno.EINVAL: lambda: session.read("/dev/zero"),
    }.items():
        with pytest.raises(cowfs.Error) as caught:
            attempt()
        assert caught.value.__cause__.errno == code
    for options in {"user": "nobody-here"}, {"cwd": "/missing"}:
        with pytest.raises(cowfs.Invalid, match=next(iter(options.values()))):
            session.exec("true", **options)


def test_a_rollback_by_anyone_ends_the_processes_and_the_session_goes_on(env):
    with env.session(cwd="/app") as session:
        session.exec("trap '' TERM; echo two >data; sleep 7005 >/dev/null 2>&1 &")
        eventually(lambda: running("sleep\x007005"))
        assert [p.command for p in env.rollback("image", dry_run=True).stopped] == ["sleep 7005"]
        assert running("sleep\x007005")
        done = cli("rollback", "image", cwd=env.path)
        assert "sleep 7005" in done.stdout + done.stderr
        assert not running("sleep\x007005") and session.exec("cat data").stdout == b"one\n"
    with pytest.raises(cowfs.Error, match="closed"):
        session.exec("true")


def test_a_rollback_mends_what_no_checkpoint_holds(env):
    look = "cat /etc/resolv.conf /app/data >/dev/stdout; ls /dev; stat -c%a /dev/shm"
    with env.session() as session:
        session.write("/tmp/a", "kept")
        before = session.exec(look)
        session.exec("echo broken >/etc/resolv.conf")
        assert session.read("/etc/resolv.conf") == b"broken\n"
        session.exec("rm -rf /dev /app /etc /bin; echo >/dev/stdout")
        env.rollback("image")
        after = session.exec(look)
        assert before.ok and (after.stdout, after.stderr) == (before.stdout, b"")
        assert session.read("/tmp/a") == b"kept"


def test_a_bad_mode_or_limit_is_refused_before_anything_is_done(session):
    for attempt in (
        lambda: session.write("/app/data", "two", mode="755"),
        lambda: session.write("/app/data", "two", mode=-1),
        lambda: session.read("/app/data", limit="1"),
    ):
        with pytest.raises(cowfs.Invalid):
            attempt()
    assert session.read("/app/data") == b"one\n"


def test_a_session_outlives_the_loss_of_its_mount_points_or_its_warden(project):
    cowfs.Workspace.init(busybox_root(project))
    with cowfs.Workspace.open(project).fork() as fork:
        session = fork.session()
        fork.rollback()  # To before there was a /proc.
        assert session.exec("ls /proc/self/cwd/app").stdout == b"data\n"
        (note,) = fork.store.glob("branches/*/warden-*")
        os.kill(warden := int(note.name.split("-")[1]), signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{warden}"))
        assert session.exec("true").ok
    assert session.closed and not own_sandboxes() and not mounts_in(fork.store)


def test_a_session_ends_with_its_program(env):
    code = """import cowfs, os
session = cowfs.Workspace.open().session()
session.exec("sleep 7006 &")
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-Pc", code], cwd=env.path).returncode == -9
    eventually(lambda: not running("sleep\x007006"))


def test_a_project_folders_session_is_the_usual_sandbox(plain_ws, project):
    with plain_ws.fork() as fork, fork.session() as session:
        done = session.exec(f"pwd; git --version >made; test ! -e {plain_ws.store}/format")
        assert done.ok and done.stdout == bytes(project) + b"\n"
        assert fork.read("made").startswith(b"git") and not os.listdir(project)
        with plain_ws.fork() as other:  # Its sandbox has a copy of the first fork's mount.
            later = other.session()
            session.close()
            plain_ws.delete_branch(fork)
            assert later.exec("grep ' /proc/sys proc ro' /proc/self/mounts").ok


def test_cancelling_an_exec_ends_its_command_and_no_more(env):
    async def main():
        async with await aio.Workspace(env).session() as session:
            task = asyncio.create_task(session.exec("sleep 7007"))
            await asyncio.to_thread(eventually, lambda: running("sleep\x007007"))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await session.write("/tmp/a", "on")
            assert (await session.exec("cat /tmp/a")).stdout == b"on"
            eventually(lambda: not running("sleep\x007007"))

    asyncio.run(main())


AS_A_USER = """
import cowfs, pathlib, pytest, tarfile
ws = cowfs.Workspace.init("env", image="root")
with ws.fork() as fork, fork.session(sandbox=cowfs.Sandbox(network=False)) as session:
    done = session.exec("id -u; touch /etc/new; chown bob /etc/new; stat -c%u /etc/new")
    assert (done.stdout, done.stderr) == (b"0\\n0\\n", b""), done
    with pytest.raises(cowfs.Refused, match="only root"):
        session.exec("true", user="bob")
    session.exec("sleep 600 &")
    fork.export(fork.checkpoint(), "out.oci")
    assert fork.rollback("image").stopped and not session.exec("ls /etc/new").ok
layer = max(pathlib.Path("out.oci/blobs/sha256").iterdir(), key=lambda p: p.stat().st_size)
assert tarfile.open(layer).getmember("etc/new").uid == 0
assert ws.run(["touch", "/made"], root=True).ok and (ws.path / "made").exists()
ws.unmount()
"""


def test_an_ordinary_user_is_root_inside(scratch):
    busybox_root(scratch / "root")
    ordinary_user(scratch).sh('"$PYTHON" -Pc "$CODE"', scratch, CODE=AS_A_USER)
