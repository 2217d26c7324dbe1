"""A copy-on-write Merkle B-tree from bytes to bytes. A tree is named by its root's digest."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import itemgetter, ne

import msgspec

from cowfs_store.chunks import DIGEST_SIZE, Digest
from cowfs_store.errors import Damaged
from cowfs_store.objects import Objects

Update = tuple[bytes, bytes | None]  # None deletes the key.
Difference = tuple[bytes, bytes | None, bytes | None]

_MAX_ITEMS = 64
_MIN_ITEMS = 12
_MAX_BYTES = 16 << 10
_MAX_LEVEL = 16
_CACHED_NODES = 2048  # In each of two generations: about 50 MB in all.


class Node(msgspec.Struct, array_like=True, gc=False):
    """Level 0 holds values. Above it, each value is a child's digest under its first key."""

    level: int
    keys: list[bytes]
    values: list[bytes]


_encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(Node)
_key_of = itemgetter(0)


def decode_node(data: bytes) -> Node:
    try:
        node = _decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Damaged(f"A tree node is malformed: {error}.") from error
    if len(node.keys) != len(node.values) or not 0 <= node.level <= _MAX_LEVEL:
        raise Damaged("A tree node is malformed.")
    if node.level and set(map(len, node.values)) != {DIGEST_SIZE}:
        raise Damaged("A tree node has malformed children.")
    return node


class Forest:
    """All the trees of one store, behind one bounded cache of nodes."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._young: dict[Digest, Node] = {}
        self._old: dict[Digest, Node] = {}

    def node(self, digest: Digest) -> Node:
        node = self._young.get(digest)
        if node is None:
            node = self._old.get(digest) or decode_node(self.objects.get(digest))
            self._cache(digest, node)
        return node

    def drop_cache(self) -> None:
        self._young, self._old = {}, {}

    def empty(self) -> Digest:
        return self._save(Node(0, [], []))

    def leaf(self, root: Digest, key: bytes) -> Node:
        """The only leaf that could hold `key`."""
        node = self.node(root)
        while node.level:
            node = self.node(node.values[bisect_right(node.keys, key, 1) - 1])
        return node

    def get(self, root: Digest, key: bytes) -> bytes | None:
        leaf = self.leaf(root, key)
        at = bisect_left(leaf.keys, key)
        return leaf.values[at] if at < len(leaf.keys) and leaf.keys[at] == key else None

    def items(self, root: Digest, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The items with `start <= key < end`, in order."""
        node = self.node(root)
        stop = bisect_left(node.keys, end)
        if node.level:
            for child in node.values[bisect_right(node.keys, start, 1) - 1 : stop]:
                yield from self.items(child, start, end)
        else:
            first = bisect_left(node.keys, start)
            yield from zip(node.keys[first:stop], node.values[first:stop], strict=True)

    def last_key(self, root: Digest) -> bytes:
        node = self.node(root)
        while node.level:
            node = self.node(node.values[-1])
        return node.keys[-1]

    def update(self, root: Digest, updates: Sequence[Update]) -> Digest:
        """A new tree that shares all it can with the old. `updates` are sorted by unique keys."""
        if not updates:
            return root
        top = self._updated(self.node(root), updates)
        if not top.keys:
            return self.empty()
        while top.level == 0 or len(top.keys) > 1:
            parent = Node(top.level + 1, [], [])
            self._adopt(parent, top)
            top = parent
        root = top.values[0]
        while (node := self.node(root)).level and len(node.keys) == 1:
            root = node.values[0]
        return root

    def differences(self, old: Digest, new: Digest) -> Iterator[Difference]:
        """Each key whose value differs, in order. Subtrees that both share are never read."""
        olds, news = self._unshared_leaves(old, new)
        done = 0
        for first, second in zip(map(self.node, olds), map(self.node, news), strict=False):
            if first.keys != second.keys:
                break
            items = zip(first.keys, first.values, second.values, strict=True)
            yield from compress(items, map(ne, first.values, second.values))
            done += 1
        before, after = (
            (item for leaf in leaves[done:] for item in self._leaf_items(leaf))
            for leaves in (olds, news)
        )
        left, right = next(before, None), next(after, None)
        while left or right:
            if left and right and left[0] == right[0]:
                if left[1] != right[1]:
                    yield left[0], left[1], right[1]
                left, right = next(before, None), next(after, None)
            elif left and (not right or left[0] < right[0]):
                yield left[0], left[1], None
                left = next(before, None)
            elif right:
                yield right[0], None, right[1]
                right = next(after, None)

    def _leaf_items(self, digest: Digest) -> Iterator[tuple[bytes, bytes]]:
        leaf = self.node(digest)
        return zip(leaf.keys, leaf.values, strict=True)

    def _unshared_leaves(self, old: Digest, new: Digest) -> list[list[Digest]]:
        sides = [[old], [new]]
        heights = [self.node(old).level, self.node(new).level]
        for level in range(max(heights), -1, -1):
            shared = set(sides[0]).intersection(sides[1])
            sides = [[digest for digest in side if digest not in shared] for side in sides]
            sides = [
                [child for digest in side for child in self.node(digest).values]
                if 0 < level <= height
                else side
                for side, height in zip(sides, heights, strict=True)
            ]
        return sides

    def _updated(self, node: Node, updates: Sequence[Update]) -> Node:
        """The node's new content: unsaved, and of any size."""
        if not node.level:
            if len(updates) == 1 and (value := updates[0][1]) is not None:  # Most edits.
                at = bisect_left(node.keys, key := updates[0][0])
                if node.keys[at : at + 1] == [key]:
                    return Node(0, node.keys, [*node.values[:at], value, *node.values[at + 1 :]])
            items: dict[bytes, bytes | None] = dict(zip(node.keys, node.values, strict=True))
            items.update(updates)
            kept = {key: value for key, value in items.items() if value is not None}
            keys = sorted(kept)
            return Node(0, keys, [kept[key] for key in keys])
        result = Node(node.level, [], [])
        done = copied = 0
        while done < len(updates):
            at = bisect_right(node.keys, updates[done][0], 1) - 1
            last = at + 1 == len(node.keys)
            end = len(updates) if last else bisect_left(updates, node.keys[at + 1], key=_key_of)
            result.keys += node.keys[copied:at]
            result.values += node.values[copied:at]
            self._adopt(result, self._updated(self.node(node.values[at]), updates[done:end]))
            done, copied = end, at + 1
        result.keys += node.keys[copied:]
        result.values += node.values[copied:]
        return result

    def _adopt(self, parent: Node, child: Node) -> None:
        """Save `child` as the parent's next children: merged if too small, split if too large."""
        keys, values = child.keys, child.values
        if 0 < len(keys) < _MIN_ITEMS and parent.keys:
            parent.keys.pop()
            sibling = self.node(parent.values.pop())
            keys, values = sibling.keys + keys, sibling.values + values
        count = len(keys)
        by_size = 0 if child.level else -(-sum(map(len, values)) // _MAX_BYTES)
        parts = min(count, max(-(-count // _MAX_ITEMS), by_size))
        for part in range(parts):
            start, end = count * part // parts, count * (part + 1) // parts
            parent.keys.append(keys[start])
            parent.values.append(self._save(Node(child.level, keys[start:end], values[start:end])))

    def _save(self, node: Node) -> Digest:
        digest = self.objects.put(_encode(node))
        self._cache(digest, node)
        return digest

    def _cache(self, digest: Digest, node: Node) -> None:
        if len(self._young) >= _CACHED_NODES:
            self._young, self._old = {}, self._young
        self._young[digest] = node
