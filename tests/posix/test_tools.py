"""The tools that agents use work in a mount. Nothing here needs the network."""

import json
import os
import shutil
import sqlite3
import sys
import zipfile
from contextlib import closing

import pytest

from support import picture, sh, write


@pytest.fixture(autouse=True)
def only_in_mounts(driver):
    if driver == "disk":
        pytest.skip("the tools are known to work on a disk")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture
def awkward(tmp_path):
    """A plain folder with one of everything."""
    write(source := tmp_path / "source", {"deep/er/caf\u00e9": "1", "big": os.urandom(300_000)})
    sh("ln big hard; ln -s nowhere link; mkfifo pipe; mkdir empty; truncate -s 3M sparse", source)
    os.setxattr(source / "big", "user.note", b"kept")
    sh("chmod 400 big; chmod 2750 deep; touch -d @1000 deep/er", source)
    return source


def test_git_clones_packs_and_adds_worktrees(folder):
    need("git")
    write(folder, {f"origin/src/{number}.txt": f"{number}\n" for number in range(20)})
    script = """
        git -C origin init -qb main; git -C origin add .; git -C origin commit -qm first
        git clone -q origin copy; cd copy
        git worktree add -qb side ../side
        echo changed >../side/src/1.txt; git -C ../side commit -qam second
        git merge -q side; git gc -q --prune=now; git fsck --strict
        git status --porcelain; git log --format=%s; cat src/1.txt
    """
    assert sh(script, folder).stdout == "second\nfirst\nchanged\n"


def test_pip_installs_into_a_virtualenv(folder):
    pytest.importorskip("pip")
    with zipfile.ZipFile(folder / "greet-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet.py", "def main(): print('hello')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"greet-1.dist-info/{name}", text)
    script = f"""
        {sys.executable} -m venv --without-pip .venv
        {sys.executable} -m pip --python .venv/bin/python install -q --no-index greet-*.whl
        .venv/bin/greet
    """
    assert sh(script, folder).stdout == "hello\n"


def test_npm_installs_a_package_with_its_command(folder):
    need("npm", "tar")
    manifest = json.dumps({"name": "greet", "version": "1.0.0", "bin": "cli.js"})
    program = "#!/usr/bin/env node\nconsole.log('hello')"
    write(folder, {"package/package.json": manifest, "package/cli.js": program})
    write(folder, {"app/package.json": "{}"})
    script = """
        tar czf greet.tgz package; cd app
        npm install --offline --no-audit --no-update-notifier --cache ../cache ../greet.tgz >&2
        node_modules/.bin/greet
    """
    assert sh(script, folder).stdout == "hello\n"


def test_make_rebuilds_only_what_changed(folder):
    need("make", "cc")
    main = "int answer(void); int main(void) { return answer(); }"
    write(folder, {"main.c": main, "answer.c": "int answer(void) { return 1; }"})
    write(folder, {"Makefile": "main: main.o answer.o\n"})
    sh("make -j2; make -q; sed -i s/1/42/ answer.c", folder)
    rebuilt = sh("make", folder).stdout
    assert "answer.c" in rebuilt and "main.c" not in rebuilt
    assert sh("./main", folder, check=False).returncode == 42


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_sqlite_takes_writers_from_several_processes(folder, journal):
    need("sqlite3")
    script = f"""
        sqlite3 db 'pragma journal_mode={journal}; create table t(x)'
        for writer in 1 2 3; do
            yes 'insert into t values(randomblob(5000));' | head -10 |
                sqlite3 -cmd '.timeout 60000' db &
        done; wait; sqlite3 db vacuum
    """
    sh(script, folder)
    with closing(sqlite3.connect(folder / "db")) as database:
        assert database.execute("select count(*) from t").fetchall() == [(30,)]
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_tar_carries_everything_in_and_out(folder, awkward, tmp_path):
    need("tar")
    (back := tmp_path / "back").mkdir()
    for source, destination in (awkward, folder), (folder, back):
        sh(f"tar cS --format=pax --xattrs . | tar xp --xattrs -C {destination}", source)
    assert picture(folder) == picture(back) == picture(awkward)


def test_rsync_copies_everything_and_then_finds_nothing_to_do(folder, awkward):
    need("rsync")
    write(folder, {"big": "outdated", "surplus/f": ""})
    command = f"rsync -aHXSi --modify-window=-1 --delete {awkward}/ ."
    sh(command, folder)
    assert picture(folder) == picture(awkward)
    assert sh(command, folder).stdout == ""
