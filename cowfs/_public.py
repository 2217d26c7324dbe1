"""The names that `import cowfs` offers. The package loads them on first use."""

from cowfs.api import (
    branching,
    checking,
    exporting,
    journaling,
    listing,
    merging,
    replicating,
    reporting,
    retention,
)
from cowfs.api.branching import *  # noqa: F403
from cowfs.api.checking import *  # noqa: F403
from cowfs.api.config import Config
from cowfs.api.doctor import Check, doctor
from cowfs.api.exporting import *  # noqa: F403
from cowfs.api.journaling import *  # noqa: F403
from cowfs.api.listing import *  # noqa: F403
from cowfs.api.merging import *  # noqa: F403
from cowfs.api.reading import Shown
from cowfs.api.replicating import *  # noqa: F403
from cowfs.api.reporting import *  # noqa: F403
from cowfs.api.restoring import Outcome, Process
from cowfs.api.retention import *  # noqa: F403
from cowfs.api.running import RunResult, Step
from cowfs.api.status import Status
from cowfs.api.workspaces import WorkspaceInfo, delete_workspace, workspaces
from cowfs.errors import (
    Busy,
    Conflict,
    Damaged,
    DeadMount,
    Error,
    Invalid,
    MountFailed,
    NewerFormat,
    NoSpace,
    NotAWorkspace,
    NotFound,
    Refused,
    StorageFailed,
)
from cowfs.history.changes import Change, Counts
from cowfs.rows import Checkpoint
from cowfs.text import printable
from cowfs.workspace import Workspace

__all__ = [
    "Busy",
    "Change",
    "Check",
    "Checkpoint",
    "Config",
    "Conflict",
    "Counts",
    "Damaged",
    "DeadMount",
    "Error",
    "Invalid",
    "MountFailed",
    "NewerFormat",
    "NoSpace",
    "NotAWorkspace",
    "NotFound",
    "Outcome",
    "Process",
    "Refused",
    "RunResult",
    "Shown",
    "Status",
    "Step",
    "StorageFailed",
    "Workspace",
    "WorkspaceInfo",
    "delete_workspace",
    "doctor",
    "printable",
    "workspaces",
]
__all__ += reporting.__all__
__all__ += replicating.__all__
__all__ += retention.__all__
__all__ += checking.__all__
__all__ += exporting.__all__
__all__ += merging.__all__
__all__ += branching.__all__
__all__ += journaling.__all__
__all__ += listing.__all__
