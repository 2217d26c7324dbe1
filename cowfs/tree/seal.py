"""Move log into the store, giving each checkpoint in it a root."""

from msgspec import structs

from cowfs import rows as tables
from cowfs.errors import Damaged, NotFound
from cowfs.rows import BranchRow, Checkpoint
from cowfs.tree.fold import fold
from cowfs.tree.layer import Layer
from cowfs.tree.records import Mark
from cowfs.tree.sealed import SealedTree
from cowfs.tree.segments import Segment, open_segments, read_entries
from cowfs_store.store import Store


def seal(store: Store, workspace: str, name: str, end: int) -> None:
    """Seal a branch's log up to `end`. After a crash none or all of it has happened."""
    with store.objects.writing():
        while True:
            with store.catalogue.reading(workspace) as rows:
                branch = tables.get_branch(rows, name)
            if branch.sealed >= end:
                return
            _try_to_seal(store, workspace, branch, end)


def _try_to_seal(store: Store, workspace: str, branch: BranchRow, end: int) -> None:
    """Does nothing if another got there first: the sealer of a killed mount finishes its job."""
    log = open_segments(tables.branch_folder(store, branch))
    try:
        layer, checkpoints = _replay(store, branch, log, end)
        root = fold(layer).root
    finally:  # A failure's traceback would keep them open, and so on the disk once deleted.
        for segment in log:
            segment.close()
    with store.publishing(workspace) as rows:
        current = tables.get_branch(rows, branch.name)
        if current.id != branch.id:
            raise NotFound(f"Branch {branch.name!r} has been deleted.", hint="Open it again.")
        if (current.sealed, current.root) != (branch.sealed, branch.root):
            return
        head = current.head
        for checkpoint in checkpoints:
            tables.add_checkpoint(rows, checkpoint)
            head = checkpoint.id if checkpoint.moves_head else head
        sealed = structs.replace(
            current, head=head, root=root, sealed=end, next_inode=layer.next_inode
        )
        rows.put(tables.BRANCH, branch.name, sealed)


def _replay(
    store: Store, branch: BranchRow, log: list[Segment], end: int
) -> tuple[Layer, list[Checkpoint]]:
    """What follows the last checkpoint, and the checkpoints with their roots."""
    layer = Layer(SealedTree(store.forest, branch.root), branch.next_inode)
    position, checkpoints = branch.sealed, []
    for record, payload, position in read_entries(log, branch.sealed):
        if isinstance(record, Mark):
            tree = fold(layer)
            checkpoints.append(structs.replace(record.checkpoint, root=tree.root.hex()))
            layer = Layer(tree, layer.next_inode)
        else:
            layer.apply(record, payload)
        if position == end:
            return layer, checkpoints
    folder = tables.branch_folder(store, branch)
    raise Damaged(f"The log in {folder} is damaged at position {position}.")
