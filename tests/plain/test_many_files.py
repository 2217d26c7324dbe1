"""Scans that take files in by the batch, with helper processes."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from stat import S_ISDIR

import pytest

import cowfs
from cowfs.plain import bulk, helpers, ingest, intake, listing, quiet
from cowfs.tree.inode import ROOT
from cowfs_store import disk
from support import crash, picture, sh, write

FILES = {f"d{n % 7}/f{n}": f"file {n % 250}\n" * n for n in range(300)}


@pytest.fixture
def started(monkeypatch):
    """The helpers, which start at once and are waited for, so that they get all the work."""
    found, start, receive = [], helpers.Helper.__init__, helpers.Helper.receive

    def patient(helper, *, wait):
        is_first, helper.asked = not hasattr(helper, "asked"), True
        return receive(helper, wait=wait or is_first)

    monkeypatch.setattr(helpers, "spare_cores", lambda: 2)
    monkeypatch.setattr(helpers.Helper, "__init__", lambda *a: found.append(a[0]) or start(*a))
    monkeypatch.setattr(helpers.Helper, "receive", patient)
    monkeypatch.setattr(bulk, "_WORTH_BATCHES", 1)
    monkeypatch.setattr(bulk, "_WORTH_HELPERS", 1)
    yield found
    assert all(helper.gone for helper in found)


@pytest.fixture(params=["helped", "alone", "cannot start", "ends at once"])
def any_help(request, started, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr(helpers, "spare_cores", lambda: 0)
    elif request.param != "helped":
        program = "/absent" if request.param == "cannot start" else "false"
        monkeypatch.setattr(sys, "executable", program)


@pytest.fixture
def one_by_one(monkeypatch):
    """The names of the files that went the slow way."""
    names, take = [], intake.Intake.take

    def noting(self, fd, folder, name, found, ino):
        if not S_ISDIR(found.st_mode):
            names.append(name.decode())
        return take(self, fd, folder, name, found, ino)

    monkeypatch.setattr(intake.Intake, "take", noting)
    return names


def settled(project, files=FILES):
    write(project, files)
    time.sleep(0.03)


def assert_saved(ws, project):
    """The head alone brings the folder back."""
    expected, head = picture(project, times=False), ws.head
    sh("find . -mindepth 1 -delete", project)
    ws.rollback(head)
    assert picture(project, times=False) == expected


def before_batch(monkeypatch, path, action):
    assign = bulk.Bulk._assign

    def interposed(self, batch):
        if batch.path == path:
            monkeypatch.setattr(bulk.Bulk, "_assign", assign)
            action()
        assign(self, batch)

    monkeypatch.setattr(bulk.Bulk, "_assign", interposed)


def test_every_kind_of_file_is_imported(project, any_help, one_by_one):
    write(project, {"empty": "", "long": os.urandom(700_000), "linked": "l", "marked": "m"})
    os.setxattr(project / "marked", "user.note", b"kept")
    os.utime(project / "empty", ns=(-5, -7))
    sh("ln linked twin; ln -s long pointer; mkfifo pipe; truncate -s 1M holes", project)
    settled(project)
    ws = cowfs.Workspace.init(project)
    assert sorted(one_by_one) == ["holes", "linked", "pipe", "pointer", "twin"]
    assert_saved(ws, project)
    assert os.getxattr(project / "marked", "user.note") == b"kept"
    assert (project / "twin").samefile(project / "linked")


def test_batches_give_the_inodes_that_single_files_do(project, tmp_path, started, monkeypatch):
    def inodes(store):
        ws = cowfs.Workspace.init(project, store=tmp_path / store)
        tree = ws._branch.tree(ws.resolve(ws.head))
        found = {}
        for path, inode in tree.walk(tree.inode(ROOT)):
            if not inode.is_folder:
                found[path] = copy = inode.__copy__()
                copy.ino, copy.links = 0, tuple(tree.digests(inode))
        return found

    settled(project, FILES | {"long": os.urandom(700_000), "one chunk": bytes(20_000)})
    batched = inodes("first")
    monkeypatch.setattr(bulk, "_WORTH_BATCHES", 1 << 60)
    assert started and inodes("second") == batched


def test_chunks_are_stored_once_and_in_listing_order(project, any_help):
    settled(project, {path: path for path in FILES} | {"d0/f0": "same", "d0/f7": "same"})
    ws = cowfs.Workspace.init(project)
    tree, index = ws._branch.tree(ws.resolve(ws.head)), ws._branch.store.objects.index
    folders = [ino for _, _, ino in tree.listing(ROOT)]
    digests = [tree.inode(ino).chunk for folder in folders for _, _, ino in tree.listing(folder)]
    places = [index.find(digest) for digest in dict.fromkeys(digests)]
    assert [at.offset for at in places[1:]] == [at.offset + at.size for at in places[:-1]]


@pytest.mark.parametrize(
    "script",
    [
        "echo more >> d3/f3",
        "truncate -s 2 d3/f3",
        "rm d3/f3",
        "rm d3/f3; mkdir d3/f3; echo in > d3/f3/g",
        "rm d3/f3; mkfifo d3/f3",
        "ln -sf f10 d3/f3",
        "ln d3/f3 twin",
        "mv d3/f3 moved",
    ],
)
def test_a_file_that_changes_once_listed(project, any_help, monkeypatch, script):
    settled(project)
    before_batch(monkeypatch, b"d3", lambda: (time.sleep(0.011), sh(script, project)))
    assert_saved(cowfs.Workspace.init(project), project)


def test_a_folder_that_is_replaced_once_listed(project, any_help, monkeypatch):
    settled(project)
    script = "mv d3 renamed; mkdir d3; echo other > d3/f3"
    before_batch(monkeypatch, b"d3", lambda: sh(script, project))
    ws = cowfs.Workspace.init(project)
    ws.checkpoint()
    assert_saved(ws, project)


def test_a_helper_that_dies_leaves_its_batches_to_the_scan(project, started, monkeypatch):
    send = helpers.Helper.send

    def fatal(helper, request):
        process = helper._running[0]
        if is_batch := isinstance(request[0], bytes):
            process.send_signal(signal.SIGSTOP)
        send(helper, request)
        if is_batch:
            process.kill()

    monkeypatch.setattr(helpers.Helper, "send", fatal)
    settled(project)
    ws = cowfs.Workspace.init(project)
    monkeypatch.setattr(helpers.Helper, "send", send)
    assert_saved(ws, project)


def test_a_file_with_a_writer_is_declined_and_stays_locked(project, any_help, one_by_one):
    with closing(sqlite3.connect(project / "app.db", isolation_level=None)) as db:
        db.executescript("create table t(n); begin immediate")
        settled(project)
        cowfs.Workspace.init(project)
        assert set(one_by_one) >= {"app.db"}
        assert (
            "locked" in sh("sqlite3 app.db 'insert into t values (2)'", project, check=False).stderr
        )


def test_an_edit_is_found_where_the_scout_has_been(project, started, monkeypatch):
    settled(project)
    ws = cowfs.Workspace.init(project)
    listed, start = [], listing.Listing.__init__
    monkeypatch.setattr(listing.Listing, "__init__", lambda *a: listed.append(1) or start(*a))
    monkeypatch.setattr(ingest, "_WORTH_A_SCOUT", 1)
    settled(project, {"d6/f6": "edited"})
    assert ws.cat(ws.checkpoint(), "d6/f6") == b"edited" and 0 < len(listed) < 8
    assert_saved(ws, project)


def test_folders_written_in_a_mount_are_passed_over_afterwards(project, monkeypatch):
    ws = cowfs.Workspace.mount(project)
    write(project, {f"top/{path}": text for path, text in FILES.items()})
    monkeypatch.setattr(quiet.Files, "is_settled", lambda *_: True)
    crash(ws)  # So that this process does the write-back.
    ws.unmount()
    compared, compare = [], intake.Intake.is_unchanged
    monkeypatch.setattr(intake.Intake, "is_unchanged", lambda *a: compared.append(1) or compare(*a))
    ws.checkpoint()
    assert not compared
    write(project, {"top/d1/f1": "edited"})
    assert ws.cat(ws.checkpoint(), "top/d1/f1") == b"edited"


def after_listing(monkeypatch, action):
    sort_out = ingest.Scan._sort_out

    def interposed(*arguments):
        monkeypatch.setattr(ingest.Scan, "_sort_out", sort_out)
        new = sort_out(*arguments)
        action()
        return new

    monkeypatch.setattr(bulk, "_WORTH_BATCHES", 1)
    monkeypatch.setattr(ingest.Scan, "_sort_out", interposed)


def test_a_log_of_the_caller_that_is_rotated_keeps_its_own_content(project, monkeypatch):
    settled(project, {"app.log": "precious"})
    rotate = "mv app.log app.log.1; echo new > app.log; sleep 0.05"
    after_listing(monkeypatch, lambda: sh(rotate, project))
    with open(project / "app.log"):
        ws = cowfs.Workspace.init(project)
    assert_saved(ws, project)


def test_a_lock_that_the_caller_takes_after_the_listing_survives(project, monkeypatch):
    sh("sqlite3 db 'create table t (x)'", project)
    time.sleep(0.03)
    monkeypatch.setitem(quiet._MARGINS, True, 10_000_000)
    opened = []

    def begin():
        opened.append(sqlite3.connect(project / "db", isolation_level=None))
        opened[0].executescript("insert into t values (1); begin immediate;")

    after_listing(monkeypatch, begin)
    cowfs.Workspace.init(project)
    with closing(opened[0]):
        other = "sqlite3 db 'insert into t values (2)' 2>&1 || true"
        assert "locked" in sh(other, project).stdout


def test_a_batch_with_a_written_file_keeps_no_other_open(project, monkeypatch):
    settled(project, {f"f{n}": "text" for n in range(30)})
    monkeypatch.setattr(bulk, "_WORTH_BATCHES", 1)
    quiet.close_parked()
    with open(project / "f7", "a") as file:
        writer = subprocess.Popen(["sleep", "100"], stdout=file)
    try:
        cowfs.Workspace.init(project)
        assert not quiet._parked
    finally:
        writer.kill()
        writer.wait()


def test_no_helper_runs_code_from_the_folder_that_it_scans(project, monkeypatch):
    (project / "venv").mkdir()
    monkeypatch.setattr(sys, "prefix", str(project / "venv"))
    with disk.opened(project) as top:
        assert helpers.Helper(listing.scout, top).gone


def test_a_large_file_is_saved_as_the_program_ends(plain_ws):
    content = os.urandom(5 << 20)
    write(plain_ws.path, {"large": content})
    script = "import atexit, cowfs; atexit.register(cowfs.Workspace.open('.').checkpoint, 'last')"
    subprocess.run([sys.executable, "-c", script], cwd=plain_ws.path, check=True)
    (plain_ws.path / "large").unlink()
    plain_ws.rollback("last")
    assert (plain_ws.path / "large").read_bytes() == content
