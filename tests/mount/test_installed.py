"""The main job from a wheel outside the checkout, as root and as an ordinary user."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from conftest import force_unmount_below
from support import AS_NOBODY, NOBODY, picture, sh

CHECKOUT = Path(__file__).parents[2]

PROJECT = """
git init -q project; cd project; mkdir -p src node_modules/.bin node_modules/pkg
echo 'print(1)' > src/app.py; printf '.venv\nnode_modules\n' > .gitignore
echo js > node_modules/pkg/cli.js; ln -s ../pkg/cli.js node_modules/.bin/cli
chmod 555 node_modules/.bin
"$PYTHON" -m venv --without-pip .venv; git add .; git commit -qm start
"""
MAIN_JOB = """
cowfs mount project && cd project
cowfs checkpoint good
chmod 755 node_modules/.bin; git clean -xfd; rm -rf .git src
cowfs rollback good
git fsck; .venv/bin/python src/app.py
cd .. && cowfs unmount project
"""
FORKS = """
cowfs mount project && cd project
cowfs fork try; cowfs fork seen ../seen; here=$PWD
cowfs run --branch try -- sh -ec "echo 'print(2)' > $here/src/app.py
cowfs branch list | grep '^. try'"
cowfs run --branch seen -- touch "$here/new"; test -e ../seen/new; test ! -e new; grep 1 src/app.py
cowfs merge try; grep 2 src/app.py; cowfs branch delete seen
cowfs mount --at good ../seen; grep 1 ../seen/src/app.py; cowfs unmount ../seen; cowfs rollback good
cd .. && cowfs unmount project
"""
READ_ONLY_FILES = """
cowfs mount project && cd project
(umask 222; echo x > ro); if echo y >> ro; then exit 1; fi; test "$(cat ro)" = x; rm -f ro
git clone -q --no-local . copy; git -C copy gc -q; git -C copy fsck
echo hidden > none; chmod 0 none; mkdir -p cache/mod; echo go > cache/mod/f; chmod -R a-w cache
cd .. && cowfs unmount project && cd project
test "$(stat -c %a none cache cache/mod | xargs)" = "0 555 555"
cowfs rollback good; cd ..
mkdir closed; echo x > closed/secret; chmod 0 closed/secret
if cowfs mount closed 2> message; then exit 1; fi; grep "Cannot read 'secret'" message
if PATH=$PWD/site/bin cowfs mount project 2> message; then exit 1; fi; grep fuse3 message
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    sh(f"python -m hatchling build -t wheel -d {folder}", CHECKOUT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def scratch():
    """Unlike `tmp_path`, another user can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="cowfs-test-")).resolve()
    yield folder
    force_unmount_below(folder)
    sh(f"chmod -R u+rwx {folder}", "/")
    shutil.rmtree(folder)


@pytest.mark.parametrize("user", ["current", "ordinary"])
def test_the_main_job_works_from_a_wheel(wheel, scratch, user):
    sh(f"python -m pip install -q --no-deps --no-index --target site {wheel}", scratch)
    python, libraries = Path(sys._base_executable).resolve(), sysconfig.get_path("purelib")
    shell, switching = ["bash", "-ec"], user == "ordinary" and os.geteuid() == 0
    if switching:
        python = scratch / "own/python" / python.relative_to(Path(sys.base_prefix).resolve())
        libraries = scratch / "own/libraries"
        shell = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        shell += ["bash", "-ec", AS_NOBODY, scratch]
        os.chown(scratch, NOBODY, NOBODY)
    launcher = scratch / "site/bin/cowfs"
    launcher.write_text(f"#!{python}\n" + launcher.read_text().partition("\n")[2])
    environment = os.environ | {
        "PATH": f"{launcher.parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHON": str(python),
        "PYTHONPATH": f"{scratch}/site:{libraries}",
        "LD_LIBRARY_PATH": f"{python.parents[1]}/lib",
        "HOME": str(scratch),
        "COWFS_HOME": f"{scratch}/store",
    }
    where = """"$PYTHON" -c 'import cowfs; print(cowfs.__file__)' | grep "^$PWD/site/"\n"""
    script = f"({PROJECT}); cp -a project before\n{where}{MAIN_JOB}"
    script += FORKS + READ_ONLY_FILES if user == "ordinary" else ""
    done = subprocess.run(
        [*shell, script], cwd=scratch, env=environment, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert picture(scratch / "project") == picture(scratch / "before")
