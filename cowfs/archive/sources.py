"""Any form of export as a series of layers."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cowfs.archive import folder, manifest, oci, streams
from cowfs.archive.builder import Member
from cowfs.archive.manifest import Base, refusal
from cowfs.archive.tar_reader import TarReader
from cowfs.errors import Invalid
from cowfs.text import quoted


class Layer(NamedTuple):
    members: Iterable[Member]
    """They must be read before the next layer."""
    base: Base | None
    is_partial: bool
    """Whether it goes over the base's files, and not in their place."""
    has_whiteouts: bool


def layers(path: Path, format: str | None, *, on_base: bool) -> Generator[Layer, None, None]:
    """With `on_base`, another program's tar file counts as a layer."""
    format = format or ("oci" if oci.is_layout(path) else "dir" if path.is_dir() else "tar")
    if path.is_dir() == (format == "tar"):
        raise Invalid(f"{quoted(path)} is not in the {format} format.", hint="Leave out --format.")
    if format == "dir":
        base = _folder_base(path)
        yield Layer(folder.members(path), base, bool(base), bool(base))
    elif format == "tar":
        with _tar(path) as tar:
            base = tar.manifest.base if tar.manifest else None
            partial = bool(base) or (on_base and not tar.manifest)
            yield Layer(tar.members(), base, partial, partial)
    else:
        blobs = oci.layers(path)
        with _tar(blobs[-1], known_whole=True) as top:
            if on_base and top.manifest and top.manifest.base:
                blobs = blobs[-1:]
        for blob in blobs:
            with _tar(blob, known_whole=True) as tar:
                base = tar.manifest.base if tar.manifest else None
                yield Layer(tar.members(), base, bool(base), True)


@contextmanager
def _tar(path: Path, *, known_whole: bool = False) -> Iterator[TarReader]:
    with path.open("rb") as file, streams.unpacked(file) as stream:
        yield TarReader(stream, known_whole=known_whole)


def _folder_base(top: Path) -> Base | None:
    path = top / manifest.LAYER_FILE.decode()
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        found = manifest.decode(file.read(manifest.MAX_SIZE))
    if found is None:
        raise refusal(f"its manifest {quoted(path.name)} is malformed")
    return found.base
