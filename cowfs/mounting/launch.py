"""Start the mount process, and wait until its mount answers."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from cowfs.errors import MountFailed
from cowfs.mounting import keepers
from cowfs.mounting.options import Options
from cowfs.steward.service import CRASHED
from cowfs.system import family
from cowfs.system.channel import Channel, Gone, Unheard
from cowfs_store import disk

DIARY = "mount.txt"
"""The mount process's messages, in the branch's folder."""
_LONG_DIARY = 1 << 20
_ATTEMPTS = 3
_LONGEST_START = 1800  # In a container, a first mount may have to copy the files aside.


def launch(options: Options) -> int:
    """Returns the process id. The process gets the branch's lock and our environment."""
    diary = clear_messages(options.home)
    request = keepers.Launch(options, keepers.environment())
    place = keepers.address(Path(os.fsdecode(options.store)))
    with suppress(Gone):
        for _ in range(_ATTEMPTS):  # The keeper that was found may just be ending.
            with suppress(Unheard), closing(keepers.reach(place, diary)) as keeper:
                greet(keeper)
                keeper.limit(lambda seconds: _mind_start(seconds, diary))
                return keeper.ask(request, int, [options.lock])
    raise MountFailed("The mount process did not start.", hint=f"See {diary}.")


@contextmanager
def keeper_starting(options: Options) -> Iterator[None]:
    """The keeper loads while the block does something else. Unused, it ends afterwards."""
    place, folder = keepers.address(Path(os.fsdecode(options.store))), os.fsdecode(options.folder)
    # Or it would pass for a program that is using the folder.
    apart = not any(Path(code).is_relative_to(folder) for code in (sys.prefix, __file__))
    with closing(keepers.reach(place, options.home / DIARY)) if apart else nullcontext():
        yield


def greet(keeper: Channel) -> int:
    """The keeper's id, once it has answered. Nothing is asked of one that does not."""

    def mind(seconds: float) -> None:
        pid = keeper.peer()
        if seconds >= keepers.PATIENCE or (seconds > 1 and family.is_stopped(pid)):
            raise keepers.silent(pid)

    keeper.limit(mind)
    return keeper.ask(keepers.Greet(), keepers.Reply).keeper


def become(options: Options) -> NoReturn:
    """Replace this process with the mount process."""
    clear_messages(options.home)
    os.set_inheritable(options.lock, True)
    os.chdir("/")
    sys.stdout.flush()
    # -P and the folder "/" keep a workspace's own `lmdb.py` from being imported.
    words = "-P", "-m", "cowfs.mount", "serve", msgspec.json.encode(options).decode()
    os.execv(sys.executable, [sys.executable, *words])


def clear_messages(branch_folder: Path) -> Path:
    diary = branch_folder / DIARY
    with disk.explained("start the mount's messages"), diary.open("ab") as messages:
        if messages.tell() > _LONG_DIARY:
            messages.truncate(0)
        (branch_folder / CRASHED).unlink(missing_ok=True)
    return diary


def _mind_start(seconds: float, diary: Path) -> None:
    if seconds >= _LONGEST_START:
        raise MountFailed(
            f"The mount process has not started in {seconds / 60:.0f} minutes.",
            hint=f"It may still. See {diary}.",
        )
