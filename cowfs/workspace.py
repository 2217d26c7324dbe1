"""The public face of one branch of a workspace."""

from cowfs.api.branching import Branching
from cowfs.api.checking import Checking
from cowfs.api.config import Config
from cowfs.api.importing import Importing
from cowfs.api.journaling import Journaling
from cowfs.api.listing import Listing
from cowfs.api.merging import Merging
from cowfs.api.replicating import Replicating
from cowfs.api.reporting import Reporting
from cowfs.api.retention import Retention
from cowfs.api.running import Running
from cowfs.api.status import Standing


class Workspace(
    Standing,
    Reporting,
    Replicating,
    Retention,
    Checking,
    Importing,
    Merging,
    Branching,
    Running,
    Journaling,
    Listing,
):
    """Get one from `Workspace.mount` or `Workspace.open`. Threads may share it."""

    @property
    def config(self) -> Config:
        """This workspace's settings, which override the store's."""
        return Config(self.store)._of(self.id)
