import click

from cowfs_cli.context import Context, command, pairs
from cowfs_cli.output import say


@command("cowfs checkpoint", "cowfs checkpoint good -m 'tests pass' --meta ticket=42")
@click.argument("name", required=False)
@click.option("-m", "--message", metavar="TEXT", default="", help="What produced this state.")
@click.option(
    "--meta", metavar="K=V", multiple=True, callback=pairs, help="A fact to keep with it."
)
def checkpoint(context: Context, name: str | None, message: str, meta: dict[str, str]) -> None:
    """Save everything in the workspace, and print the checkpoint's id.

    With no name or message and nothing changed, it prints the current one.
    """
    taken = context.open().checkpoint(name, message, meta=meta)
    context.result(taken, lambda: say(taken.id))
