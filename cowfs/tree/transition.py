"""What a change of tree means for the nodes that the kernel holds."""

from collections.abc import Iterable
from stat import S_IFREG

from cowfs.tree.inode import Inode, Link
from cowfs.tree.nodes import INODE_MASK, Nodes, Replaced
from cowfs.tree.sealed import SealedTree
from cowfs.tree.touched import Item, touched


class Transition:
    """Worked out before the switch commits, since reading trees can fail and `apply` cannot."""

    def __init__(self, nodes: Nodes, old: SealedTree, new: SealedTree) -> None:
        self.nodes, self.old, self.new = nodes, old, new
        self.entries: set[Link] = set()
        """Names, by their folder's node id, that the kernel must look up again."""
        self.folders: set[int] = set()
        """Nodes whose attributes and listing are out of date."""
        self.attributes: set[int] = set()
        """Nodes whose content is the same, and whose attributes are not."""
        self.replaced: Replaced = {}
        self.arrivals: list[Item] = []
        self.changed = touched(old, new, self.arrivals)
        for link in self.changed.entries:
            self._expire(link)
        for ino in self.changed.inodes:
            node = nodes.id_of(ino)
            if node not in nodes.references:
                continue
            before, after = old.find(ino), new.find(ino)
            if before is None:
                self.replaced[node] = None
            elif after and old.same_layout(before, new, after):
                (self.folders if after.is_folder else self.attributes).add(node)
            else:
                self._replace(before)

    def detach_also(self, held: Iterable[int]) -> None:
        """Cut these files off from those who hold them open, though their content is unchanged."""
        for node in held:
            ino = node & INODE_MASK
            live = node == self.nodes.id_of(ino) and node not in self.replaced
            if live and (inode := self.old.find(ino)) and inode.kind == S_IFREG:
                self._replace(inode)

    def apply(self) -> None:
        self.nodes.switch(self.replaced)

    def _replace(self, inode: Inode) -> None:
        if orphan := self.nodes.copy_out(self.old, inode):
            self.replaced[orphan[0].ino] = orphan
            for link in inode.links:
                self._expire(link)

    def _expire(self, link: Link) -> None:
        folder = self.nodes.id_of(link[0])
        if folder in self.nodes.references:
            self.entries.add((folder, link[1]))
            self.folders.add(folder)
