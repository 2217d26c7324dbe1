import importlib.util

import cowfs
from cowfs_cli.context import Context, command


@command("claude mcp add cowfs -- cowfs mcp", "cowfs -C ~/project mcp")
def mcp(context: Context) -> None:
    """Give an agent checkpoint, log, diff, restore, rollback, fork and effects as MCP tools.

    It speaks on stdin and stdout, and offers no gc, purge, force or settings.
    """
    if not importlib.util.find_spec("mcp"):
        raise cowfs.Error(
            "`cowfs mcp` needs the mcp package.",
            hint="Install the extra agent-cowfs[mcp]: in a clone, `pipx install --force '.[mcp]'`.",
        )
    from cowfs_cli.mcp_server import build

    build(context).run()
