"""Write `format-1.tar.xz`: a small store that every later version must open.

Run `python tests/format/make_fixture.py`. Do not run it again once the format is released.
"""

import os
import random
import shutil
import stat
import tarfile
from contextlib import closing
from pathlib import Path

import cowfs
from cowfs import rows as tables
from cowfs.rows import MAIN, Label
from cowfs.tree import log
from cowfs.tree.branch import LiveBranch
from cowfs.tree.filesystem import FALLOC_KEEP_SIZE, FALLOC_PUNCH_HOLE
from cowfs.tree.inode import ROOT
from cowfs_store.store import Store

FIXTURE = Path(__file__).with_name("format-1.tar.xz")
NEUTRAL = "/tmp/cowfs-format-1"


def import_and_edit(project: Path, home: Path) -> cowfs.Workspace:
    (project / "src").mkdir(parents=True)
    (project / "empty").mkdir()
    (project / "plan.md").write_text("draft\n")
    (project / "src/café.txt").write_text("accents\n")
    (project / "noise").write_bytes(random.Random(1).randbytes(2000))
    (project / "long").write_text("".join(f"{number % 1000}\n" for number in range(300_000)))
    (project / "link").symlink_to("plan.md")
    os.mkfifo(project / "pipe")
    for number in range(70):  # Enough for a tree of two levels.
        (project / f"src/{number}").write_text(f"{number}\n")
    ws = cowfs.Workspace.init(project, store=home)
    ws.checkpoint("first", message="the first", meta={"key": "value"})
    (project / "plan.md").write_text("final\n")
    ws.checkpoint("second")
    ws.fork("attempt")
    ws.effects.once("invoice:42", lambda *_: "sent")
    return ws


def leave_a_log(store: Store, workspace: str) -> None:
    """One record of every kind, as a killed mount would leave them."""
    with closing(LiveBranch(store, workspace, MAIN)) as branch:
        files = branch.files
        new = files.create(ROOT, b"draft", stat.S_IFREG | 0o644, 0, 0).ino
        files.write(new, 0, b"only in the log")
        files.allocate(new, 4, 1, FALLOC_PUNCH_HOLE | FALLOC_KEEP_SIZE)
        files.set_attributes(new, mode=0o750, mtime=1_000_000_000)
        files.set_xattr(new, b"user.note", b"kept")
        files.rename(ROOT, b"draft", ROOT, b"logged")
        files.link(new, ROOT, b"twin")
        removed = files.nodes.remember(files.lookup(ROOT, b"noise").ino)
        files.remove(ROOT, b"noise", folder=False)
        files.write(removed, 0, b"to a file with no name")
        branch.checkpoint(Label(name="unsealed"))
        log.BURST = 0  # The second of these is only in the buffer.
        for offset, data in (6, b"aft"), (9, b"er\n"):
            files.write(files.lookup(ROOT, b"plan.md").ino, offset, data)
    with store.catalogue.writing(workspace) as rows:
        tables.update_workspace(rows, phase="hidden")


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if member.name.endswith(("-lock", "/reserve", "/stamps")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def make(destination: Path) -> None:
    # LMDB keeps old values in its file, so the path has to be a neutral one from the start.
    top = Path(NEUTRAL)
    top.mkdir()
    try:
        ws = import_and_edit(top / "project", top / "store")
        leave_a_log(Store.open(ws.store), ws.id)
        with tarfile.open(destination, "w:xz") as archive:
            archive.add(ws.store, "store", filter=anonymous)
    finally:
        shutil.rmtree(top)


if __name__ == "__main__":
    make(FIXTURE)
