"""Checkpoints out to folders, tar files and OCI images, and back in as branches.

The formats are imported on use, or they would delay every command.
"""

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from msgspec import Struct

from cowfs import rows as tables
from cowfs import settings
from cowfs.api import places
from cowfs.api.places import PathLike
from cowfs.api.session import Ref, Session
from cowfs.archive.manifest import Base, Manifest, refusal
from cowfs.archive.selection import Entry, Selection, refuse_reserved
from cowfs.errors import Invalid, NoSpace, NotFound, Refused, StorageFailed
from cowfs.history import branches, refs
from cowfs.history.diff import real_deltas
from cowfs.mount.plain import Meter
from cowfs.retention import quota_room
from cowfs.rows import Checkpoint, Label
from cowfs.settings import archive as archive_settings
from cowfs.settings import paths as path_settings
from cowfs.text import quoted, storable
from cowfs.tree.editor import Editor, empty_tree

if TYPE_CHECKING:
    from cowfs.archive.streams import Compression

__all__ = ["Exported", "Imported"]

Format = Literal["dir", "tar", "oci"]
_COMPRESSIONS: dict[str, "Compression"] = {
    ".tar": None,
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".tzst": "zstd",
    ".zstd": "zstd",
}
_OTHER_ARCHIVES = (".zip", ".xz", ".txz", ".bz2", ".tbz2", ".7z", ".lz4")
_METERED = 64


class Exported(Struct, frozen=True, kw_only=True):
    """What an export holds, and what it left out."""

    path: Path
    format: Format
    checkpoint: str
    base: str | None
    behind: bool
    """It was asked for as `@` or by this branch's name, and the files have changed since."""
    entries: int
    size: int
    """Of the files, before compression."""
    secrets: list[str]
    """The secret-looking paths that the export holds. A folder stands for its content."""
    withheld: list[str]
    """Those that `secrets=False` left out."""
    sockets: list[str]
    """No archive can hold one, so they are left out."""
    incomplete: list[str]
    """In a folder, the paths whose owner, xattrs or type could not be given to them."""


class Imported(Struct, frozen=True, kw_only=True):
    """The branch that an import made."""

    branch: str
    checkpoint: Checkpoint
    base: str | None
    base_checked: bool
    """Whether a layer named its base, and so was proven to fit."""
    entries: int
    size: int


