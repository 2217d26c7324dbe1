"""What inotify misses, and what never holds still, must not make a wrong checkpoint."""

import mmap
import os
import subprocess
import sys
import time

import pytest

import cowfs
from cowfs.plain import files, intake, quiet
from cowfs.plain.reading import Reader
from cowfs.system import inotify
from cowfs.system.silent import SilentWriters
from cowfs.tree.editor import empty_tree
from cowfs.tree.inode import cookie
from cowfs.watcher.lookout import InotifyLookout
from plain.test_live_writers import MAPPING, inserting, rows_in, running
from support import cli, sh, write
from watcher.watched import described, flood, saved, scanned_afresh, stopped


@pytest.fixture
def reading(plain_ws, project):
    """A lookout in this process, and a function that scans with it and checks the result."""
    store, top = plain_ws._branch.store, os.open(project, files.FOLDER)
    lookout, trees = InotifyLookout(project, lambda: None), [empty_tree(store.forest)]
    reader = Reader(top, 0, files.Stamps(None), None, lookout)

    def read():
        time.sleep(0.02)  # Old enough for stamps.
        with store.objects.writing():
            trees.append(reader.read(trees[-1]))
        assert described(trees[-1]) == scanned_afresh(plain_ws)

    yield lookout, read
    lookout.close()
    os.close(top)


@pytest.fixture
def alone(monkeypatch):
    """Any process's open file whose path ends like one of ours is a hint too."""
    monkeypatch.setattr(SilentWriters, "paths", lambda _: set())


@pytest.fixture
def looked_at(monkeypatch):
    names, original = [], intake.Intake.take
    monkeypatch.setattr(intake.Intake, "take", lambda *a: names.append(a[3]) or original(*a))
    return names


def test_an_unchanged_folder_is_passed_over_without_a_watcher(project, looked_at):
    write(project, {"same/a": "", "other/b": "", "other/c": ""})
    time.sleep(0.02)
    ws = cowfs.Workspace.init(project)
    looked_at.clear()
    write(project, {"other/b": "new"})
    assert ws.cat(ws.checkpoint(), "other/b") == b"new" and set(looked_at) == {b"b"}


@pytest.mark.parametrize("damage", ["truncate -s 43", "shred"])
def test_damaged_caches_cost_only_time(project, damage):
    write(project, {f"{n}/a": "old" for n in range(9)})
    time.sleep(0.02)
    ws = cowfs.Workspace.init(project)
    write(project, {"3/a": "new"})
    sh(f"{damage} stamps summaries", ws._branch.access.home)
    assert saved(ws, ws.checkpoint()) == scanned_afresh(ws)


def test_only_what_changed_is_looked_at(project, reading, alone):
    lookout, read = reading
    write(project, {"x/a": "", "x/b": "", "y/c": ""})
    read()
    write(project, {"x/a": "new"})
    assert lookout.take(lookout._tree).paths == {b"x/a"}


def test_what_an_overflow_hid_is_found(project):
    ws = cowfs.Workspace.watch(project)
    with stopped(ws.pid):
        flood(project)
        write(project, {"after/the/flood": "unreported"})
    done = cli("checkpoint", cwd=project)
    assert saved(ws, done.stdout.strip()) == scanned_afresh(ws)


def test_an_overflow_says_why_the_scan_was_full(project, reading):
    lookout, read = reading
    read()
    with lookout._watches._lock:
        flood(project)
        write(project, {"late": "unreported"})
    read()
    assert "kernel" in lookout.doubt


def test_a_network_filesystem_is_scanned_in_full(project, reading, monkeypatch):
    assert not any(map(inotify.sees_all_changes, ["nfs4", "9p", "virtiofs", "fuse.sshfs", ""]))
    monkeypatch.setattr(inotify, "sees_all_changes", lambda filesystem: False)
    lookout, read = reading
    for text in "one", "two":
        write(project, {"a/b": text})
        read()
    assert "filesystem" in lookout.blind


@pytest.mark.parametrize("room", [0, 1, 9, 20])
def test_with_few_watches_a_write_through_a_new_link_is_found(project, reading, monkeypatch, room):
    monkeypatch.setattr(inotify, "watch_limit", lambda: 2 * room)
    monkeypatch.setattr(inotify, "watches_in_use", lambda: 0)
    lookout, read = reading
    names = ["top", *(f"{a}/{b}/{c}" for a in "abc" for b in "xy" for c in "123")]
    write(project, dict.fromkeys(names, ""))
    read()
    for turn in "first", "moved":
        for name in names:
            sh(f"ln {name} ../outside; echo {turn} >> ../outside; rm ../outside", project)
            if name.endswith(("top", "3")):
                read()
        sh("mv a t; mv c a; mv t c", project)
        read()
    assert lookout.shortage and not lookout.blind


