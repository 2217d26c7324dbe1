from stat import S_IFDIR
from types import SimpleNamespace

from cowfs.tree.ahead import _files_after
from cowfs.tree.inode import Inode


def test_a_walk_ends_in_a_damaged_tree_whose_folder_contains_itself():
    folder, steps = Inode(2, S_IFDIR, 0, 0, 0, 0, 0), iter(range(10_000))
    folder.links = ((2, b"loop"),)

    def inode(_):
        next(steps)  # Fails the test where the mount would hang.
        return folder

    tree = SimpleNamespace(inode=inode, listing=lambda *_: iter(()))
    assert not list(_files_after(tree, 2))
