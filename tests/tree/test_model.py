"""The tree against a plain model, across checkpoints, seals, rollbacks and reopenings."""

import copy
import errno
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from stat import S_IFDIR, S_IFLNK, S_IFREG

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import cowfs
from cowfs.effects.guard import Edit
from cowfs.history.diff import real_deltas
from cowfs.rows import Label
from cowfs.steward.switch import Return, Switch, switch
from cowfs.tree import filesystem
from cowfs.tree.branch import LiveBranch
from cowfs.tree.inode import ROOT
from cowfs.tree.sealed import SealedTree, join
from cowfs_store.store import Store

NAMES = st.sampled_from([b"a", b"b", b"c", b"\xff\n"])
PICK = st.integers(0, 100)
SIZES = st.sampled_from([0, 1, 100, 5000, 20_000, 131_072, 140_000, 400_000])


@dataclass(eq=False)
class Item:
    mode: int
    data: bytearray = field(default_factory=bytearray)
    children: dict = field(default_factory=dict)

    def walk(self, path=b""):
        yield path, self
        for name, child in sorted(self.children.items()):
            yield from child.walk(join(path, name))

    def flat(self):
        return {path: (item.mode, bytes(item.data)) for path, item in self.walk()}

    def put(self, offset, data):
        self.data.extend(bytes(max(offset - len(self.data), 0)))
        self.data[offset : offset + len(data)] = data


