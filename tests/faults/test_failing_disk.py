"""Fail each I/O in turn: the caller gets an error or a kept promise, and nothing is lost."""

import errno
import os
import shutil
import traceback
from contextlib import contextmanager
from itertools import count

import lmdb
import pytest

import cowfs
from cowfs.rows import Label
from cowfs.steward.service import Service
from cowfs.tree import segments
from cowfs.tree.inode import ROOT
from cowfs_store import disk
from cowfs_store.database import Database
from workloads import WORKLOADS, Scene, noise

CALLS = [(disk, name) for name in ("create", "write", "read", "truncate", "remove")] + [
    (os, name) for name in ("fsync", "fdatasync", "rename", "mkdir")
]


class Fault:
    """Fails the I/O call of the given number. A failed write leaves half of its bytes."""

    def __init__(self, number, code):
        self.left, self.code = number, code

    @property
    def struck(self):
        return self.left < 0

    @contextmanager
    def lurking(self):
        transaction = Database.transaction

        @contextmanager
        def failing_commit(database, *, write):
            with transaction(database, write=write) as begun:
                yield begun
                if write and self._is_due():
                    raise (lmdb.DiskError if self.code == errno.ENOSPC else lmdb.Error)("injected")

        with pytest.MonkeyPatch.context() as patch:
            for module, name in CALLS:
                patch.setattr(module, name, self._failing(getattr(module, name)))
            patch.setattr(Database, "transaction", failing_commit)
            yield

    def _is_due(self):
        self.left -= 1
        return self.left == -1

    def _failing(self, function):
        def failing(*arguments, **options):
            if not self._is_due():
                return function(*arguments, **options)
            if function.__name__ == "write":
                fd, parts, size, offset = arguments
                os.pwrite(fd, b"".join(parts)[: size // 2], offset)
            raise OSError(self.code, os.strerror(self.code))

        return failing


def is_a_system_call(error):
    """Requests from the kernel are answered with an errno, and commands with an `Error`."""
    frames = traceback.extract_tb(error.__traceback__)
    entry = next(frame for frame in frames if "/tests/" not in frame.filename)
    return entry.filename.endswith(("tree/filesystem.py", "tree/log.py"))


@pytest.mark.parametrize("code", [errno.EIO, pytest.param(errno.ENOSPC, marks=pytest.mark.soak)])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_io_may_fail(quick_folder, workload, code, record_property):
    for number in count():
        scene, fault = Scene(quick_folder / "scene"), Fault(number, code)
        act = workload(scene)
        try:
            with fault.lurking():
                act()
        except cowfs.Error as error:
            assert fault.struck and error.hint
        except OSError as error:
            if not is_a_system_call(error):
                raise
        scene.close()
        scene.verify(scene.promises)
        scene.close()
        shutil.rmtree(scene.top)
        if not fault.struck:
            break
    record_property("failures", number)
    assert number >= 5


def fail(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def test_a_failed_sync_makes_the_branch_read_only(scene, monkeypatch):
    scene.append("plan", b" two")
    with monkeypatch.context() as patch, pytest.raises(cowfs.StorageFailed):
        patch.setattr(disk, "sync", fail)
        scene.checkpoint()

    files = scene.branch.files
    for only_if_changed in True, False:  # A sync that succeeds now would prove nothing.
        with pytest.raises(cowfs.StorageFailed):
            scene.branch.checkpoint(Label(), only_if_changed=only_if_changed)
    with pytest.raises(OSError, match="Input/output"):
        files.log.sync()
    with pytest.raises(OSError) as refusal:
        files.remove(ROOT, b"plan", folder=False)
    assert refusal.value.errno == errno.EROFS
    assert files.read(files.lookup(ROOT, b"plan").ino, 0, 99) == b"draft two"
    assert "read-only" in Service(scene.branch).state().problems[0]


def test_recovery_writes_again_what_a_failed_sync_may_have_dropped(scene, monkeypatch):
    scene.append("plan", noise(500))
    scene.branch.close()
    written, write = [], disk.write
    monkeypatch.setattr(disk, "write", lambda *call: (written.extend(call[1]), write(*call)))
    with scene.open_branch():
        assert noise(500) in b"".join(written)


def test_a_failed_write_leaves_no_trace(scene):
    scene.append("plan", b" two")
    with Fault(0, errno.EIO).lurking(), pytest.raises(OSError, match="Input/output"):
        scene.append("plan", noise(3000))
    scene.note(states=scene.promises.states[:-1])
    scene.append("plan", b" three")
    scene.checkpoint()
    scene.branch.close()
    scene.verify(scene.promises)


def test_a_seal_that_failed_is_tried_again_with_later_changes(scene, monkeypatch):
    scene.append("large", noise(9000))
    scene.checkpoint()
    for attempt in range(3):
        with monkeypatch.context() as patch, pytest.raises(cowfs.StorageFailed):
            patch.setattr(disk, "create", fail)
            patch.setattr(os, "open", fail)
            scene.branch.seal()
        scene.append("plan", b"%d" % attempt)
    scene.rename("plan", "large")

    def write_meanwhile(*_):
        scene.append("meanwhile", b"during the seal")
        return False

    scene.branch.sealer = write_meanwhile
    scene.branch.seal(background=True)
    files = scene.branch.files
    for name in "large", "meanwhile":
        assert files.read(files.lookup(ROOT, name.encode()).ino, 0, 99) == scene.now[name]
    scene.checkpoint()
    scene.branch.close()
    scene.verify(scene.promises)


def flip_byte(folder, position):
    (segment,) = folder.glob("*.log")
    data = bytearray(segment.read_bytes())
    data[position] ^= 1
    segment.write_bytes(data)


def test_damage_to_synced_records_is_reported_and_can_be_salvaged(scene):
    scene.append("plan", b" two")
    scene.checkpoint()
    before, position, folder = scene.promises, scene.branch.log.position, scene.branch.folder
    scene.append("plan", b" three")
    scene.checkpoint()
    scene.branch.close()
    assert segments.salvage(folder, 0) == []
    flip_byte(folder, position + 3)

    with pytest.raises(cowfs.Damaged, match=f"damaged at position {position}"):
        scene.ws.unmount()
    (aside,) = segments.salvage(folder, 0)
    assert b" three" in aside.read_bytes()
    scene.verify(before)


def test_a_seal_does_not_cover_up_log_that_the_disk_has_refused(scene, monkeypatch):
    """The kernel's own write-out failed, and it dropped the page."""
    scene.checkpoint()
    scene.append("plan", noise(9000))
    flip_byte(scene.branch.folder, scene.branch.log.position - 3)
    sync = disk.sync

    def refuse_log(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith(".log"):
            raise OSError(errno.EIO, "refused")
        sync(fd)

    with monkeypatch.context() as patch, pytest.raises(cowfs.StorageFailed):
        patch.setattr(disk, "sync", refuse_log)
        scene.branch.seal()
    with pytest.raises(cowfs.StorageFailed):
        scene.branch.seal()
    with pytest.raises(OSError, match="refused"):
        scene.branch.log.sync()


def test_what_only_a_seal_made_durable_is_missed_if_its_commit_is_lost(scene):
    scene.checkpoint()
    scene.append("plan", b" two")
    scene.branch.seal(compact=True)
    assert segments.synced_position(scene.branch.folder) == scene.branch.sealed


def test_a_lost_segment_is_reported_and_can_be_salvaged(scene):
    before, folder = scene.promises, scene.branch.folder
    scene.append("plan", b" two")
    scene.checkpoint()
    scene.branch.close()
    next(folder.glob("*.log")).unlink()

    with pytest.raises(cowfs.Damaged):
        scene.ws.unmount()
    assert segments.salvage(folder, 0)
    scene.verify(before)


def test_damaged_data_in_the_log_costs_only_its_own_file(scene):
    scene.append("hit", noise(500))
    position = scene.branch.log.position
    scene.append("plan", b" two")
    checkpoint = scene.checkpoint()
    scene.branch.close()
    flip_byte(scene.branch.folder, position - 10)

    assert scene.ws.cat(checkpoint, "plan") == b"draft two"
    with pytest.raises(cowfs.Damaged, match="hit"):
        scene.ws.cat(checkpoint, "hit")
