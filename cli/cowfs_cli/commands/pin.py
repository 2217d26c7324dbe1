import click

from cowfs_cli import views
from cowfs_cli.context import Context, command, complete_ref
from cowfs_cli.output import say


@command("cowfs pin @~2")
@click.argument("ref", shell_complete=complete_ref)
def pin(context: Context, ref: str) -> None:
    """Keep a checkpoint, whatever gc's policy says."""
    found = context.open().pin(ref)
    context.result(found, lambda: say("Pinned ", views.short(found), " ", *views.title(found)))
