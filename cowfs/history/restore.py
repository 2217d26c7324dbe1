"""Carry some paths of one tree into another."""

from collections.abc import Iterable, Sequence

from cowfs.history.diff import Delta, real_deltas
from cowfs.tree.editor import Editor
from cowfs.tree.sealed import SealedTree


def carry(onto: SealedTree, source: SealedTree, deltas: Iterable[Delta], floor: int) -> SealedTree:
    """Give each delta's path its `new` state, which is an inode of `source`.

    New inodes are numbered from `floor` up. Call inside `Objects.writing`.
    """
    editor = Editor(onto, floor)
    for path, _, inode in deltas:
        if inode is None:
            editor.remove(path)
        else:
            editor.copy(path, source, inode)
    return editor.finish()


def restore(now: SealedTree, source: SealedTree, paths: Sequence[bytes], floor: int) -> SealedTree:
    return carry(now, source, real_deltas(now, source, paths), floor)
