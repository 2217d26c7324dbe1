"""Short workloads that note what cowfs has promised, and the check that it kept its word.

They play the mount process's part in this process, without the kernel, so that every write and
sync can be recorded or made to fail.
"""

import os
import random
import shutil
import stat
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import cowfs
from cowfs import rows as tables
from cowfs.effects.guard import Edit
from cowfs.plain.folder import Folder
from cowfs.rows import MAIN, Label
from cowfs.steward.service import Service
from cowfs.steward.switch import Return, Switch
from cowfs.tree.branch import LiveBranch
from cowfs.tree.inode import ROOT
from cowfs.tree.sealed import SealedTree
from cowfs_store.store import Store
from support import write

FIRST = {"plan": b"draft", "src/main": b"print(1)\n" * 200, "src/old": b"old"}


def noise(size):
    return random.Random(size).randbytes(size)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@dataclass(frozen=True)
class Promises:
    states: tuple = (FIRST,)
    """The files must come back as one of these. The last is the newest."""
    checkpoints: tuple = ()
    """Ids that were handed out, each with its files."""
    findable: tuple = ()
    """Paths and contents that some checkpoint must hold, or the folder itself."""


class Scene:
    """A project and its store, both inside `top`."""

    def __init__(self, top):
        self.top, self.project, self.home = top, top / "project", top / "store"
        write(self.project, FIRST)
        self.promises = Promises()
        self.ws = self.branch = None

    @property
    def now(self):
        return self.promises.states[-1]

    def note(self, **changes):
        self.promises = replace(self.promises, **changes)

    @contextmanager
    def becoming(self, state):
        self.note(states=(*self.promises.states, state))
        yield

    def durable(self, checkpoint=None):
        self.note(states=(self.now,))
        if checkpoint:
            self.note(checkpoints=(*self.promises.checkpoints, (checkpoint.id, self.now)))
        return checkpoint

    def init(self):
        self.ws = cowfs.Workspace.init(self.project, store=self.home)
        self.first = self.durable(self.ws.resolve("@"))

    def edit_plain(self, files):
        """For preparation only: the user's own writes are not cowfs's to make durable."""
        write(self.project, files)
        self.note(states=(self.now | files,))

    def folder(self):
        return Folder(Store.open(self.home), self.ws.id)

    def hide(self):
        with self.folder() as folder:
            folder.hide()

    def open_branch(self):
        self.branch = LiveBranch(Store.open(self.home), self.ws.id, MAIN)
        return closing(self.branch)

    def append(self, name, data):
        files, name_bytes = self.branch.files, name.encode()
        if name not in self.now:
            with self.becoming(self.now | {name: b""}):
                files.create(ROOT, name_bytes, stat.S_IFREG | 0o644, os.getuid(), os.getgid())
        with self.becoming(self.now | {name: self.now[name] + data}):
            inode = files.lookup(ROOT, name_bytes)
            files.begin_write(inode.ino, inode.size, data)
            files.finish_write()

    def burst(self, count):
        for size in range(700, 700 + count):
            self.append("plan", noise(size))

    def rename(self, name, new_name):
        state = dict(self.now)
        state[new_name] = state.pop(name)
        with self.becoming(state):
            self.branch.files.rename(ROOT, name.encode(), ROOT, new_name.encode())

    def checkpoint(self, name=None):
        return self.durable(self.branch.checkpoint(Label(name=name)))

    def roll_back(self, checkpoint):
        before, target = self.now, dict(self.promises.checkpoints)[checkpoint.id]
        with self.becoming(target):
            if self.branch:
                done = Service(self.branch).switch(Switch(Return(checkpoint.id), Edit("rollback")))
            else:
                done = self.ws.rollback(checkpoint)
        self.durable()
        self.note(checkpoints=(*self.promises.checkpoints, (done.saved.id, before)))

    def close(self):
        """As when the process ends."""
        if self.ws or Store.exists(self.home):
            Store.open(self.home).close()
        self.ws = self.branch = None

    def verify(self, promises):
        """Recover as a user would, and compare with what was promised."""
        ws = cowfs.Workspace.init(self.project, store=self.home)
        ws.unmount()
        found = contents(self.project)
        held = self._every_checkpoint(ws)
        for path, data in promises.findable:
            assert any(files.get(path) == data for files in [found, *held.values()]), path
            found.pop(path, None)
        assert found in promises.states
        for checkpoint, files in promises.checkpoints:
            assert held.get(checkpoint) == files

    def _every_checkpoint(self, ws):
        """Reads every byte, so nothing in the catalogue may point to what was lost."""
        store, held = Store.open(self.home), {}
        with store.catalogue.reading(ws.id) as rows:
            kept = [row for row in rows.values(tables.CHECKPOINT) if not row.dropped]
        for checkpoint in kept:
            tree = SealedTree(store.forest, bytes.fromhex(checkpoint.root))
            files = (pair for pair in tree.walk(tree.inode(ROOT)) if pair[1].kind == stat.S_IFREG)
            held[checkpoint.id] = {os.fsdecode(path): tree.read(inode) for path, inode in files}
        return held


