import importlib.util
import os
import sys

import click

import cowfs
from cowfs.errors import how_to_add
from cowfs_cli.context import Context, command


@command(
    "claude mcp add cowfs -- cowfs mcp",
    "cowfs -C ~/project mcp",
    "claude mcp add mail -- cowfs mcp --wrap -- mail-server --stdio",
    allow_interspersed_args=False,
)
@click.option("--wrap", is_flag=True, help="Run SERVER, and make calls of its tools effects.")
@click.option("--name", metavar="NAME", help="What the journal and the rules call SERVER.")
@click.option("--run", "run_id", metavar="ID", help="The run that those effects belong to.")
@click.argument("server", metavar="[-- SERVER...]", nargs=-1)
def mcp(
    context: Context, wrap: bool, name: str | None, run_id: str | None, server: tuple[str, ...]
) -> None:
    """Give an agent checkpoint, log, diff, restore, rollback, fork and effects as MCP tools.

    It speaks on stdin and stdout, and offers no gc, purge, force or settings. With --wrap it
    offers another server's tools instead, and journals the calls that are not marked read-only.
    """
    if wrap and os.environ.get("COWFS_SOCKET"):
        raise cowfs.Refused(
            "`cowfs mcp --wrap` is not allowed in the sandbox.",
            hint="Start the server as it is, and give `cowfs run` the option --gateway.",
        )
    if wrap:
        sys.exit(context.open().wrap_mcp(server, name=name, run=run_id))
    if server or name or run_id:
        raise click.UsageError("SERVER, --name and --run need --wrap.")
    if not importlib.util.find_spec("mcp"):
        raise cowfs.Error("`cowfs mcp` needs the mcp package.", hint=how_to_add("mcp"))
    from cowfs_cli.mcp_server import build

    build(context).run()
