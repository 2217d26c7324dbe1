import os
import random
from pathlib import Path

import pytest

import cowfs
from support import write


def test_a_file_changed_after_it_was_read_ahead_gives_its_new_content(project):
    write(project, {f"f{index}": os.urandom(100_000) for index in range(8)})
    expected = {name: (project / name).read_bytes() for name in os.listdir(project)}
    cowfs.Workspace.mount(project)
    *first, changed, last = os.listdir(project)
    for name in first:
        assert (project / name).read_bytes() == expected[name]
    with open(project / changed, "r+b") as file:
        file.write(b"new")
    assert (project / changed).read_bytes() == b"new" + expected[changed][3:]
    assert (project / last).read_bytes() == expected[last]


def walk(folder):
    for entry in os.scandir(folder):
        yield from walk(entry) if entry.is_dir() else [Path(entry)]


@pytest.fixture
def tree(project):
    """Files of many sizes in nested folders, by path in the order of a mount's listings."""
    dice = random.Random(1)
    sizes = [0, 1, 4096, 20_000, 150_000, 700_000] * 6
    write(project, {f"d{n % 3}/e{n % 2}/f{n}": dice.randbytes(s) for n, s in enumerate(sizes)})
    with open(project / "d0/sparse", "wb") as file:
        file.seek(200_000)
        file.write(b"end")
    expected = {path: path.read_bytes() for path in walk(project)}
    ws = cowfs.Workspace.mount(project)
    return ws, {path: expected[path] for path in walk(project)}


def test_a_walk_reads_every_byte_right(tree):
    for path, content in tree[1].items():
        with path.open("rb", buffering=0) as file:
            assert b"".join(iter(lambda: file.read(5000), b"")) == content


@pytest.mark.parametrize("then", ["seal", "rollback"])
def test_what_was_read_ahead_does_not_outlive_its_tree(tree, then):
    ws, expected = tree
    paths = [path for path, content in expected.items() if content]
    for path in paths[10:]:
        path.write_bytes(b"second")
    if then == "rollback":
        ws.resolve(ws.checkpoint())
    for path in paths[:10]:
        assert path.read_bytes() == expected[path]
    if then == "rollback":
        ws.rollback("@~1")
    else:
        ws.resolve(ws.checkpoint())
    for path in paths[10:]:
        assert path.read_bytes() == (expected[path] if then == "rollback" else b"second")


@pytest.fixture
def large(project):
    content = random.Random(2).randbytes(24 << 20)
    write(project, {"large": content})
    return cowfs.Workspace.mount(project), content


def read_on(file, size):
    return b"".join(file.read(1 << 16) for _ in range(size >> 16))


def test_a_large_file_that_changes_ahead_of_its_reader_gives_its_new_content(large):
    ws, content = large
    with open(ws.path / "large", "r+b", buffering=0) as file:
        assert read_on(file, 8 << 20) == content[: 8 << 20]
        expected = bytearray(content[: 20 << 20])
        for offset in range(9 << 20, 16 << 20, 700_000):
            os.pwrite(file.fileno(), b"new", offset)
            expected[offset : offset + 3] = b"new"
        file.truncate(20 << 20)
        assert read_on(file, 16 << 20) == expected[8 << 20 :]


def test_damage_ahead_of_a_reader_fails_only_the_read_that_meets_it(large):
    ws, content = large
    at = 12 << 20
    for pack in ws.store.glob("packs/*.pack"):
        pack.write_bytes(pack.read_bytes().replace(content[at : at + 16], bytes(16)))
    with open(ws.path / "large", "rb", buffering=0) as file:
        assert read_on(file, 11 << 20) == content[: 11 << 20]
        with pytest.raises(OSError, match="Input/output error"):
            read_on(file, 2 << 20)
        file.seek(14 << 20)
        assert read_on(file, 10 << 20) == content[14 << 20 :]
