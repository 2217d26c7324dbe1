"""What every back end promises."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from cowfs_store.replica.backend import Entry
from cowfs_store.replica.errors import ObjectExists, ObjectMissing, ObjectTruncated


@pytest.mark.parametrize("size", [0, 1, 3_000_000])
def test_an_object_reads_back_as_written(backend, size):
    data = random.Random(size).randbytes(size)
    backend.put("packs/ab/one", data)
    assert backend.get("packs/ab/one") == data
    assert backend.get_up_to("packs/ab/one", 0, size + 5) == data


def test_an_object_is_never_overwritten(backend):
    backend.put("one", b"first")
    with pytest.raises(ObjectExists):
        backend.put("one", b"second")
    assert backend.get("one") == b"first"


def test_one_of_several_racing_writers_wins(backend):
    def wins(number):
        try:
            backend.put("race/one", bytes([number]) * 1000)
        except ObjectExists:
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(wins, range(3)))
    assert outcomes.count(True) == 1
    assert backend.get("race/one") == bytes([outcomes.index(True)]) * 1000


def test_a_range_is_exact_or_an_error(backend):
    backend.put("digits", b"0123456789")
    assert backend.get_range("digits", 2, 3) == b"234"
    assert backend.get_range("digits", 9, 1) == b"9"
    assert backend.get_range("digits", 4, 0) == b""
    for offset, length in [(8, 3), (10, 1), (500, 1)]:
        with pytest.raises(ObjectTruncated):
            backend.get_range("digits", offset, length)


def test_a_missing_object_is_named(backend):
    with pytest.raises(ObjectMissing, match="packs/gone"):
        backend.get("packs/gone")
    with pytest.raises(ObjectMissing, match="packs/gone"):
        backend.get_range("packs/gone", 0, 1)


def test_a_listing_gives_sizes_below_whole_parts(backend):
    assert list(backend.list()) == []
    for name in ["a/x", "a/b/y", "ab/z"]:
        backend.put(name, name.encode())
    below_a = [Entry("a/b/y", 5), Entry("a/x", 3)]
    assert sorted(backend.list()) == [*below_a, Entry("ab/z", 4)]
    assert sorted(backend.list("a")) == sorted(backend.list("a/")) == below_a
    assert list(backend.list("none")) == list(backend.list("a/x")) == []


def test_deleting_can_be_repeated_and_frees_the_name(backend):
    backend.put("a/x", b"old")
    for name in ["a/x", "a/x", "never/there"]:
        backend.delete(name)
    assert list(backend.list()) == []
    with pytest.raises(ObjectMissing):
        backend.get("a/x")
    backend.put("a/x", b"new")
    assert backend.get("a/x") == b"new"


def test_a_name_cannot_leave_the_replica(backend):
    for name in ["", "../x", "/x", "a//b", "a/../b", ".incoming/x", "Upper", "a\n"]:
        for call in (backend.get, backend.delete, lambda name: backend.put(name, b"x")):
            with pytest.raises(ValueError, match="not an object name"):
                call(name)
