"""Find where one side moved the files that the other side also touched.

Content decides, as in git: editors replace inodes, and two branches reuse inode numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from stat import S_IFLNK, S_IFREG

from cowfs.history.merge.versions import Entries, Side, Version, is_folder, opposite
from cowfs.tree.sealed import folders_above
from cowfs_store.chunks import MIN_CHUNK

_SIMILAR = 0.5
_MAX_COMPARED_SIZE = 1 << 20
_MAX_CANDIDATES = 1000
"""Past this many new files, only those with the same name or inode are read."""
_MAX_COMPARISONS = 100_000

Files = dict[bytes, Version]


def renames(entries: Entries, side: Side) -> dict[bytes, bytes]:
    """New paths by old path."""
    removed, added = _removed_and_added(entries, side)
    contested = {path for path in removed if entries[path].changed(opposite(side))}
    if not contested or not added:
        return {}
    moves = dict(_unedited(removed, added))
    moves |= _edited({path: removed[path] for path in sorted(contested - moves.keys())}, added)
    return {old: new for old, new in moves.items() if old in contested}


def former_name(entries: Entries, side: Side, path: bytes) -> bytes | None:
    """The path from which that side moved a file to `path`, even over another."""
    removed, added = _removed_and_added(entries, side)
    if not (removed and path in entries and (version := entries[path].side(side))):
        return None
    added[path] = version
    moves = dict(_unedited(removed, added))
    moves |= _edited(removed, {path: version}) if path in added else {}
    return next((old for old, new in moves.items() if new == path), None)


def folder_renames(entries: Entries, side: Side, gone: set[bytes]) -> dict[bytes, bytes]:
    """For those of `gone` that have one, the new folder that holds most of their files."""
    removed, added = _removed_and_added(entries, side)
    held = Counter(up for path in removed for up in folders_above(path) if up in gone)
    if not held:
        return {}
    moves = dict(_unedited(removed, added))
    inside = {p: v for p, v in removed.items() if not gone.isdisjoint(folders_above(p))}
    moves |= _edited(inside, added)
    votes = Counter(
        (up, new.removesuffix(rest))
        for old, new in moves.items()
        for up in folders_above(old)
        if up in gone and new.endswith(rest := old.removeprefix(up))
    )
    return {
        old: new
        for (old, new), files in votes.items()
        if files * 2 > held[old] and new in entries and not is_folder(entries[new].base)
    }


def _removed_and_added(entries: Entries, side: Side) -> tuple[Files, Files]:
    removed: Files = {}
    added: Files = {}
    for path, entry in entries.items():
        old, new = entry.base, entry.side(side)
        if old and not new and old.inode.kind in (S_IFREG, S_IFLNK):
            removed[path] = old
        elif new and not old and new.inode.kind in (S_IFREG, S_IFLNK):
            added[path] = new
    return removed, added


def _unedited(removed: Files, added: Files) -> Iterator[tuple[bytes, bytes]]:
    """Takes what it pairs out of both. Among equal files, the best evidence goes first."""
    for by_inode, by_name in (True, True), (True, False), (False, True), (False, False):
        waiting: dict[object, list[bytes]] = defaultdict(list)
        for path, version in reversed(added.items()):
            waiting[_key(path, version, by_inode, by_name)].append(path)
        for path, version in list(removed.items()):
            twins = waiting.get(_key(path, version, by_inode, by_name))
            if twins and (version.inode.size or by_inode):  # All empty files are alike.
                del removed[path], added[twins[-1]]
                yield path, twins.pop()
    yield from _cut_differently(removed, added)


def _cut_differently(removed: Files, added: Files) -> Iterator[tuple[bytes, bytes]]:
    """A file with holes, or one that was written in place, may have other chunks than its copy."""
    by_size: dict[int, list[bytes]] = defaultdict(list)
    for path, version in added.items():
        if version.inode.size > MIN_CHUNK:
            by_size[version.inode.size].append(path)
    pairs = ((old, new) for old in list(removed) for new in by_size[removed[old].inode.size])
    for old, new in islice(pairs, _MAX_CANDIDATES):
        if old in removed and new in added and removed[old].same_content(added[new]):
            del removed[old], added[new]
            yield old, new


def _key(path: bytes, version: Version, by_inode: bool, by_name: bool) -> object:
    tree, inode, _ = version
    chunks = tuple(tree.chunks(inode, 0, inode.size)) if inode.kind == S_IFREG else inode.target
    return inode.size, chunks, by_inode and inode.ino, by_name and _name(path)


def _edited(removed: Files, added: Files) -> dict[bytes, bytes]:
    likely: dict[bytes | int, list[bytes]] = defaultdict(list)
    for path, version in added.items():
        likely[version.inode.ino].append(path)
        likely[_name(path)].append(path)
    everything = list(added) if len(added) <= _MAX_CANDIDATES else []
    known: dict[bytes, Counter[int]] = {}
    scores, budget = [], _MAX_COMPARISONS
    for old, version in removed.items():
        candidates = dict.fromkeys(chain(likely[version.inode.ino], likely[_name(old)], everything))
        if (budget := budget - len(candidates)) < 0:
            break
        lines = _lines(version) if candidates else Counter()
        for new in candidates if lines else ():
            smaller, larger = sorted((version.inode.size, added[new].inode.size))
            if smaller < larger * _SIMILAR:
                continue
            if new not in known:
                known[new] = _lines(added[new])
            if (score := (lines & known[new]).total() / larger) >= _SIMILAR:
                scores.append((-score, _name(old) != _name(new), old, new))
    moves: dict[bytes, bytes] = {}
    for _, _, old, new in sorted(scores):
        if old not in moves and new in added:
            del added[new]
            moves[old] = new
    return moves


def _lines(version: Version) -> Counter[int]:
    """How many bytes each distinct line takes up, by the line's hash."""
    sizes: Counter[int] = Counter()
    text = version.text() if version.inode.size <= _MAX_COMPARED_SIZE else None
    for line in (text or b"").splitlines(keepends=True):
        sizes[hash(line)] += len(line)
    return sizes


def _name(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]
