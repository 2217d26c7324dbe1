"""Mounting over a folder, and making it plain again."""

import os
import subprocess

import pytest

import cowfs
from cowfs.fuse import device
from support import cli, cli_json, crash, eventually, is_running, picture, reboot, sh, texts, write


def test_after_a_reboot_the_folder_shows_a_note_and_mount_brings_all_back(project):
    write(project, {"f": "old"})
    ws = cowfs.Workspace.mount(project)
    write(project, {"f": "edited", "d/g": "new"})
    reboot(ws)
    (note,) = [name for name in os.listdir(project) if not name.startswith(".")]
    assert "cowfs --store" in (project / note).read_text()
    assert "is dead" in cli("checkpoint", cwd=project, status=1).stderr
    write(project, {"stray": "kept"})
    assert "stray changed in the plain folder" in cli("mount", cwd=project).stderr
    assert texts(project) == {"f": "edited", "d/g": "new"}
    (side,) = [checkpoint for checkpoint in ws.log() if checkpoint.kind == "side"]
    assert ws.cat(side, "stray") == b"kept"


@pytest.mark.parametrize("cure", ["mount", "unmount"])
def test_a_dead_mount_is_named_and_cured(ws, project, tmp_path, cure):
    write(project, {"f": "written"})
    state = ws._branch.mount_state()
    crash(ws)
    eventually(lambda: not is_running(state.helper_pid))
    assert "cowfs mount" in cli("-C", project, "rollback", cwd=tmp_path, status=1).stderr
    assert not cli_json("-C", project, "status", "--check", cwd=tmp_path, status=1)["mounted"]
    cli("doctor", cwd=tmp_path, status=1)
    cli(cure, project, cwd=tmp_path)
    assert texts(project) == {"f": "written"}
    assert ws.mounted == (cure == "mount")


def test_a_shell_beneath_the_mount_is_told_so(project):
    write(project, {"sub/f": ""})
    for folder, cure in (project, "cd ."), (project / "sub", f"cd '{project}'"):
        done = sh("cowfs mount; cowfs status; cowfs checkpoint", folder, check=False)
        assert done.returncode == 3
        assert "Run `cd .`" in done.stdout and f"Run `{cure}" in done.stderr
        cli("unmount", project, cwd="/")


def test_what_is_written_beneath_is_saved_aside_and_not_merged(project):
    write(project, {"sub/f": "old"})
    beneath = os.open(project / "sub/f", os.O_WRONLY)
    ws = cowfs.Workspace.mount(project, force=True)
    os.write(beneath, b"BENEATH")
    os.close(beneath)
    assert "sub/f changed in the plain folder" in cli("unmount", project, cwd="/").stderr
    assert texts(project) == {"sub/f": "old"}
    assert ws.cat(next(c for c in ws.log() if c.kind == "side"), "sub/f") == b"BENEATH"


def test_write_back_leaves_outside_links_and_symlink_targets_alone(project, tmp_path):
    write(tmp_path, {"cache/pkg": "shared", "outside/f": "outside"})
    os.link(tmp_path / "cache/pkg", project / "pkg")
    os.symlink(tmp_path / "outside", project / "d")
    ws = cowfs.Workspace.mount(project)
    sh("echo patched > pkg; chmod 700 pkg; rm d; mkdir d; echo inside > d/f", project)
    ws.unmount()
    assert texts(project) == {"pkg": "patched\n", "d/f": "inside\n"}
    assert texts(tmp_path / "cache") | texts(tmp_path / "outside") == {
        "pkg": "shared",
        "f": "outside",
    }
    assert (tmp_path / "cache/pkg").stat().st_mode & 0o100 == 0


def test_edits_while_unmounted_are_found_even_with_size_and_mtime_unchanged(project):
    write(project, {"f": "one", "a/x": "aaa", "b/x": "bbb"})
    sh("touch -d @1000 f a/x b/x; sleep 0.05", project)
    ws = cowfs.Workspace.init(project)
    sh("printf two > f; touch -d @1000 f; mv a c; mv b a; mv c b", project)
    assert [change.path for change in ws.diff()] == ["a/x", "b/x", "f"]
    assert ws.cat(ws.log()[0], "f") == b"two"
    ws.rollback()
    assert texts(project) == {"f": "one", "a/x": "aaa", "b/x": "bbb"}


def test_mounting_and_unmounting_changes_nothing(project):
    write(project, {"f": "1", "d/g": "2", "lmdb.py": "raise SystemExit('run from the workspace')"})
    before, inode = picture(project), (project / "d/g").stat().st_ino
    for _ in range(2):
        cli("mount", cwd=project)
        assert picture(project) == before
        cli("unmount", project, cwd="/")
    assert picture(project) == before and (project / "d/g").stat().st_ino == inode
    assert len(cowfs.Workspace.open(project).log()) == 1


def test_a_busy_unmount_names_the_process(ws, project):
    with subprocess.Popen(["sleep", "60"], cwd=project) as sleeper:
        try:
            assert f"{sleeper.pid} (sleep 60)" in cli("unmount", project, cwd="/", status=1).stderr
        finally:
            sleeper.kill()
    assert ws.mounted


@pytest.mark.parametrize("how", ["umount", "signal"])
def test_a_mount_ended_from_outside_still_writes_back(ws, project, how):
    write(project, {"f": "kept"})
    pid = ws.pid
    device.unmount(project) if how == "umount" else os.kill(pid, 15)
    eventually(lambda: not is_running(pid))
    assert texts(project) == {"f": "kept"}


def test_a_process_inside_the_folder_enters_and_leaves_the_mount(project):
    os.chdir(project)
    ws = cowfs.Workspace.mount(".")
    with open("f", "w") as file:
        file.write("inside")
    assert ws.cat(ws.checkpoint(), "f") == b"inside"
    ws.unmount()
    assert os.listdir() == ["f"]


def test_workspaces_share_chunks(tmp_path, store_path):
    data = os.urandom(2_000_000)
    for name in "one", "two":
        write(tmp_path / name, {"f": data})
        cowfs.Workspace.init(tmp_path / name)
    assert sum(pack.stat().st_size for pack in (store_path / "packs").iterdir()) < 2_100_000


def test_odd_and_long_paths_work_for_the_store_and_the_folder(tmp_path):
    folder, store = tmp_path / "a b,c:\\\udcff", tmp_path / ("s, é:" * 30)
    write(folder, {"f": "1"})
    cli("--store", store, "mount", folder, cwd="/")
    cli("checkpoint", "a", cwd=folder)  # The mount knows its store.
    write(folder, {"f": "2"})
    cli("rollback", cwd=folder)
    cli("unmount", folder, cwd="/")
    assert texts(folder) == {"f": "1"}
