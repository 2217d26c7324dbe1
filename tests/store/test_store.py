import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cowfs_store import chunks
from cowfs_store.catalogue import Table
from cowfs_store.errors import Damaged, Error
from cowfs_store.packs import encode_entry
from cowfs_store.store import Store


@pytest.fixture
def store(store_path):
    return Store.open(store_path)


def pack_bytes(store):
    return sum(pack.stat().st_size for pack in store.objects.folder.iterdir())


def test_equal_content_is_stored_once_and_compressed(store):
    with store.objects.writing():
        digest = store.objects.put(b"text " * 10_000)
        assert store.objects.get(digest) == b"text " * 10_000
    size = pack_bytes(store)
    with store.objects.writing():
        assert store.objects.put(b"text " * 10_000) == digest
    assert pack_bytes(store) == size < 1000


def test_a_flipped_bit_is_an_error_and_never_wrong_bytes(store):
    with store.objects.writing():
        digest = store.objects.put(random.Random(1).randbytes(200))
    (pack,) = store.objects.folder.iterdir()
    intact = pack.read_bytes()
    for at in range(8, len(intact), 7):
        pack.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        with pytest.raises(Damaged):
            store.objects.get(digest)


def test_chunks_put_together_are_stored_once_and_a_rotten_copy_is_replaced(store):
    parts = [random.Random(seed).randbytes(20_000) for seed in range(3)]
    pieces = [(chunks.address(part), part) for part in parts]
    with store.objects.writing():
        store.objects.put_all(pieces + pieces, encode_entry)
    size = pack_bytes(store)
    with store.objects.writing():
        store.objects.put_all(pieces, encode_entry)
    assert pack_bytes(store) == size < 61_000

    (pack,) = store.objects.folder.iterdir()
    with pack.open("r+b") as file:
        file.seek(pack.read_bytes().index(parts[1]))
        file.write(b"rot")
    with store.objects.writing():
        store.objects.put_all(pieces, encode_entry)
    assert [store.objects.get(digest) for digest, _ in pieces] == parts
    assert pack_bytes(store) < size + 21_000


def test_a_folder_with_other_files_does_not_become_a_store(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(Error, match="not a cowfs store"):
        Store.open(tmp_path)


def test_rows_stay_within_their_scope_and_table(store):
    numbers, others = Table("n", int), Table("nn", int)
    with store.catalogue.writing("a") as rows:
        for number in range(12):
            rows.put(numbers, f"{number:02}", number)
        rows.put(others, "00", -1)
        rows.within("ab").put(numbers, "00", -2)
        assert rows.values(numbers, "1") == [10, 11]
        assert [n for _, n in rows.items(numbers, start="09", reverse=True)] == [11, 10, 9]
        rows.clear()
        assert rows.values(numbers) + rows.values(others) == []
        assert rows.within("ab").values(numbers) == [-2]


_RUNS = st.tuples(st.integers(0, 6000), st.sampled_from([1, 3, 70, 5000]), st.integers(0, 3))


@settings(max_examples=30)
@given(st.lists(st.lists(_RUNS, max_size=3), max_size=6))
def test_a_tree_matches_a_dictionary_and_keeps_its_past(store, batches):
    forest, model = store.forest, {}
    with store.objects.writing():
        root = forest.empty()
        for batch in batches:
            updates = {
                key.to_bytes(2): bytes([value]) if value else None
                for start, count, value in batch
                for key in range(start, start + count)
            }
            old_root, old = root, model
            root = forest.update(root, sorted(updates.items()))
            model = {key: value for key, value in (old | updates).items() if value}
            assert list(forest.items(root, b"", b"\xff")) == sorted(model.items())
            assert list(forest.items(old_root, b"", b"\xff")) == sorted(old.items())
            assert all(forest.get(root, key) == model.get(key) for key in list(updates)[::50])
            changed = sorted(key for key in updates if old.get(key) != model.get(key))
            expected = [(key, old.get(key), model.get(key)) for key in changed]
            assert list(forest.differences(old_root, root)) == expected


def test_a_difference_reads_only_the_nodes_that_differ(store, monkeypatch):
    forest = store.forest
    with store.objects.writing():
        old = forest.update(forest.empty(), [(key.to_bytes(4), b"v") for key in range(50_000)])
        new = forest.update(old, [((7).to_bytes(4), b"w")])
    forest.drop_cache()
    reads, get = [], store.objects.get
    monkeypatch.setattr(store.objects, "get", lambda digest: reads.append(digest) or get(digest))
    assert list(forest.differences(old, new)) == [((7).to_bytes(4), b"v", b"w")]
    assert len(reads) == 6


def test_text_is_compressed_again_after_data_that_could_not_be(store):
    noise, text = random.Random(3).randbytes(400_000), b"%d bottles\n"
    with store.objects.writing():
        for start in range(0, len(noise), 40_000):
            store.objects.put(noise[start : start + 40_000])
        digest = store.objects.put(lines := b"".join(text % n for n in range(8000)))
    assert store.objects.get(digest) == lines
    assert len(store.objects.entry(digest)) < len(lines) / 4