# Each prepares the scene, and returns the part that is put to the test.


def first_import(scene):
    return scene.init


def checkpoints(scene):
    scene.init()
    scene.hide()

    def act():
        with scene.open_branch():
            scene.append("plan", noise(1500))
            scene.branch.log.sync()
            scene.durable()
            scene.append("new", noise(700))
            scene.checkpoint()
            scene.rename("new", "plan")
            scene.checkpoint("named")
            scene.append("plan", noise(1100))

    return act


def seals(scene):
    scene.init()
    scene.hide()

    def act():
        with scene.open_branch():
            for size in 900, 1300:
                scene.append("plan", noise(size))
                scene.checkpoint()
                scene.append("plan", b"later")
                scene.branch.seal(compact=True)
                scene.durable()

    return act


def seals_of_unsynced_log(scene):
    """As in a stream. The segment goes on past each seal, and only a checkpoint syncs it."""
    scene.init()
    scene.hide()

    def act():
        with scene.open_branch():
            scene.append("plan", b"the first sync makes the branch's folder durable")
            scene.branch.seal(compact=True)
            scene.durable()
            for size in 900, 1300:
                scene.append("plan", noise(size))
                scene.branch.seal()
                scene.durable()
            scene.append("plan", noise(600))
            scene.checkpoint()

    return act


def recovery(scene):
    """The last mount was killed in the middle of a record."""
    scene.init()
    scene.hide()
    with scene.open_branch():
        scene.append("plan", noise(600))
        scene.checkpoint()
        scene.append("plan", noise(800))
        (segment,) = scene.branch.folder.glob("*.log")
        with segment.open("ab") as file:
            file.write(noise(2000))

    def act():
        with scene.open_branch():
            scene.durable()
            scene.append("plan", noise(100))
            scene.checkpoint()

    return act


def bursts(scene):
    """Enough changes in a row to go through the log's buffer, and to fill it."""
    scene.init()
    scene.hide()

    def act():
        with scene.open_branch():
            scene.burst(11)
            scene.checkpoint()
            scene.burst(6)
            scene.branch.seal(compact=True)
            scene.durable()
            scene.burst(6)
            scene.roll_back(scene.first)
            scene.burst(6)

    return act


def recovery_of_a_burst(scene):
    """The last mount was killed with its last changes only in the buffer."""
    scene.init()
    scene.hide()
    with scene.open_branch():
        scene.burst(7)
    scene.durable()

    def act():
        with scene.open_branch():
            scene.burst(6)
            scene.checkpoint()

    return act


def rollback(scene):
    scene.init()
    scene.hide()

    def act():
        with scene.open_branch():
            scene.append("plan", noise(900))
            scene.roll_back(scene.first)
            scene.append("after", b"the rollback")
            last = scene.checkpoint()
            scene.branch.seal()
            scene.append("plan", noise(600))  # This the rollback seals without a sync of the log.
            scene.roll_back(last)
            scene.append("plan", b"again")
            scene.checkpoint()

    return act


def hiding(scene):
    scene.init()
    return scene.hide


def revealing(scene):
    scene.init()
    scene.hide()
    with scene.open_branch():
        scene.append("new", noise(1200))
        scene.rename("plan", "renamed")
        scene.checkpoint()
        scene.branch.seal(compact=True)
    write(scene.project, {"stray": b"written beneath the mount"})
    scene.note(findable=(("stray", b"written beneath the mount"),))
    return scene.ws.unmount


def revealing_a_cleared_folder(scene):
    scene.init()
    scene.hide()
    shutil.rmtree(scene.project)
    scene.project.mkdir()
    return scene.ws.unmount


def plain_rollback(scene):
    scene.init()
    scene.edit_plain({"plan": noise(1200), "docs/new": b"never checkpointed"})
    return lambda: scene.roll_back(scene.first)


def collecting(scene):
    scene.init()
    for size in 3000, 4000, 5000:
        scene.edit_plain({"plan": noise(size), f"kept-{size}": noise(size + 1)})
        last = scene.ws.checkpoint()
    scene.note(checkpoints=())
    scene.durable(last)
    assert scene.ws.gc(keep_last=1, dry_run=True).freed_bytes > 7000
    return lambda: scene.ws.gc(keep_last=1)


WORKLOADS = [
    first_import,
    checkpoints,
    seals,
    seals_of_unsynced_log,
    recovery,
    bursts,
    recovery_of_a_burst,
    rollback,
    hiding,
    revealing,
    revealing_a_cleared_folder,
    plain_rollback,
    collecting,
]
