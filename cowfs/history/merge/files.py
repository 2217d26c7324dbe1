"""The merge of one path's three versions."""

from stat import S_IFREG
from typing import NamedTuple

from msgspec import structs

from cowfs.history.diff import KIND_NAMES
from cowfs.history.merge.lines import merge_lines
from cowfs.history.merge.versions import MAX_TEXT, Entry, Resolution, Version, is_folder, same
from cowfs.tree.inode import Inode


class Policy(NamedTuple):
    names: tuple[str, str] = ("ours", "theirs")
    resolve: Resolution | None = None


class Decision(NamedTuple):
    version: Version | None
    conflict: str = ""
    """Why the two sides could not both be kept."""
    aside: tuple[Version, str] | None = None
    """What lost the path and cannot be shown by markers, with its side's name."""


def merge_path(entry: Entry, policy: Policy) -> Decision:
    base, ours, theirs = entry.base, entry.ours, entry.theirs
    if same(base, theirs) or same(ours, theirs):
        return Decision(ours)
    if same(base, ours):
        return Decision(theirs)
    if ours is None or theirs is None:
        deleter, changer = policy.names if ours is None else reversed(policy.names)
        return choose(entry, policy, f"deleted in {deleter}, changed in {changer}")
    if ours.inode.kind != theirs.inode.kind:
        kinds = (KIND_NAMES[version.inode.kind] for version in (ours, theirs))
        sides = (f"a {kind} in {name}" for kind, name in zip(kinds, policy.names, strict=True))
        return choose(entry, policy, ", ".join(sides))
    if base and base.inode.kind != ours.inode.kind:
        base = None
    content = _merge_content(base, ours, theirs, policy)
    assert content.version
    inode, clash = _merge_attributes(base, ours, theirs, content.version.inode, policy)
    conflict = content.conflict or ("mode, owner or xattrs changed on both sides" if clash else "")
    return Decision(content.version._replace(inode=inode), conflict, content.aside)


def choose(entry: Entry, policy: Policy, conflict: str) -> Decision:
    """Settle a conflict that has no lines. With markers, neither side is dropped."""
    ours, theirs = entry.ours, entry.theirs
    if policy.resolve in ("ours", "theirs"):
        return Decision(ours if policy.resolve == "ours" else theirs, conflict)
    if ours is None or theirs is None:
        return Decision(ours or theirs, conflict)
    if is_folder(theirs):
        return Decision(theirs, conflict, (ours, policy.names[0]))
    return Decision(ours, conflict, (theirs, policy.names[1]))


def _merge_content(
    base: Version | None, ours: Version, theirs: Version, policy: Policy
) -> Decision:
    if ours.same_content(theirs) or (base and base.same_content(theirs)):
        return Decision(ours)
    if base and base.same_content(ours):
        return Decision(theirs)
    how = "changed" if base else "added"
    old, mine, other = base.text() if base else b"", ours.text(), theirs.text()
    if old is None or mine is None or other is None:
        what = KIND_NAMES[ours.inode.kind]
        if ours.inode.kind == S_IFREG:
            large = any(v and v.inode.size > MAX_TEXT for v in (base, ours, theirs))
            what = f"file of more than {MAX_TEXT >> 20} MiB" if large else "binary file"
        return choose(Entry(base, ours, theirs), policy, f"a {what}, {how} on both sides")
    merged, conflicted = merge_lines(old, mine, other, policy.names, policy.resolve)
    conflict = "the same lines changed on both sides" if base else "added on both sides"
    version = ours if merged == mine else ours._replace(merged=merged)
    return Decision(version, conflict if conflicted else "")


def _merge_attributes(
    base: Version | None, ours: Version, theirs: Version, content: Inode, policy: Policy
) -> tuple[Inode, bool]:
    old = _attributes(base.inode) if base else {}
    mine, other = _attributes(ours.inode), _attributes(theirs.inode)
    merged, clash = {}, False
    for key in mine | other:
        value = mine.get(key)
        if value == old.get(key):
            value = other.get(key)
        elif other.get(key) not in (value, old.get(key)):
            clash = True
            value = other.get(key) if policy.resolve == "theirs" else value
        if value is not None:
            merged[key] = value
    fields = {key: value for key, value in merged.items() if isinstance(key, str)}
    xattrs = tuple(sorted(item for item in merged.items() if isinstance(item[0], bytes)))
    return structs.replace(content, **fields, xattrs=xattrs), clash


def _attributes(inode: Inode) -> dict[str | bytes, int | bytes]:
    """An xattr's name is bytes, and so cannot be mistaken for a field's."""
    fields: dict[str | bytes, int | bytes] = {
        "mode": inode.mode,
        "uid": inode.uid,
        "gid": inode.gid,
    }
    fields.update(inode.xattrs)
    return fields
