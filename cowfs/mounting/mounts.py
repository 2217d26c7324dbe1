"""Mounting and unmounting."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import NoneType

from msgspec import structs

from cowfs import rows as tables
from cowfs.client import places
from cowfs.client.branch import Branch
from cowfs.client.places import PathLike
from cowfs.errors import Busy, DeadMount, Error, NoSpace, Refused, with_hint
from cowfs.fuse import device
from cowfs.git import subfolder
from cowfs.history import images
from cowfs.history.branches import is_view
from cowfs.mounting import creation, fork_folders, launch, package_stores, watchers
from cowfs.mounting.options import Options
from cowfs.plain import identity
from cowfs.plain.folder import Folder
from cowfs.progress import Progress
from cowfs.rows import MAIN, Checkpoint, Label
from cowfs.settings import timer
from cowfs.steward import spare
from cowfs.steward.access import EDITS, report
from cowfs.steward.remote import Remote
from cowfs.steward.service import Inspect, Seal, State, Stay, TakeCheckpoint, Unmount, Unmounted
from cowfs.system import family, processes, table
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch
from cowfs.tree.sealed import SealedTree
from cowfs_store import disk

logger = logging.getLogger("cowfs")
THROWAWAY_FILESYSTEMS = ("tmpfs", "ramfs", "overlay")
_holds: list[str] = []
"""The branch of each `mounted_for_now` block that this process is in."""


def init(
    path: PathLike, *, store: PathLike | None = None, progress: Progress | None = None
) -> Branch:
    """Open the workspace at or above `path`, or import the folder as a new one. No mount."""
    folder, home = places.resolved(path), places.store_path(store)
    place = places.find(folder, store)
    if place and (folder == place.top or table.holding(folder) or folder.is_dir()):
        return Branch(place, progress)
    creation.check_new(folder, home)
    for inner in creation.subfolders(folder, home):
        if inner.workspace.phase != "plain":
            unmount(Branch(inner, progress))
            logger.warning("Unmounted %s, to take it in.", quoted(inner.top))
    if (kind := table.filesystem_type(home)) in THROWAWAY_FILESYSTEMS:
        logger.warning(
            "The store %s is on %s, and will not outlive a reboot or its container. "
            "Put it on a real disk with --store or COWFS_HOME.",
            *(quoted(home), kind),
        )
    return Branch(creation.create(folder, home, progress), progress)


def mount(
    path: PathLike,
    *,
    store: PathLike | None = None,
    allow_other: bool = False,
    foreground: bool = False,
    announce: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Branch:
    """Import the folder if it is new, and mount over it. A dead mount is recovered.

    If this process is inside the folder, it enters the mount. With `foreground` it becomes
    the mount process and the call never returns; `announce` then prints JSON when ready.

    A program that has a file there open for writing would go on writing beneath the mount, so
    that is refused, unless `force`.
    """
    folder = places.resolved(path)
    crashed = None
    if not places.find(folder, store):
        creation.check_new(folder, places.store_path(store))
        crashed = places.last_fork_at(folder, store)
    device.require()
    if crashed and not Branch(crashed).mounted:
        workspace = Branch(crashed, progress)
        options = options_for(workspace, folder)
    else:
        workspace = init(folder, store=store, progress=progress)
        options = options_for(workspace)
    wanted = structs.replace(
        options, allow_other=allow_other, foreground=foreground, announce=announce
    )
    with re_entering(Path(os.fsdecode(wanted.folder))):
        start(workspace, wanted, force=force)
    return workspace


def unmount(here: Branch) -> None:
    """An in-place mount becomes a plain, current folder again. A dead one does too.

    A fork that was mounted at an empty folder writes nothing out: its files stay in the store.
    """
    here.refuse_if_covered()
    detach(here)
    if is_view(here.name):
        with here.access.vacant():
            forget_view(here)


def detach(here: Branch) -> None:
    while True:
        with suppress(Unmounted):  # Another process was unmounting it too.
            return _try_detach(here)


def _try_detach(here: Branch) -> None:
    with re_entering(here.path), here.access.mount_or_lock() as found:
        if isinstance(found, Remote):
            report(found.ask(Unmount(os.getpid()), list[str]))
            return
        clear_dead_mounts(here)
        if _is_hidden(here):
            identity.claim(here.store, here.workspace, branch=here.name)
            branch = LiveBranch(here.store, here.workspace, here.name)
            with closing(branch), _folder_of(here) as folder:
                try:
                    branch.autosave("unmount")
                    folder.reveal(branch)
                finally:
                    report(folder.notices)
        else:
            # Opening it finishes whatever a crash left half done.
            with here.access.local(here.progress, scan=True) as steward:
                if isinstance(steward.refusal, NoSpace):
                    raise steward.refusal


def forget_view(here: Branch) -> None:
    """The caller holds the view's lock."""
    with here.store.catalogue.writing(here.workspace) as rows:
        rows.delete(tables.BRANCH, here.name)
    remove_folders(here)


