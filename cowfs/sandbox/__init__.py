"""Confine an agent to its workspace, and let it reach cowfs through a limited socket.

Outside, `walls` builds the bubblewrap command and `server` answers with what `rights` grants.
Inside, `Client` stands in for the workspace.
"""

from cowfs.sandbox.client import SOCKET_VARIABLE, Client
from cowfs.sandbox.walls import Sandbox

__all__ = ["SOCKET_VARIABLE", "Client", "Sandbox"]