@pytest.mark.usefixtures("alone")
def test_with_few_watches_the_files_that_have_one_are_left_alone(project, reading, monkeypatch):
    monkeypatch.setattr(inotify, "watch_limit", lambda: 10)
    monkeypatch.setattr(inotify, "watches_in_use", lambda: 0)
    lookout, read = reading
    write(project, dict.fromkeys(["top", "a/1", "a/2", "b/1", "b/2"], ""))
    read()
    write(project, {"top": "new"})
    read()
    assert lookout.take(lookout._tree).paths == {max(b"a", b"b", key=cookie)}


TOO_FEW_WATCHES = """
echo 5 > /proc/sys/user/max_inotify_watches
mkdir $(seq 20); cowfs watch; trap 'cowfs unwatch' EXIT
echo new > 20/file; cowfs checkpoint; cowfs cat @ 20/file
"""


def test_too_few_watches_mean_a_full_scan_and_a_word(project):
    write(project.parent, {"script": TOO_FEW_WATCHES})
    done = sh("unshare --user --map-root-user bash -e ../script", project)
    assert "new" in done.stdout.split() and "max_user_watches" in done.stderr


@pytest.mark.parametrize("filesystem", ["disk", "tmpfs", "overlay"])
def test_stores_through_a_mapping_whose_descriptor_is_closed(
    project, tmp_path, filesystem, request
):
    if filesystem != "disk":
        if os.geteuid():
            pytest.skip("only root can mount that")
        layers = "-o lowerdir=l,upperdir=u,workdir=w" * (filesystem == "overlay")
        sh(f"mkdir l u w; mount -t {filesystem} {layers} none project", tmp_path)
        request.addfinalizer(lambda: sh("umount -l project", tmp_path))
    write(project, {"f": bytes(4096)})
    time.sleep(0.02)
    ws = cowfs.Workspace.watch(project)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with running(project, sys.executable, "-c", MAPPING, **pipes) as mapper:
        for byte in b"A", b"B", b"C", b"D":
            mapper.stdin.write(byte)
            mapper.stdout.readline()
            assert byte == b"D" or ws.cat(ws.checkpoint(), "f")[:1] == byte
    assert ws.cat(ws.checkpoint(), "f")[:1] == b"D"


def test_a_writer_that_proc_hides_is_followed_once_it_has_written(project, reading, monkeypatch):
    monkeypatch.setitem(quiet._MARGINS, True, 0)
    _, read = reading
    read()
    write(project, {"f": bytes(4096)})
    # The lookout does not search its own process.
    with (project / "f").open("r+b") as file, mmap.mmap(file.fileno(), 0) as page:
        for byte in b"aabbc":
            if page[0] != byte:
                page[0] = byte
            read()


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_busy_database_is_sound_or_marked(project, tmp_path, mode):
    ws = cowfs.Workspace.watch(project)
    with inserting(project, mode, 0.001) as committed:
        taken = [(committed(), ws.checkpoint(message="busy")) for _ in range(8)]
    sound = [(least, c) for least, c in taken if not c.unsettled]
    assert sound
    for least, checkpoint in sound:
        assert rows_in(ws, checkpoint, tmp_path / checkpoint.id) >= least


def test_a_file_that_never_rests_is_named(plain_ws, project, monkeypatch, caplog):
    write(project, {"busy": "", "calm": ""})
    original = intake.Intake._store_content

    def disturbed(*arguments):
        time.sleep(0.011)
        with (project / "busy").open("a") as file:
            file.write("more")
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(intake.Intake, "_store_content", disturbed)
        assert plain_ws.checkpoint().unsettled == ("busy",) and "kept changing" in caplog.text
    assert not plain_ws.checkpoint().unsettled


def test_a_file_that_moves_behind_the_scan_is_found(plain_ws, project, monkeypatch):
    write(project, {"a/x": "", "m/x": "", "z/x": ""})
    plain_ws.checkpoint()  # Folders that it knows are scanned by name.
    write(project, {"m/x": "edited", "z/mover": "precious"})
    original = intake.Intake.take

    def take(self, fd, *rest):
        if os.readlink(f"/proc/self/fd/{fd}").endswith("/m") and (project / "z/mover").exists():
            time.sleep(0.011)
            (project / "z/mover").rename(project / "a/mover")
        return original(self, fd, *rest)

    monkeypatch.setattr(intake.Intake, "take", take)
    assert plain_ws.cat(plain_ws.checkpoint(), "a/mover") == b"precious"


def test_writers_that_lose_their_file_are_named(project):
    ws = cowfs.Workspace.watch(project)
    with inserting(project, pause=0.01):
        before = ws.checkpoint()
        assert "still writing" not in cli("run", "--", "touch", "other", cwd=project).stderr
        assert "deleted or replaced app.db" in cli("run", "--", "rm", "app.db", cwd=project).stderr
        assert [process.writes for process in ws.rollback(before).stale] == [True]