def remove_folders(here: Branch) -> None:
    """For a branch that has left the catalogue."""
    shutil.rmtree(here.access.home, ignore_errors=True)
    spare.remove(here.access)


def options_for(here: Branch, folder: Path | None = None) -> Options:
    return Options(
        store=bytes(here.store.path),
        workspace=here.workspace,
        branch=here.name,
        branch_id=here.access.id,
        folder=bytes(folder or here.path),
        in_place=here.access.plain_folder() is not None,
        read_only=is_view(here.name),
    )


def start(here: Branch, options: Options, *, force: bool = False) -> None:
    here.refuse_if_covered()
    # A root has users of its own, such as apt's. A mount in the store is out of others' reach.
    in_store = Path(os.fsdecode(options.folder)).is_relative_to(here.store.path)
    with here.rows() as rows:
        if not os.geteuid() and (in_store or images.find(rows)):
            options = structs.replace(options, allow_other=True)
    while True:
        # The mount that was found may just have ended.
        with suppress(Unmounted), watchers.back_on_failure(here.access):
            return _try_mount(here, options, force)


def _try_mount(here: Branch, options: Options, force: bool) -> None:
    with here.access.mount_or_lock(unwatch=True) as found, ExitStack() as stack:
        if isinstance(found, Remote):
            if options.foreground:
                raise Refused(f"{quoted(here.path)} is already mounted.", "Unmount it first.")
            if not options.temporary:
                found.ask(Stay(), NoneType)
            return
        assert found is not None
        device.require()
        clear_dead_mounts(here)
        if options.in_place:
            if _is_hidden(here):  # A dead mount returns for good.
                options = structs.replace(options, temporary=False)
            elif not options.foreground:
                stack.enter_context(launch.keeper_starting(options))
            _prepare_folder(here, options, force)
        else:
            _forget_lost_folder(here)
            spare.remove(here.access)
            with disk.explained("make the folder to mount at"):
                os.makedirs(options.folder, exist_ok=True)
        options = structs.replace(options, lock=found)
        if options.foreground:
            launch.become(options)
        here.settings_anyway(timer.Section)  # The mount can only log what is wrong with them.
        launch.launch(options)


def _is_hidden(here: Branch) -> bool:
    return (row := here.access.plain_folder()) is not None and row.phase == "hidden"


def _folder_of(here: Branch) -> Folder:
    return Folder(here.store, here.workspace, here.progress, here.name)


def _forget_lost_folder(fork: Branch) -> None:
    """If it turned up again, commands in it would act on the mount."""
    if found := fork.access.plain_folder(warn=True):
        raise Busy(f"Branch {fork.name!r} has just got the folder {quoted(found.folder)}.")
    with fork.rows() as rows:
        lost = tables.find_folder(rows, fork.name)
    if lost:
        with fork.store.catalogue.writing(fork.workspace) as rows:
            tables.forget_folder(rows, fork.name)


def _prepare_folder(here: Branch, options: Options, force: bool) -> None:
    places.refuse_overlap(here.folder, here.store.path)
    top = here.folder if here.name == MAIN else here.path
    creation.warn_of_inner(top, here.store.path)
    if _is_hidden(here):
        identity.claim(here.store, here.workspace, top, here.name)
        with _folder_of(here) as folder:
            folder.save_strays()
            report(folder.notices)
    else:
        with here.access.local(here.progress, scan=True) as steward:
            label = Label(kind="baseline", message=EDITS)
            steward.ask(TakeCheckpoint(label, only_if_changed=True), Checkpoint)
        _mind_writers(top, force)
        report(package_stores.notices(top))
    if here.name == MAIN and not SealedTree(here.store.forest, here.row().root).at(b".git"):
        report(subfolder.prepare(here.folder, here.workspace))
    if Path(sys.prefix).is_relative_to(top):
        logger.warning(
            "cowfs is installed inside the workspace, so deleting its files would delete the "
            "command that brings them back. Install it outside, as with pipx."
        )
    inside = processes.sitting_in(top) | processes.holding_in(top)
    if not options.temporary and (inside := inside - family.own_shells()):
        logger.warning(
            "Already in the folder, and so beneath the mount: %s. "
            "In a shell, run `cd .`; restart anything else.",
            processes.listed(inside),
        )


