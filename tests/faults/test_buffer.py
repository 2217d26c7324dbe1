"""Changes that are only in the log's buffer are as safe as those in a segment."""

import errno
import os

import pytest

import cowfs
from cowfs.tree import buffer
from cowfs.tree.inode import ROOT
from cowfs.tree.layer import Layer
from cowfs_store import disk
from workloads import noise


def buffered_bytes(scene):
    folder = scene.branch.folder
    return scene.branch.log.position - sum(path.stat().st_size for path in folder.glob("*.log"))


def live(scene):
    files = scene.branch.files
    return files.read(files.lookup(ROOT, b"plan").ino, 0, 1 << 20)


def assert_a_kill_loses_nothing(scene):
    assert live(scene) == scene.now["plan"]
    scene.branch.close()
    scene.durable()
    scene.verify(scene.promises)


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("count", range(1, 19))
def test_a_kill_at_any_point_of_a_burst_loses_nothing(scene, count):
    scene.burst(count)
    assert bool(buffered_bytes(scene)) == (count > 4 and count % 6 != 4)
    assert_a_kill_loses_nothing(scene)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
@pytest.mark.parametrize("recovers", [False, True])
def test_a_buffer_that_cannot_be_written_out_keeps_its_changes(scene, monkeypatch, code, recovers):
    scene.burst(8)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "write", failing(code))
        with pytest.raises(OSError, match=os.strerror(code)):
            scene.append("plan", noise(3000))
        scene.note(states=scene.promises.states[:-1])
        with pytest.raises(cowfs.Error):
            scene.checkpoint()
    if recovers:
        scene.burst(8)
        scene.checkpoint()
    assert_a_kill_loses_nothing(scene)


@pytest.mark.parametrize("later", [0, 8])
def test_a_refused_change_does_not_come_back_from_the_buffer(scene, monkeypatch, later):
    scene.burst(6)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Layer, "apply", failing(errno.EIO))
        scene.branch.files.remove(ROOT, b"plan", folder=False)
    scene.burst(later)
    assert_a_kill_loses_nothing(scene)


def test_with_little_room_nothing_is_buffered(scene, monkeypatch):
    monkeypatch.setattr(buffer, "AMPLE_ROOM", 1 << 62)
    scene.burst(8)
    assert not buffered_bytes(scene)
    assert_a_kill_loses_nothing(scene)


def test_the_buffer_goes_with_the_log_that_it_has_copies_of(scene):
    scene.burst(8)
    assert (scene.branch.folder / buffer.NAME).exists()
    scene.branch.seal(compact=True)
    assert not (scene.branch.folder / buffer.NAME).exists()
    scene.burst(8)
    assert_a_kill_loses_nothing(scene)


def test_the_log_can_be_synced_after_a_rollback_has_taken_all_of_it(scene):
    scene.append("plan", noise(900_000))
    scene.branch.seal()
    scene.append("plan", noise(900_001))
    scene.roll_back(scene.first)
    assert not any(scene.branch.folder.glob("*.log"))
    scene.branch.log.sync()
    scene.burst(8)
    assert_a_kill_loses_nothing(scene)