class Machine(RuleBasedStateMachine):
    def __init__(self, scratch):
        super().__init__()
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self.model = Item(folder.stat().st_mode)
        workspace = cowfs.Workspace.init(folder)
        self.branch = LiveBranch(Store.open(workspace.store), workspace.id, "main")
        self.checkpoints = {self.branch.head.id: copy.deepcopy(self.model)}
        self.orphans = {}
        self.dice = random.Random(0)
        for name in b"a", b"b":
            self.create(0, name, S_IFREG)

    def teardown(self):
        """Each checkpoint still holds what it did, and differences between them are exact."""
        self.branch.seal()
        store, previous = self.branch.store, None
        for checkpoint, model in self.checkpoints.items():
            with store.catalogue.reading(self.branch.workspace) as rows:
                root = cowfs.rows.get_checkpoint(rows, checkpoint).root
            tree, expected = SealedTree(store.forest, bytes.fromhex(root)), model.flat()
            found = {
                path: (inode.mode, b"" if inode.is_folder else inode.target or tree.read(inode))
                for path, inode in tree.walk(tree.inode(ROOT))
            }
            assert found == expected
            if previous:
                changed = {path for path, _ in previous[1].items() ^ expected.items()}
                assert {delta.path for delta in real_deltas(previous[0], tree)} == changed
            previous = tree, expected
        self.branch.close()

    @property
    def files(self):
        return self.branch.files

    def node(self, path):
        ino = ROOT
        for name in filter(None, path.split(b"/")):
            ino = self.files.lookup(ino, name).ino
        return self.files.nodes.id_of(ino)

    def choose(self, pick, *kinds):
        found = [pair for pair in self.model.walk() if pair[1].mode & 0o170000 in kinds]
        path, item = found[pick % len(found)] if found else (None, None)
        return (self.node(path) if item else None), item

    @rule(pick=PICK, name=NAMES, kind=st.sampled_from([S_IFREG, S_IFDIR, S_IFLNK]))
    def create(self, pick, name, kind):
        node, folder = self.choose(pick, S_IFDIR)
        target = b"target" if kind == S_IFLNK else b""
        if name in folder.children:
            with pytest.raises(FileExistsError):
                self.files.create(node, name, kind | 0o700, 0, 0, 0, target)
        else:
            self.files.create(node, name, kind | 0o700, 0, 0, 0, target)
            folder.children[name] = Item(kind | 0o700, bytearray(target))

    @rule(pick=PICK, edits=st.lists(st.tuples(SIZES, SIZES), min_size=1, max_size=3))
    def write(self, pick, edits):
        node, file = self.choose(pick, S_IFREG)
        for offset, size in edits if file else ():
            self.files.write(node, offset, data := self.dice.randbytes(size + 1))
            file.put(offset, data)

    @rule(pick=PICK, size=SIZES, mode=st.sampled_from([0o600, 0o755]))
    def truncate_and_chmod(self, pick, size, mode):
        node, file = self.choose(pick, S_IFREG)
        if file:
            self.files.set_attributes(node, mode=mode, size=size)
            file.mode, file.data = S_IFREG | mode, file.data[:size].ljust(size, b"\0")

    @rule(pick=PICK, offset=SIZES, size=SIZES)
    def punch(self, pick, offset, size):
        node, file = self.choose(pick, S_IFREG)
        if file:
            mode = filesystem.FALLOC_PUNCH_HOLE | filesystem.FALLOC_KEEP_SIZE
            self.files.allocate(node, offset, size, mode)
            file.data[offset : offset + size] = bytes(len(file.data[offset : offset + size]))

    @rule(pick=PICK, start=SIZES, to=SIZES, size=SIZES)
    def copy_range(self, pick, start, to, size):
        (node, source), (to_node, file) = (self.choose(n, S_IFREG) for n in (pick, pick + 1))
        if file is not source and (done := self.files.copy_range(node, start, to_node, to, size)):
            file.put(to, source.data[start : start + done])

    @rule(pick=PICK, where=PICK, name=NAMES)
    def link(self, pick, where, name):
        (node, file), (parent, folder) = self.choose(pick, S_IFREG), self.choose(where, S_IFDIR)
        if file and name not in folder.children:
            self.files.link(node, parent, name)
            folder.children[name] = file

    @rule(pick=PICK, name=NAMES)
    def remove_while_open(self, pick, name):
        parent, folder = self.choose(pick, S_IFDIR)
        if (item := folder.children.get(name)) is None:
            return
        if item.children:
            with pytest.raises(OSError, match="not empty"):
                self.files.remove(parent, name, folder=True)
            return
        inode = self.files.lookup(parent, name)
        if inode.kind == S_IFREG and len(inode.links) == 1:
            self.orphans[self.files.nodes.remember(inode.ino)] = bytes(item.data)
        self.files.remove(parent, name, folder=inode.is_folder)
        del folder.children[name]

    @rule(pick=PICK, name=NAMES, where=PICK, new_name=NAMES, exchange=st.booleans())
    def rename(self, pick, name, where, new_name, exchange):
        (parent, source), (new_parent, folder) = (self.choose(n, S_IFDIR) for n in (pick, where))
        moved, occupant = source.children.get(name), folder.children.get(new_name)
        if moved is None or moved is occupant:
            return
        refused = any(item is folder for _, item in moved.walk())
        if exchange:
            refused |= not occupant or any(item is source for _, item in occupant.walk())
        elif occupant:
            refused |= bool(occupant.children or (moved.mode ^ occupant.mode) & S_IFDIR)
        try:
            self.files.rename(parent, name, new_parent, new_name, 2 * exchange)
        except OSError as error:
            assert refused, errno.errorcode[error.errno]
            return
        assert not refused
        folder.children[new_name] = source.children.pop(name)
        if exchange:
            source.children[name] = occupant

    @rule(seal=st.booleans())
    def checkpoint(self, seal):
        self.checkpoints[self.branch.checkpoint(Label()).id] = copy.deepcopy(self.model)
        if seal:
            self.branch.seal()

    @rule(pick=PICK, offset=SIZES, name=NAMES)
    def change_while_sealing(self, pick, offset, name):
        def meanwhile(*_):
            self.write(pick, [(offset, 5000)])
            self.remove_while_open(pick, name)
            self.create(pick, name, S_IFREG)
            self.matches_the_model()
            return False

        self.branch.sealer = meanwhile
        self.branch.seal(background=True)
        self.branch.sealer = None

    @rule(pick=PICK)
    def rollback(self, pick):
        target = list(self.checkpoints)[pick % len(self.checkpoints)]
        with self.branch.paused():
            done, _ = switch(self.branch, Switch(Return(target), Edit("rollback")))
        self.checkpoints[done.saved.id] = self.model
        self.model = copy.deepcopy(self.checkpoints[target])

    @rule()
    def reopen(self):
        self.branch.close()
        self.branch = LiveBranch(self.branch.store, self.branch.workspace, "main")
        self.orphans = {}

    @invariant()
    def matches_the_model(self):
        items = list(self.model.walk())
        for path, item in items:
            inode = self.files.inode(node := self.node(path))
            assert inode.mode == item.mode
            if inode.is_folder:
                assert sorted(name for _, name, _ in self.files.listing(node)) == sorted(
                    item.children
                )
            else:
                assert (inode.target or self.files.read(node, 0, 1 << 30)) == item.data
                assert len(inode.links) == sum(other is item for _, other in items)
        for node, data in self.orphans.items():
            assert self.files.read(node, 0, 1 << 30) == data


def test_the_tree_matches_a_model(tmp_path):
    run_state_machine_as_test(
        lambda: Machine(tmp_path), settings=settings(max_examples=60, stateful_step_count=50)
    )