def clear_dead_mounts(here: Branch) -> None:
    for mount in reversed(table.of_branch(here.access.id)):
        device.unmount(mount.path, dead=True)


def revive(here: Branch) -> None:
    """Mount again if all the mount's processes have died. For callers whom nobody watches."""
    if not here.mounted and isinstance(here.access.problem(), DeadMount):
        with re_entering(here.path):
            start(here, options_for(here), force=True)


@contextmanager
def as_found(here: Branch) -> Iterator[None]:
    """During the block `path` holds the files. A plain folder is not mounted for that.

    A fork without a folder is mounted or, where that cannot be, gets one in the store to keep.
    """
    with ExitStack() as stack:

        def mount_it() -> None:
            stack.enter_context(mounted_for_now(here))

        if here.name != MAIN:
            _revive(here.on(MAIN))
        if isinstance(gone := here.access.why_unusable(), DeadMount):
            mount_it()
        elif here.name == MAIN:
            here.refuse_if_covered()
            if gone:
                raise gone
        else:
            # Over main's mount, only another mount tells commands which branch they are in.
            stays_plain = here.access.plain_folder() and not table.holding(here.folder)
            if stays_plain or not fork_folders.try_mounting(mount_it):
                stack.enter_context(fork_folders.in_use(here))
        yield


def _revive(main: Branch) -> None:
    """A fork's commands run at main's path, which a dead mount makes unusable."""
    if table.of_branch(main.access.id) and isinstance(main.access.problem(), DeadMount):
        try:
            with mounted_for_now(main):
                pass
        except Error as error:  # Not all work on a fork needs that path.
            logger.warning("The workspace's own mount is dead, and stays so. %s", with_hint(error))


@contextmanager
def mounted_for_now(here: Branch) -> Iterator[None]:
    """Keep the branch mounted during the block, and leave it as it was found."""
    here.refuse_if_covered()
    plain = here.access.plain_folder()
    was_mounted = not plain and not here.path.is_relative_to(here.store.path)
    while (hold := _hold_mount(here)) is None:
        start(here, structs.replace(options_for(here), temporary=not was_mounted), force=True)
    _holds.append(here.access.id)
    try:
        yield
    finally:
        os.close(hold)
        _holds.remove(here.access.id)
        if here.access.id not in _holds:  # Or an inner block would warn of the outer one.
            _release_temporary_mount(here)
        if not plain:
            spare.closed(here.access)


def _hold_mount(here: Branch) -> int | None:
    """A descriptor that keeps the mount busy, so that no other `run` takes it away."""
    if not (state := here.mount_state()):
        return None
    with suppress(FileNotFoundError):
        hold = os.open(here.path, os.O_PATH)
        devices = [found.device for found in table.of_branch(here.access.id)]
        if os.fstat(hold).st_dev in devices:
            return hold
        os.close(hold)
    later = here.access.ask_mount(Seal(), State)  # Unlike Inspect, it waits out an unmount.
    if later and later.pid == state.pid:
        raise Busy(
            f"Branch {here.name!r} is mounted, but not at {quoted(here.path)} as this "
            "process sees it.",
            hint="See `cowfs status`.",
        )
    return None


def _release_temporary_mount(here: Branch) -> None:
    with suppress(DeadMount), here.access.mount_or_lock(wait=False) as found:
        if isinstance(found, Remote) and found.ask(Inspect(), State).temporary:
            try:
                report(found.ask(Unmount(os.getpid()), list[str]))
            except Busy as busy:
                logger.warning("%s It stays mounted; `cowfs unmount` ends that.", busy)


def _mind_writers(folder: Path, force: bool) -> None:
    if not (writers := processes.writing_in(folder)):
        return
    danger = (
        f"Files in {quoted(folder)} are open for writing in {processes.listed(writers)}, "
        "whose later writes would go beneath the mount and miss the workspace."
    )
    if not force:
        raise Refused(
            danger,
            hint="Stop those programs, and start them again once it is mounted. `cowfs run` needs "
            "no mount, and --force mounts anyway.",
        )
    logger.warning("%s Restart them.", danger)


@contextmanager
def re_entering(folder: Path) -> Iterator[None]:
    """If this process is in `folder`, go to whatever is at the same path after the block.

    All threads share the current folder, so it never becomes another path meanwhile.
    """
    try:
        here = Path.cwd()
    except OSError:
        here = Path("/")
    try:
        yield
    finally:
        if here.is_relative_to(folder):
            with suppress(OSError):
                os.chdir(here)
