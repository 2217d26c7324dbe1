"""Forks and checkpoints as programs see them."""

import codecs
import errno
import json
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cowfs
from cowfs.fuse import device
from support import BIN, cli, cli_json, crash, eventually, sh, texts, write


def test_a_fork_is_isolated_and_a_conflict_changes_nothing(ws, project, tmp_path):
    write(project, {"f": "base\n", "h": "h"})
    folder = tmp_path / "fork"
    assert cli_json("fork", "b", folder, cwd=project)["path"] == str(folder)
    sh("echo parent >f; echo g >g; rm h", project)
    assert texts(folder) == {"f": "base\n", "h": "h"}
    write(folder, {"f": "fork\n", "k": "k"})
    heads = ws.head, ws.on("b").head

    assert "f: the same lines" in cli("merge", "b", cwd=project, status=4).stderr
    assert texts(project) == {"f": "parent\n", "g": "g\n"}
    assert (ws.head, ws.on("b").head) == heads

    assert "1 conflict" in cli("merge", "b", "--markers", cwd=project).stdout
    marked = "<<<<<<< main\nparent\n=======\nfork\n>>>>>>> b\n"
    assert texts(project) == {"f": marked, "g": "g\n", "k": "k"}
    assert texts(folder) == {"f": "fork\n", "h": "h", "k": "k"}


def test_equal_bytes_in_other_chunks_count_as_a_rename(ws, project, tmp_path):
    noise = random.Random(0).randbytes
    with (project / "db").open("wb") as file:
        file.seek(100_000)
        file.write(noise(300_000))
    fork = ws.fork("b", tmp_path / "fork")
    (fork.path / "db").write_bytes(b"\0edited")
    (project / "another").write_bytes(noise(400_000))
    (project / "moved").write_bytes((project / "db").read_bytes())
    (project / "db").unlink()

    ws.merge(fork)
    assert sorted(os.listdir(project)) == ["another", "moved"]
    assert (project / "moved").read_bytes() == b"\0edited"


@pytest.mark.parametrize("mounted", [True, False])
def test_a_fork_runs_its_own_code_in_the_workspaces_virtualenv(project, tmp_path, mounted):
    write(project, {"src/app.py": "print('parent')"})
    sh(f"'{sys.executable}' -m venv --without-pip .venv", project)
    packages = next(project.glob(".venv/lib/*/site-packages"))
    (packages / "editable.pth").write_text(str(project / "src"))
    ws = cowfs.Workspace.mount(project) if mounted else cowfs.Workspace.init(project)
    fork = ws.fork("b", tmp_path / "fork" if mounted else None)

    script = f"""echo "print('fork')" >app.py; touch {packages}/installed.py
        {project}/.venv/bin/python -P -c 'import app, installed'; pwd"""
    done = cli("run", "--branch", "b", "--", "sh", "-ec", script, cwd=project / "src")
    assert done.stdout == f"fork\n{project}/src\n"
    assert (project / "src/app.py").read_text() == "print('parent')"
    assert not (packages / "installed.py").exists()
    assert (ws.mounted, fork.mounted) == (mounted, mounted)


def test_commands_inside_address_the_fork_and_cannot_mistake_it_for_main(plain_ws, project):
    fork = plain_ws.fork("b")
    script = f"touch new; {BIN}/cowfs status --json; {BIN}/cowfs merge main"
    result = fork.run(["sh", "-c", script], capture=True)
    assert json.loads(result.stdout)["branch"] == "b"
    assert result.returncode == 3
    assert b"hides the files of main" in result.stderr
    assert plain_ws.diff() == []
    assert fork.run(["no-such-program"], capture=True).returncode == 127


