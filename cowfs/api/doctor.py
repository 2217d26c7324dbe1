"""A check of the machine."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from cowfs import rows as tables
from cowfs import settings
from cowfs.api import places
from cowfs.api.mounting import THROWAWAY_FILESYSTEMS
from cowfs.api.places import PathLike
from cowfs.errors import Error
from cowfs.fuse import device
from cowfs.mount import table
from cowfs.mount.owner import Access
from cowfs_store.store import Store

_LITTLE_SPACE = 1 << 30


class Diagnosis(Struct, frozen=True):
    """One finding of `doctor`."""

    name: str
    ok: bool
    detail: str
    hint: str = ""
    essential: bool = True
    """If not, a failure only limits a feature or calls for care."""


def doctor(store: PathLike | None = None) -> list[Diagnosis]:
    """It changes nothing."""
    home = places.store_path(store)
    system = f"{os.uname().sysname} {os.uname().release}, Python {sys.version.split()[0]}"
    checks = [
        Diagnosis("system", sys.platform == "linux", system, "cowfs is tested only on Linux.")
    ]
    try:
        device.require()
        checks.append(Diagnosis("fuse", True, "this user can mount"))
    except Error as error:
        checks.append(Diagnosis("fuse", False, error.message, error.hint))
    for program, package, use in (
        ("bwrap", "bubblewrap", "run --branch and run --sandbox"),
        ("git", "git", "merging text"),
    ):
        found = shutil.which(program)
        hint = f"Install {package} for {use}."
        checks.append(Diagnosis(program, bool(found), found or "not found", hint, essential=False))
    try:
        checks += _check_store(home)
    except Error as error:
        checks.append(Diagnosis("store", False, error.message, error.hint))
    return checks


def _check_store(home: Path) -> Iterator[Diagnosis]:
    nearest = next(folder for folder in (home, *home.parents) if folder.exists())
    elsewhere = "Choose another place with --store or COWFS_HOME."
    yield Diagnosis("store", os.access(nearest, os.W_OK | os.X_OK), str(home), elsewhere)
    kind, free = table.filesystem_type(home), shutil.disk_usage(nearest).free
    lasting = kind not in THROWAWAY_FILESYSTEMS
    yield Diagnosis(
        "store's disk", lasting, kind, f"It will not last. {elsewhere}", essential=False
    )
    space = f"{free / 2**30:.1f} GiB"
    yield Diagnosis("free space", free >= _LITTLE_SPACE, space, "Run `cowfs gc`.", essential=False)
    if not Store.exists(home):
        return
    store = Store.open(home)
    for workspace in places.workspace_rows(store):
        settings.everything(home, workspace.id)
        with store.catalogue.reading(workspace.id) as rows:
            access = Access(store, workspace.id, tables.get_branch(rows, tables.MAIN))
        with access.mount_or_lock(wait=False) as found:
            problem = access.why_unusable() if type(found) is int else None
        detail = problem.message if problem else str(workspace.folder)
        yield Diagnosis("workspace", not problem, detail, problem.hint if problem else "")
