"""A stream is sealed in place of being synced. What a power cut could take stays bounded."""

import os
import random
import stat
from hashlib import file_digest, sha256

import pytest

import cowfs
from cowfs.mount import stream, upkeep
from cowfs.tree.inode import ROOT
from cowfs_store import disk
from support import eventually, kill
from workloads import noise

STEP, MOST_UNSYNCED = 16 << 10, 320 << 10


@pytest.fixture
def write(scene, monkeypatch):
    """Appends as the request loop does, with every limit made small."""
    limits = {"_STEP": STEP, "_MAX_UNSYNCED": MOST_UNSYNCED, "_WINDOW": MOST_UNSYNCED - 4 * STEP}
    for name, value in (limits | {"_SYNC_BYTES": 2 * STEP}).items():
        monkeypatch.setattr(upkeep, name, value)
    monkeypatch.setattr(stream, "_LEAST_BYTES", 4 * STEP)
    monkeypatch.setattr(stream, "_LONGEST_GAP", 600)
    monkeypatch.setattr(stream, "_LONGEST_SEAL", 600)
    branch = scene.branch
    file = branch.files.create(ROOT, b"large", stat.S_IFREG | 0o644, 0, 0)
    pace = upkeep.Upkeep(branch, lambda: None)
    pace.start()

    def append(data, size=STEP, wrap=1 << 30):
        for start in range(0, len(data), size):
            with branch.lock:
                branch.files.write(file.ino, start % wrap, data[start : start + size])
            if branch.log.position >= pace.watermark:
                pace.keep_pace()
            assert branch.log.position - branch.log.synced <= MOST_UNSYNCED + STEP
        with branch.lock:
            return branch.files.read(file.ino, 0, 1 << 30)

    yield append
    pace.stop()
    branch.seal()


@pytest.fixture
def synced(monkeypatch):
    """The size of each log segment when it was last synced."""
    sizes, sync = {}, disk.sync

    def note(fd):
        if ".log" in (name := os.readlink(f"/proc/self/fd/{fd}")):
            sizes[name] = os.fstat(fd).st_size
        sync(fd)

    monkeypatch.setattr(disk, "sync", note)
    monkeypatch.setattr(upkeep, "_SYNC_SECONDS", 600)
    monkeypatch.setattr(upkeep, "_STREAM_WAIT", 600)
    return sizes


def test_only_the_start_of_a_stream_is_synced_as_log(synced, write):
    data = noise(4 << 20)
    assert write(data) == data
    assert sum(synced.values()) < len(data) / 4


def test_small_writes_are_no_stream(synced, write):
    data = noise(2 << 20)
    assert write(data, 1024) == data
    assert sum(synced.values()) >= len(data) - MOST_UNSYNCED


def test_what_is_overwritten_again_and_again_is_not_sealed_on_the_way(scene, write, monkeypatch):
    monkeypatch.setattr(upkeep, "_QUIET_SECONDS", 600)
    data = noise(2 << 20)
    assert write(data, wrap=2 * STEP) == data[-2 * STEP :]
    assert scene.branch.sealed == 0


@pytest.mark.parametrize("patience", [0, 600])
def test_a_stream_whose_sealer_is_stuck_is_synced_instead(scene, write, monkeypatch, patience):
    monkeypatch.setattr(stream, "_LONGEST_SEAL", patience)
    monkeypatch.setattr(upkeep, "_STREAM_WAIT", 0.01 if patience else 600)
    log = scene.branch.log
    with scene.branch._sealing:
        data = noise(2 * MOST_UNSYNCED + 3 * STEP)
        assert write(data) == data
        eventually(lambda: log.synced == log.position)
        assert scene.branch.sealed == 0
    eventually(lambda: scene.branch.sealed > 0)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_real_stream_outlives_kills_and_its_checkpoints_hold_it(ws):
    dice, whole, saved = random.Random(1), sha256(), {}
    with open(ws.path / "large", "wb", buffering=0) as file:
        for mebibytes in range(1, 2049):
            whole.update(block := dice.randbytes(1 << 20))
            assert file.write(block) == len(block)
            if mebibytes in (600, 1400):
                saved[ws.checkpoint().id] = whole.digest()
            elif mebibytes in (700, 800, 1950):
                kill(ws._branch.mount_state().sealer_pid or ws._branch.mount_state().pid)
            elif mebibytes in (900, 2000):
                kill(ws._branch.mount_state().pid)
    saved[ws.checkpoint().id] = whole.digest()
    for checkpoint, digest in saved.items():
        ws.rollback(checkpoint)
        with open(ws.path / "large", "rb") as file:
            assert file_digest(file, "sha256").digest() == digest
    assert cowfs.fsck(ws.store).ok