def test_rivals_run_at_the_same_time_and_at_the_same_path(ws, project, tmp_path):
    attempts = [ws.fork(f"try-{n}", group="fix") for n in range(3)]
    script = f"""echo $0 >{project}/answer; touch {tmp_path}/$0.ready
        until [ $(ls {tmp_path}/*.ready | wc -l) = 3 ]; do sleep 0.05; done; cat answer"""

    def attempt(fork):
        return fork.run(["timeout", "60", "sh", "-c", script, fork.branch], capture=True).stdout

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(attempt, attempts)) == [b"try-0\n", b"try-1\n", b"try-2\n"]
    ws.pick(attempts[1])
    assert texts(project) == {"answer": "try-1\n"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_command_in_a_fork_can_clean_up_after_a_signal(plain_ws, project, number):
    plain_ws.fork("b")
    script = f"""trap 'sleep 0.2; echo tidy >f; exit 7' {number:d}; echo ready
        for tick in $(seq 600); do sleep 0.05; done"""
    words = [BIN / "cowfs", "run", "--branch", "b", "--", "sh", "-c", script]
    with subprocess.Popen(
        words, cwd=project, stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        run.stdout.readline()
        run.send_signal(number)
    assert cli("cat", "b", "f", cwd=project).stdout == "tidy\n"
    assert run.returncode == 7


def test_forks_that_each_ran_git_status_and_pytest_merge_cleanly(project):
    test = "import a, b\ndef test(): assert a.x + b.x"
    write(project, {"a.py": "x = 1\n", "b.py": "x = 1\n", "test_it.py": test})
    sh("git init -q; git add .; git commit -qm one", project)
    ws = cowfs.Workspace.mount(project)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}
    for name in "ab":
        script = f"echo 'x = 2' >{name}.py; git status; '{sys.executable}' -m pytest -q"
        fork = ws.fork(name)
        result = fork.run(["sh", "-ec", script], env=env, capture=True)
        assert result.ok, result.stdout
        assert ".git/index" in [change.path for change in fork.diff(result.before)]
    assert [ws.merge(name).conflicts for name in "ab"] == [[], []]
    script = f"git fsck; git diff --name-only; '{sys.executable}' -c 'import a,b; print(a.x+b.x)'"
    assert sh(script, project).stdout == "a.py\nb.py\n4\n"


def test_a_crashed_fork_reopens_with_every_write(plain_ws, project, tmp_path):
    fork = plain_ws.fork("b", tmp_path / "fork")
    write(tmp_path / "fork", {"work": "never synced"})
    crash(fork)
    cli("mount", "--branch", "b", cwd=project)
    assert texts(tmp_path / "fork") == {"work": "never synced"}
    crash(fork)
    device.unmount(tmp_path / "fork", dead=True)  # As a reboot would.
    assert cowfs.Workspace.mount(tmp_path / "fork").branch == "b"
    with pytest.raises(cowfs.Refused, match="already mounted"):
        plain_ws.mount_branch("b", tmp_path / "elsewhere")
    fork.unmount()
    assert os.listdir(tmp_path / "fork") == []
    plain_ws.mount_branch("b", tmp_path / "elsewhere")
    assert texts(tmp_path / "elsewhere") == {"work": "never synced"}


def test_pick_waits_for_a_busy_rival_and_keeps_its_unsaved_files(plain_ws, project, tmp_path):
    for name in "ab":
        plain_ws.fork(name, tmp_path / name, group="fix")
        write(tmp_path / name, {"answer": name})
    with open(tmp_path / "b/answer"), pytest.raises(cowfs.Busy):
        plain_ws.pick("a")
    assert texts(project) == {}
    assert "b.closed" in cli("pick", "a", cwd=project).stdout
    assert texts(project) == {"answer": "a"}
    assert not os.path.ismount(tmp_path / "b")
    assert cli("cat", "b.closed", "answer", cwd=project).stdout == "b"


def test_a_checkpoint_is_browsed_read_only(plain_ws, project, tmp_path):
    write(project, {"f": "then"})
    plain_ws.checkpoint("old")
    write(project, {"f": "now"})
    cli("-C", project, "mount", "--at", "old", tmp_path / "view", cwd=tmp_path)
    assert texts(tmp_path / "view") == {"f": "then"}
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        (tmp_path / "view/f").write_text("x")
    view = cowfs.Workspace.open(tmp_path / "view")
    for change in lambda: view.checkpoint("x"), lambda: view.rollback("@~1"):
        with pytest.raises(cowfs.Refused, match="read-only"):
            change()
    crash(view)
    plain_ws.mount_at("old", tmp_path / "view").unmount()
    assert [info.name for info in plain_ws.branches()] == ["main"]


def test_the_login_unit_mounts_a_folder_of_any_name(tmp_path):
    folder = tmp_path / 'é "50%" $HOME ;\n\\'
    write(folder, {"f": "kept"})
    unit = cli_json("mount", "--at-login", folder, cwd=tmp_path)["unit"]
    (link,) = (tmp_path / "home/.config/systemd/user/default.target.wants").iterdir()
    assert os.readlink(link) == unit
    ws = cowfs.Workspace.open(folder)
    ws.unmount()

    line = re.search("^ExecStart=(.*)$", link.read_text(), re.MULTILINE)[1]
    assert not re.search("[%$]", line.replace("%%", "").replace("$$", ""))
    quoted = re.findall('"([^"]*)"', line.replace("%%", "%").replace("$$", "$"))
    words = [codecs.escape_decode(word)[0] for word in quoted]
    with subprocess.Popen(words, cwd="/", env={"HOME": os.environ["HOME"]}) as service:
        try:
            eventually(lambda: ws.pid == service.pid)
            write(folder, {"g": "new"})
        finally:
            service.send_signal(signal.SIGTERM)
    assert (service.returncode, texts(folder)) == (0, {"f": "kept", "g": "new"})
