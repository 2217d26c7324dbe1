"""A rollback syncs its objects while it compares trees, which in a lazy clone stores more."""

import errno
import time
from contextlib import nullcontext, suppress

import pytest

import cowfs
from cowfs_store import disk, packs
from cowfs_store.store import Store
from workloads import noise


@pytest.fixture
def objects(scene):
    return Store.open(scene.home).objects


@pytest.mark.parametrize("flushes", [False, True])
def test_objects_put_during_a_flush_are_kept_too(objects, monkeypatch, flushes):
    add = objects.index.add
    monkeypatch.setattr(objects.index, "add", lambda pending: (add(pending), time.sleep(0.05)))
    with objects.writing():
        digests = [objects.put(noise(500))]
        with objects.flushing():
            time.sleep(0.02)
            digests.append(objects.put(noise(501)))
            if flushes:
                objects.flush()
    assert all(map(objects.is_intact, digests))
    writers = [writer for writer, _ in objects._idle_packs]
    assert len(set(writers)) == len(writers)  # Or two threads would append to one pack.
    assert all(w.size == packs.sizes(objects.folder)[w.pack] for w in writers)


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_failed_flush_is_an_error_even_if_it_is_ignored(objects, monkeypatch, overlapped):
    sync = disk.sync

    def fail_once(_):
        monkeypatch.setattr(disk, "sync", sync)
        raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(cowfs.Error, match=r"Input/output|earlier sync"), objects.writing():
        digest = objects.put(noise(500))
        monkeypatch.setattr(disk, "sync", fail_once)
        with objects.flushing() if overlapped else nullcontext(), suppress(OSError):
            time.sleep(0.02)
            objects.put(noise(501))
            objects.flush()
    assert not objects.has(digest)
