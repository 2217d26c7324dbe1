"""Stores of this format stay readable, and later ones are left alone."""

import gc
import os
import random
import tarfile
from pathlib import Path

import pytest

import cowfs
from cowfs import rows as tables
from cowfs_store.store import FORMAT, Store
from support import cli, picture, write


@pytest.fixture
def old(tmp_path, store_path, project):
    """The workspace that `make_fixture.py` left, pointed at `project`."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Store.open(store_path).catalogue.writing() as rows:
        (workspace,) = rows.values(tables.WORKSPACE)
        tables.update_workspace(rows.within(workspace.id), path=bytes(project))
    return cowfs.Workspace.init(project)


def test_a_format_1_store_gives_back_its_files_from_packs_and_log(old, project):
    old.unmount()

    logged = project / "logged"
    assert logged.read_bytes() == b"only\0in the log"
    assert (logged.stat().st_mode, logged.stat().st_mtime) == (0o100750, 1)
    assert logged.samefile(project / "twin") and os.getxattr(logged, "user.note") == b"kept"
    assert (project / "link").read_text() == "final\nafter\n"
    assert (project / "long").read_text().split() == [str(n % 1000) for n in range(300_000)]
    assert (project / "src/café.txt").read_text() == "accents\n"
    assert all((project / f"src/{n}").read_text() == f"{n}\n" for n in range(70))
    assert (project / "pipe").is_fifo() and (project / "empty").is_dir()
    assert len(os.listdir(project)) == 8


def test_a_format_1_store_gives_back_its_history(old):
    first = old.resolve("first")
    assert (first.message, first.meta) == ("the first", {"key": "value"})
    assert old.cat(first, "noise") == random.Random(1).randbytes(2000)
    plans = [old.cat(ref, "plan.md") for ref in ("first", "second", "attempt", "unsealed")]
    assert plans == [b"draft\n", b"final\n", b"final\n", b"final\n"]
    assert old.effects.once("invoice:42", lambda *_: pytest.fail("it was repeated")) == "sent"
    assert old.fsck().ok


@pytest.mark.parametrize("command", ["status", "mount", "checkpoint", "gc", "fsck"])
def test_a_newer_format_is_refused_and_left_untouched(plain_ws, project, store_path, command):
    write(store_path, {"format": f"cowfs store {FORMAT + 1}\n"})
    before = picture(store_path)
    refusal = cli(command, cwd=project, status=1).stderr
    assert f"format {FORMAT + 1}" in refusal and "Upgrade cowfs" in refusal
    assert picture(store_path) == before


def test_a_store_without_its_catalogue_is_not_taken_for_an_empty_one(plain_ws, project, store_path):
    (store_path / "catalogue.mdb").unlink()
    assert "catalogue.mdb is missing" in cli("gc", cwd=project, status=1).stderr
    assert not (store_path / "catalogue.mdb").exists()


def test_a_store_opens_again_while_a_part_of_it_is_still_in_use(store_path):
    objects = Store.open(store_path).objects
    assert Store.open(store_path).objects is objects

    with Store.open(store_path).catalogue.writing() as rows:
        rows.put(tables.NAME, "key", "value")
    del objects
    gc.collect()
    with Store.open(store_path).catalogue.reading() as again:
        assert again.get(tables.NAME, "key") == "value"
