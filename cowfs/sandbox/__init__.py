"""Confine an agent to its workspace, and let it reach cowfs through a limited socket.

Outside, `walls` builds the bubblewrap command and `server` answers with what `rights` grants.
Inside, `Client` stands in for the workspace.
"""

from cowfs.sandbox.client import Client, Fork

__all__ = ["Client", "Fork"]
