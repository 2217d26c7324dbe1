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
