"""History works through the portable driver, within the limits that its manual page lists."""

import errno
import mmap
import os
import stat

import pytest

import cowfs
from cowfs.fuse.operations import _status
from cowfs.tree.inode import ROOT, Inode
from support import cli, cli_json, kill, picture, sh, texts, write


def test_a_rollback_shows_at_once(portable_ws, project):
    sh("echo 1 | tee edited gone; mkdir kind; ln -s gone link", project)
    before, wanted = portable_ws.checkpoint(), picture(project)
    sh("echo 2 >edited; rm -r gone kind; touch kind added; ln -sf edited link", project)
    assert picture(project) != wanted
    portable_ws.rollback(before.id)
    assert picture(project) == wanted


def test_a_replaced_file_that_is_open_goes_stale_and_is_reported(portable_ws, project):
    write(project, {"f": "old"})
    before = portable_ws.checkpoint()
    with (project / "f").open("w+b", buffering=0) as file:
        file.write(b"newer")
        assert str(os.getpid()) in cli("rollback", before.id, cwd=project).stderr
        for use in lambda: file.write(b"lost"), lambda: os.pread(file.fileno(), 9, 0):
            with pytest.raises(OSError) as caught:
                use()
            assert caught.value.errno == errno.ESTALE
        assert texts(project) == {"f": "old"}


def test_a_checkpoint_holds_mapped_pages_and_no_deleted_file(portable_ws, project):
    write(project, {"mapped": "...", "deleted": ""})
    with (project / "mapped").open("r+b") as file, (project / "deleted").open():
        (project / "deleted").unlink()
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[:] = b"new"
            checkpoint = portable_ws.checkpoint()
            mapping[:] = b"bad"
    portable_ws.rollback(checkpoint.id)
    portable_ws.unmount()
    assert texts(project) == {"mapped": "new"}


def test_either_driver_recovers_what_the_other_wrote(portable_ws, project, monkeypatch):
    write(project, {"f": "kept"})
    kill(cli_json("mount", project, cwd="/")["pid"])
    monkeypatch.setenv("COWFS_DRIVER", "direct")
    cowfs.Workspace.mount(project)
    assert texts(project) == {"f": "kept"}


def test_an_unknown_driver_is_refused_before_anything_is_stored(project, store_path, monkeypatch):
    monkeypatch.setenv("COWFS_DRIVER", "fuspy")
    with pytest.raises(cowfs.Error, match="COWFS_DRIVER is 'fuspy'"):
        cowfs.Workspace.mount(project)
    assert not store_path.exists()


def test_a_missing_libfuse_is_named(project, monkeypatch):
    monkeypatch.setenv("COWFS_DRIVER", "fusepy")
    monkeypatch.setenv("FUSE_LIBRARY_PATH", str(project / "libfuse.so"))
    done = sh("cowfs mount", project, check=False)
    assert done.returncode and "libfuse2" in done.stderr and "Traceback" not in done.stderr


def test_a_deleted_folder_has_no_links():
    folder = Inode(2, stat.S_IFDIR | 0o755, 0, 0, 0, 0, 0)
    assert _status(2, folder)["st_nlink"] == 0
    assert _status(ROOT, folder)["st_nlink"] == 2
    folder.links = ((ROOT, b"kept"),)
    assert _status(2, folder)["st_nlink"] == 2
