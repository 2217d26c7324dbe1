import click

from cowfs_cli import views
from cowfs_cli.context import Context, command, complete_ref
from cowfs_cli.output import say


@command("cowfs unpin @~2")
@click.argument("ref", shell_complete=complete_ref)
def unpin(context: Context, ref: str) -> None:
    """Let gc's policy decide about a checkpoint again."""
    found = context.open().unpin(ref)
    context.result(found, lambda: say("Unpinned ", views.short(found), " ", *views.title(found)))
