"""Noticing steps that keep multiplying the files' size, as a backup into itself does."""

from collections import Counter
from contextlib import suppress
from itertools import accumulate, groupby, islice, pairwise

import msgspec

from cowfs.client.branch import Branch
from cowfs.errors import Damaged
from cowfs.history import refs
from cowfs.history.diff import deltas
from cowfs.history.sizes import growth
from cowfs.text import printable, size, some
from cowfs.tree.sealed import SealedTree

_CHECKPOINTS, _TREES = 40, 12
_FACTOR, _TIMES = 1.25, 3
_LEAST = 1 << 20
"""Smaller sizes multiply in any new project."""


def swelling(here: Branch) -> str | None:
    """A warning that names the paths, if recent steps have kept multiplying the files' size."""
    return swelling_up_to(here, here.find("@").id)


def swelling_up_to(here: Branch, head: str) -> str | None:
    with here.rows() as rows:
        line = islice(refs.lineage(rows, head), _CHECKPOINTS)
        roots = [root for root, _ in groupby(c.root for c in line if c.root)]
    roots = roots[:_TREES][::-1]
    with suppress(Damaged):  # Whatever reads those files reports it.
        sizes = _sizes(here, roots) if len(roots) > _TIMES else []
        steps = [
            at for at, (a, b) in enumerate(pairwise(sizes)) if a >= _LEAST and b >= a * _FACTOR
        ]
        if len(steps) >= _TIMES and sizes[-1] >= sizes[steps[-1]] * _FACTOR:
            paths = _grown(_tree(here, roots[steps[0]]), _tree(here, roots[-1]))
            return (
                f"{len(steps)} recent steps have multiplied the files' size, from "
                f"{size(sizes[steps[0]])} to {size(sizes[-1])}: {some(paths)}. If a backup or "
                "a bundle is saved into what it copies, put it outside the workspace."
            )
    return None


def _sizes(here: Branch, roots: list[str]) -> list[int]:
    """Of each tree, or nothing if too few steps grew for it to matter.

    A file keeps what has been measured, so each step is compared once, and the whole tree is
    read only the first time that it matters.
    """
    file, known = here.access.home / "sizes", dict[str, int]()
    with suppress(OSError, msgspec.MsgspecError):
        known = msgspec.json.decode(file.read_bytes(), type=dict[str, int])

    def between(old: str, new: str) -> int:
        found = known.get(old + new)
        return growth(_tree(here, old), _tree(here, new)).bytes if found is None else found

    steps = {old + new: between(old, new) for old, new in pairwise(roots)}
    added = list(accumulate((steps[old + new] for old, new in pairwise(roots)), initial=0))
    anchor = next((at for at, root in enumerate(roots) if root in known), None)
    if anchor is None and sum(step >= _LEAST * (_FACTOR - 1) for step in steps.values()) >= _TIMES:
        anchor = 0
    sizes = []
    if anchor is not None:
        whole = known.get(roots[anchor]) or _tree(here, roots[anchor]).totals()[1]
        sizes = [whole - added[anchor] + more for more in added]
    if (learnt := steps | dict(zip(roots, sizes, strict=False))) != known:
        with suppress(OSError):
            file.write_bytes(msgspec.json.encode(learnt))
    return sizes


def _tree(here: Branch, root: str) -> SealedTree:
    return SealedTree(here.store.forest, bytes.fromhex(root))


def _grown(old: SealedTree, new: SealedTree) -> list[str]:
    """The entries of the top folder that account for most of it, the largest first."""
    sizes = Counter[bytes]()
    for path, *inodes in deltas(old, new):
        before, after = (inode.size if inode and not inode.is_folder else 0 for inode in inodes)
        sizes[b"".join(path.partition(b"/")[:2])] += after - before
    large = (entry for entry in sizes.most_common() if entry[1] * 20 >= max(sizes.values()))
    return [f"{printable(name)} (+{size(added)})" for name, added in large]