class Exporting(Session):
    def export(
        self,
        ref: Ref,
        destination: PathLike,
        *,
        base: Ref | None = None,
        format: Format | None = None,
        exclude: Sequence[str] = (),
        secrets: bool = True,
    ) -> Exported:
        """Write a checkpoint out, or with `base` one layer. The format follows the suffix.

        It replaces nothing but an unchanged earlier export, or an empty file or folder.
        """
        from cowfs.archive import folder, oci, streams
        from cowfs.archive.content import Content
        from cowfs.archive.destination import replacing
        from cowfs.archive.tar_writer import TarWriter

        target = places.refuse_destination(self, destination)
        suffix = Path(destination).suffix.lower()
        format = _checked(format) or _format_for(suffix)
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        secret = settings.load(self.store, self.id, path_settings.Section).secret
        selection = Selection(exclude, secret, keep_secrets=secrets)
        with self._owner():
            checkpoint = self._resolve(ref)
            below = None if base is None else self._resolve(base)
            behind = ref in ("@", self.branch) and self._differs_from(checkpoint)
        tally, incomplete = _Tally(Meter("Exporting", self.progress)), []
        with (
            self._store.objects.writing(),  # gc waits.
            _explained(f"export to {quoted(target)}"),
            Content(self._store.objects) as content,
            replacing(target, self.store) as temporary,
        ):
            tree, manifest = self._tree(self._kept(checkpoint)), Manifest()
            entries = selection.whole(tree)
            if below:
                lower, hidden = self._tree(self._kept(below)), () if secrets else secret
                fingerprint = Selection(exclude, hidden).fingerprint(lower)
                manifest = Manifest(base=Base(below.id, fingerprint, exclude, hidden))
                entries = selection.layer(lower, tree)
            elif format == "oci":
                entries = _unreserved(entries)
            entries = tally.count(entries)
            if format == "dir":
                incomplete = folder.FolderWriter(temporary, tree, content).write(entries, manifest)
            elif format == "tar":
                blocks = TarWriter(tree, content, sparse=True).blocks(entries, manifest)
                streams.write(temporary, blocks, _COMPRESSIONS.get(suffix))
            else:
                layers = [TarWriter(tree, content, sparse=False).blocks(entries, manifest)]
                if below:  # An image stands alone, so the base goes beneath the layer.
                    whole = tally.count(_unreserved(selection.whole(lower)))
                    writer = TarWriter(lower, content, sparse=False)
                    layers.insert(0, writer.blocks(whole, Manifest()))
                oci.write(temporary, layers)
        return Exported(
            path=target,
            format=format,
            checkpoint=checkpoint.id,
            base=below.id if below else None,
            behind=behind,
            entries=tally.entries,
            size=tally.size,
            secrets=_listed(selection.secrets if secrets else ()),
            withheld=_listed(() if secrets else selection.secrets),
            sockets=_listed(selection.sockets),
            incomplete=_listed(incomplete),
        )

    def import_(
        self,
        source: PathLike,
        branch: str,
        *,
        base: Ref | None = None,
        format: Format | None = None,
    ) -> Imported:
        """Make a new branch of an export, or refuse it whole. `base` becomes its parent.

        A layer is laid over `base`, which must hold the files that the layer was made from.
        """
        from cowfs.archive import sources
        from cowfs.archive.builder import Builder

        refs.check_name(branch)
        with self._rows() as rows:
            branches.require_free(rows, branch)
        if not os.path.exists(source):
            raise NotFound(f"There is no {quoted(source)}.", hint="Name an export.")
        path = places.resolved(source) if os.path.isdir(source) else Path(source)
        if path.is_dir() and places.is_inside(self.store, path):
            raise refusal(f"{quoted(path)} holds the store", hint="Name an export.")
        limits = settings.load(self.store, self.id, archive_settings.Section)
        below = None if base is None else self.resolve(base)
        room, meter = quota_room(self._store, self.id), Meter("Importing", self.progress)
        with (
            self._store.objects.writing(),
            _explained(f"import {quoted(source)}"),
            closing(sources.layers(path, _checked(format), on_base=below is not None)) as layers,
        ):
            first = next(layers)
            if first.base:
                below = self._fitting(first.base, below)
            if below and first.is_partial:
                tree = self._tree(self._kept(below))
            else:
                tree = empty_tree(self._store.forest)
            editor = Editor(tree, self._branch_row().next_inode)
            builder = Builder(editor, limits, meter, room)
            for layer in chain([first], layers):
                builder.apply(layer.members, layer=layer.has_whiteouts)
            tree = editor.finish()
            label = Label(kind="import", message=storable(f"import {Path(source).name}"))
            made = tables.new_checkpoint(label, branch, (below,) if below else (), tree.root)
            with self._store.publishing(self.id) as rows:
                tables.add_checkpoint(rows, made)
                branches.add_branch(rows, branch, made, self.branch, tree=tree)
        return Imported(
            branch=branch,
            checkpoint=made,
            base=below.id if below else None,
            base_checked=first.base is not None,
            entries=builder.entries,
            size=builder.size,
        )

    def _differs_from(self, checkpoint: Checkpoint) -> bool:
        try:
            now = self._tree(self._seal(everything=True))
        except StorageFailed:  # A full store must not stop files from being rescued.
            return True
        return any(real_deltas(self._tree(checkpoint), now))

    def _kept(self, checkpoint: Checkpoint) -> Checkpoint:
        """Its row as it is now that gc is held off."""
        with self._rows() as rows:
            return branches.kept(rows, checkpoint.id)

    def _fitting(self, wanted: Base, given: Checkpoint | None) -> Checkpoint:
        name = quoted(wanted.checkpoint[:16])
        if given is None:
            with self._rows() as rows:
                given = rows.get(tables.CHECKPOINT, wanted.checkpoint)
        if given is None or given.dropped:
            raise refusal(
                f"it is a layer over checkpoint {name}, which this workspace does not have",
                hint="Import that checkpoint's export first, then name its branch with --base.",
            )
        tree = self._tree(self._kept(given))
        if Selection(wanted.exclude, wanted.secret).fingerprint(tree) != wanted.fingerprint:
            raise Refused(
                f"The layer was made over checkpoint {name}, and {given.id} holds other files.",
                hint="Name its base with --base. If that is an export too, it must have had the "
                "same --exclude and --no-secrets.",
            )
        return given


class _Tally:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.entries = self.size = 0

    def count(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        count = size = 0
        for entry in entries:
            yield entry
            count += 1
            if entry[1].allocated:
                size += entry[1].size
            if count == _METERED or size > 1 << 20:
                self._add(count, size)
                count = size = 0
        self._add(count, size)

    def _add(self, count: int, size: int) -> None:
        self.entries, self.size = self.entries + count, self.size + size
        self._meter.add(count, size)


def _checked(format: Format | None) -> Format | None:
    if format not in (None, *get_args(Format)):
        raise Invalid(f"{format!r} is not a format.", hint="Use dir, tar or oci.")
    return format


def _format_for(suffix: str) -> Format:
    if suffix in _OTHER_ARCHIVES:
        raise Invalid(
            f"cowfs does not write {suffix} files.",
            hint="Use .tar, .tar.gz or .tar.zst. For a folder of that name, add --format dir.",
        )
    return "tar" if suffix in _COMPRESSIONS else "oci" if suffix == ".oci" else "dir"


def _unreserved(entries: Iterable[Entry]) -> Iterator[Entry]:
    for entry in entries:
        refuse_reserved(entry[0])
        yield entry


def _listed(paths: Iterable[bytes]) -> list[str]:
    return [os.fsdecode(path or b".") for path in sorted(set(paths))]


@contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpace(f"Cannot {doing}: the disk is full.") from error
        raise StorageFailed(
            f"Cannot {doing}: {error.strerror or error}.",
            hint="Check the path and its permissions, then try again.",
        ) from error
