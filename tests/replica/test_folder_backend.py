import errno
import os
import stat

import pytest

from cowfs_store.replica.errors import DestinationFull, DestinationUnmounted, ObjectExists
from cowfs_store.replica.folder import FolderBackend
from cowfs_store.replica.vault import Vault


@pytest.fixture
def folder(tmp_path):
    folder = FolderBackend(tmp_path / "disk")
    folder.prepare()
    return folder


def failing(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_an_unmounted_disk_is_reported_and_nothing_is_written(folder, tmp_path, mount_point_stays):
    folder.put("a/x", b"1")
    folder.path.rename(tmp_path / "away")
    if mount_point_stays:
        folder.path.mkdir()
    for call in (
        lambda: folder.put("a/y", b"2"),
        lambda: folder.get("a/x"),
        lambda: list(folder.list()),
        lambda: folder.delete("a/x"),
        lambda: Vault.open(folder),
    ):
        with pytest.raises(DestinationUnmounted, match="mounted"):
            call()
    assert folder.path.exists() == mount_point_stays
    assert list(folder.path.glob("*")) == []


def test_setting_up_does_not_invent_missing_parents(tmp_path):
    with pytest.raises(DestinationUnmounted):
        FolderBackend(tmp_path / "usb" / "replica").prepare()
    assert not (tmp_path / "usb").exists()


def test_a_copy_without_empty_folders_still_works(folder):
    Vault.init(folder, encrypt=False)
    (folder.path / ".incoming").rmdir()
    vault = Vault.open(folder)
    vault.put("x", b"1")
    assert vault.get("x") == b"1"


def test_data_is_synced_before_its_name_appears_and_the_name_after(folder, monkeypatch):
    target, synced, fsync = folder.path / "a" / "x", [], os.fsync

    def record(descriptor):
        fsync(descriptor)
        status = os.fstat(descriptor)
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        synced.append((status.st_ino, size, target.exists()))

    monkeypatch.setattr(os, "fsync", record)
    folder.put("a/x", b"data")
    assert synced == [
        (folder.path.stat().st_ino, None, False),
        (target.stat().st_ino, 4, False),
        (target.parent.stat().st_ino, None, True),
    ]


def test_a_full_disk_leaves_no_part_of_the_object(folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(DestinationFull):
        folder.put("x", b"data")
    assert [path.name for path in folder.path.rglob("*")] == [".incoming"]


def test_a_disk_without_hard_links_still_never_overwrites(folder, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    folder.put("x", b"first")
    with pytest.raises(ObjectExists):
        folder.put("x", b"second")
    assert folder.get("x") == b"first"


def test_drafts_are_never_listed_and_abandoned_ones_are_removed(folder):
    old, fresh = (folder.path / ".incoming" / (digit * 32) for digit in "01")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    folder.put("x", b"1")
    assert [entry.name for entry in folder.list()] == ["x"]
    assert (old.exists(), fresh.exists()) == (False, True)
