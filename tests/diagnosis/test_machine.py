"""`doctor`, and what it and the commands say on machines that cannot mount or confine."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import cowfs
from cowfs.diagnosis import trial_mount
from cowfs.mounting import login
from cowfs.system import bubblewrap, machine
from support import cli, cli_json, is_running, mounts_in, ordinary_user, picture, sh, write


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def finding(name):
    return next(check for check in cowfs.doctor() if check.name == name)


def stand_in(monkeypatch, folder, program, script):
    write(folder, {f"bin/{program}": f"#!/bin/sh\n{script}\n"})
    (folder / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")


def test_doctor_leaves_nothing_behind(temporary, store_path):
    found = cli_json("doctor", cwd=temporary)
    assert {"fuse", "bwrap"} <= {check["name"] for check in found["checks"] if check["ok"]}
    assert not os.listdir(temporary) and not mounts_in(temporary) and not store_path.exists()


def test_doctor_mounts_as_an_ordinary_user_and_explains_a_powerless_fusermount(scratch):
    doctor = "$PYTHON -m cowfs_cli doctor"
    said = ordinary_user(scratch).sh(f"{doctor}; setpriv --nnp {doctor} || true", scratch).stdout
    works, refused = (line for line in said.splitlines() if " fuse " in line)
    assert works.startswith("ok") and refused.startswith("warn") and "setuid" in said


def test_doctor_keeps_out_of_a_workspace_that_holds_the_temporary_folder(ws):
    before = picture(ws.path), ws.log()
    sh(f"TMPDIR={ws.path} cowfs doctor", "/")
    assert (picture(ws.path, times=False).keys(), ws.log()) == (before[0].keys(), before[1])


def test_a_trial_mount_that_hangs_is_ended(temporary, tmp_path, monkeypatch):
    never_answers = (
        "import os, pathlib, sys, time; from cowfs.fuse import device; "
        f"pathlib.Path('{tmp_path}/pid').write_text(str(os.getpid())); "
        "os.mkdir(sys.argv[1]); device.mount(pathlib.Path(sys.argv[1]), 'silent'); "
        "os.fork() or os.listdir(sys.argv[1]); time.sleep(100)"
    )
    monkeypatch.setattr(trial_mount, "_TRY", never_answers)
    monkeypatch.setattr(trial_mount, "PATIENCE", 3)
    found = finding("fuse")
    assert not found.ok and "had not answered" in found.detail and "not mounted" in found.hint
    assert not os.listdir(temporary) and not mounts_in(temporary)
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("release", "build", "named"),
    [
        ("5.4.0-200-generic", "#220-Ubuntu SMP", "5.10 or later"),
        ("4.4.0", "#1 SMP Sun Jan 10 15:06:54 PST 2016", "gVisor"),
        ("6.1.0-gvisor", "#1 SMP", "gVisor"),
    ],
)
def test_an_unfit_kernel_is_named_before_a_file_moves(project, monkeypatch, release, build, named):
    write(project, {"f": "1"})
    before, system = picture(project), os.uname_result(("Linux", "host", release, build, "x86_64"))
    monkeypatch.setattr(os, "uname", lambda: system)
    with pytest.raises(cowfs.MountFailed, match=named):
        cowfs.Workspace.mount(project)
    assert picture(project) == before
    assert not (found := finding("fuse")).ok and named in found.detail


def test_apparmors_limit_on_fusermount_is_explained(tmp_path, monkeypatch):
    refusal = Path("/srv/work"), "fusermount3: mount failed: Permission denied"
    monkeypatch.setattr(machine, "_PROFILES", tmp_path)
    assert "AppArmor" not in machine.cure_for_fusermount(*refusal)
    write(tmp_path, {"fusermount3": ""})
    assert 'umount "/srv/work/{,**/}",' in machine.cure_for_fusermount(*refusal)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("kernel.apparmor_restrict_unprivileged_userns", "1"), ("user.max_user_namespaces", "0")],
)
def test_a_limit_on_user_namespaces_is_explained(tmp_path, monkeypatch, setting, value):
    write(tmp_path, {setting.replace(".", "/"): f"{value}\n"})
    monkeypatch.setattr(machine, "_SETTINGS", tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert f"sysctl {setting}=" in machine.cure_for_namespaces()


def test_doctor_and_run_agree_on_a_bubblewrap_that_fails(plain_ws, tmp_path, monkeypatch):
    plain_ws.fork("side")
    stand_in(monkeypatch, tmp_path, "bwrap", "echo 'setting up uid map: denied' >&2; exit 1")
    found = finding("bwrap")
    assert not found.ok and not found.essential and "uid map" in found.detail
    for way in ["--branch", "side"], ["--sandbox"]:
        said = cli("run", *way, "--", "true", cwd=plain_ws.path, status=125).stderr
        assert "uid map" in said and found.hint in said


def test_a_bubblewrap_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(bubblewrap, "PATIENCE", 0.1)
    with pytest.raises(cowfs.MountFailed, match="had not done so"):
        bubblewrap.require_working(["/bin/sh", "-c", "exec sleep 60"], "the sandbox")


def test_a_confined_command_gets_its_signals_and_variables_with_busybox_as_env(tmp_path):
    walls = [shutil.which("bwrap"), *bubblewrap.WHOLE_MACHINE]
    walls += ["--ro-bind", shutil.which("busybox"), os.path.realpath("/usr/bin/env")]
    for words in ["grep", "^Sig[BI]", "/proc/self/status"], ["cat", "/proc/self/environ"]:
        direct, confined = (
            output_of(["nohup", *start]) for start in (words, bubblewrap.command(walls, words))
        )
        assert direct == confined


def test_systemd_is_told_to_wait_for_the_write_back():
    assert "\nTimeoutStopSec=infinity\n" in login.enable("id", "a mount", ["mount"]).read_text()


def output_of(words):
    variables = {"PATH": os.defpath, "PWD": "/", "odd.name": "a=b", "bytes": "\udcff"}
    done = subprocess.run(words, cwd="/", env=variables, capture_output=True, check=True)
    return done.stdout


def test_a_sandbox_starts_though_pythons_folder_is_hidden(plain_ws):
    hidden = cowfs.Sandbox(hide=[sys.base_prefix])
    assert plain_ws.run(["sh", "-c", "exit 7"], sandbox=hidden).returncode == 7
