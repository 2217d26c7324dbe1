"""Attach a FUSE connection to a folder: by mount(2) as root, through fusermount3 otherwise."""

import ctypes
import errno
import fcntl
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from cowfs.errors import MountFailed, Refused
from cowfs.fuse import protocol
from cowfs.system import machine

DEVICE = "/dev/fuse"
_READ_ONLY, _NOSUID, _NODEV, _NOATIME = 1, 2, 4, 1024
_FORCE, _DETACH, _NOFOLLOW = 1, 2, 8
_libc = ctypes.CDLL(None, use_errno=True)


def is_portable() -> bool:
    """Whether COWFS_DRIVER asks for the driver on fusepy."""
    driver = os.environ.get("COWFS_DRIVER") or "direct"
    if driver not in ("direct", "fusepy"):
        raise MountFailed(
            f"COWFS_DRIVER is {driver!r}, which is not a driver.",
            hint="Set it to `direct` or `fusepy`, or unset it.",
        )
    return driver == "fusepy"


def require() -> None:
    """Say what is missing, if this user cannot mount."""
    machine.require_kernel()
    if is_portable():
        _require_fusepy()
    try:
        os.close(os.open(DEVICE, os.O_RDWR))
    except PermissionError:
        raise MountFailed(
            f"This user may not open {DEVICE}.",
            hint=f"As root, run `chmod 666 {DEVICE}`. {machine.WITHOUT_MOUNTS}",
        ) from None
    except OSError:
        raise MountFailed(
            f"{DEVICE} is missing.",
            hint="Run `modprobe fuse`; in Docker, pass `--device /dev/fuse --cap-add SYS_ADMIN`. "
            + machine.WITHOUT_MOUNTS,
        ) from None
    if os.geteuid():
        _fusermount()


def is_available() -> bool:
    """Whether a mount is worth a try. A wrong COWFS_DRIVER is an error all the same."""
    if is_portable():
        _require_fusepy()
    try:
        require()
    except MountFailed:
        return False
    return True


def mount(folder: Path, source: str, *, allow_other: bool = False, read_only: bool = False) -> int:
    """Returns the descriptor on which requests arrive. `source` shows in the mount table."""
    options = "default_permissions" + (",allow_other" if allow_other else "")
    if os.geteuid():
        options += f",noatime,subtype=cowfs,fsname={source}" + (",ro" if read_only else "")
        return _mount_through_helper(folder, options)
    device = os.open(DEVICE, os.O_RDWR)
    options += f",fd={device},rootmode=40000,user_id=0,group_id={os.getegid()}"
    flags = ctypes.c_ulong(_NOSUID | _NODEV | _NOATIME | (_READ_ONLY if read_only else 0))
    if _libc.mount(source.encode(), bytes(folder), b"fuse.cowfs", flags, options.encode()):
        cause = os.strerror(code := ctypes.get_errno())
        os.close(device)
        if code == errno.ENOSPC:
            raise _too_many(folder, "the kernel's `fs.mount-max`, with sysctl")
        raise MountFailed(
            f"Cannot mount {folder}: {cause}.",
            hint="In Docker, pass `--cap-add SYS_ADMIN --security-opt apparmor=unconfined`.",
        )
    return device


def unmount(folder: Path, *, lazy: bool = False, dead: bool = False) -> bool:
    """False if the mount is in use. `dead` also frees programs that still wait on it."""
    if os.geteuid():
        command = [_fusermount(), "-uz" if lazy or dead else "-u", "--", folder]
        result = subprocess.run(command, capture_output=True, env={"LC_ALL": "C"})
        cause = result.stderr.decode(errors="replace").strip() if result.returncode else ""
        busy = "busy" in cause.rpartition(":")[2]
    else:
        flags = _NOFOLLOW | (_FORCE | _DETACH if dead else _DETACH if lazy else 0)
        code = ctypes.get_errno() if _libc.umount2(bytes(folder), flags) else 0
        cause, busy = os.strerror(code) if code else "", code == errno.EBUSY
    if cause and not busy:
        raise MountFailed(f"Cannot unmount {folder}: {cause}.", hint="Run `cowfs doctor`.")
    return not busy


def clone(device: int) -> int:
    """A descriptor of the same connection that has no part in the other's requests."""
    twin = os.open(DEVICE, os.O_RDWR)
    fcntl.ioctl(twin, protocol.CLONE_DEVICE, protocol.U32.pack(device))
    return twin


def widen_readahead(device_number: int) -> None:
    """Only root may; others read large files in 128 KiB requests."""
    name = f"{os.major(device_number)}:{os.minor(device_number)}"
    with suppress(OSError):
        Path("/sys/class/bdi", name, "read_ahead_kb").write_text(str(protocol.MAX_WRITE >> 10))


def _too_many(folder: Path, limit: str) -> Refused:
    return Refused(
        f"Cannot mount {folder}: this machine has as many mounts as it allows.",
        hint=f"Unmount or delete some forks, or raise {limit}.",
    )


def _require_fusepy() -> None:
    try:
        import_module("cowfs.fuse.portable")
    except (ImportError, OSError, AttributeError) as error:
        raise MountFailed(
            f"The fusepy driver cannot start: {error}.",
            hint="Install `agent-cowfs[fusepy]` and libfuse 2 (`sudo apt install libfuse2`), "
            "or unset COWFS_DRIVER.",
        ) from None


def _fusermount() -> str:
    found = shutil.which("fusermount3")
    if not found:
        raise MountFailed(
            "fusermount3 is missing, and only root can mount without it.",
            hint="Install the fuse3 package, as with `sudo apt install fuse3`.",
        )
    return shutil.which("fusermount3", path=os.defpath) or found  # PATH may lead into a workspace.


def _mount_through_helper(folder: Path, options: str) -> int:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            result = subprocess.run(
                [_fusermount(), "-o", options, "--", folder],
                env={"_FUSE_COMMFD": str(theirs.fileno()), "LC_ALL": "C"},
                pass_fds=[theirs.fileno()],
                capture_output=True,
            )
        if result.returncode:
            complaint = result.stderr.decode(errors="replace").strip()
            if "mount_max" in complaint:
                raise _too_many(folder, "`mount_max` in /etc/fuse.conf, which is 1,000 by default")
            cure = machine.cure_for_fusermount(folder, complaint)
            raise MountFailed(f"Cannot mount {folder}: {complaint}", cure)
        device = socket.recv_fds(ours, 1, 1)[1][0]
    os.set_inheritable(device, False)
    return device
