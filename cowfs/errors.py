"""What can go wrong. Each class carries the exit code of the command that meets it."""

from cowfs_store.errors import Damaged, Error, NewerFormat, NoSpace, StorageFailed

__all__ = [
    "Busy",
    "Conflict",
    "Damaged",
    "DeadMount",
    "Error",
    "Invalid",
    "MountFailed",
    "NewerFormat",
    "NoSpace",
    "NotAWorkspace",
    "NotFound",
    "Refused",
    "StorageFailed",
]


class Invalid(Error):
    """An argument or a file that the user wrote is malformed."""

    exit_code = 2


class Refused(Error):
    """The request is unsafe. Nothing has changed."""

    exit_code = 3


class Conflict(Error):
    """Two sides changed the same paths. Nothing has changed."""

    exit_code = 4

    def __init__(self, message: str, hint: str = "", paths: tuple[str, ...] = ()) -> None:
        super().__init__(message, hint)
        self.paths = paths


class NotFound(Error):
    """No such checkpoint, branch, path or key, or more than one."""


class NotAWorkspace(NotFound):
    """The folder belongs to no workspace."""


class MountFailed(Error):
    """The machine cannot mount, or the mount process did not start."""


class DeadMount(Error):
    """The mount process is gone. Its changes are safe in the store."""


class Busy(Error):
    """Another process is in the way."""


def with_hint(error: Error) -> str:
    """The cause and the next step, for an error that is kept or shown rather than raised."""
    return f"{error} {error.hint}".strip()


def how_to_add(extra: str) -> str:
    """The hint for a missing extra. Without `--force`, pipx leaves an installed program alone."""
    return (
        f"Install the extra agent-cowfs[{extra}]: in a clone, `pipx install --force '.[{extra}]'`, "
        f"or in a virtualenv `pip install '.[{extra}]'`."
    )
