import click

from cowfs_cli import views
from cowfs_cli.context import Context, command, complete_ref, pairs
from cowfs_cli.output import say


@command(
    "cowfs annotate @ test=passed suite=unit",
    "cowfs annotate @ pause='waiting for review' next=deploy",
    "cowfs annotate @ approved=release-team pause=",
)
@click.argument("ref", shell_complete=complete_ref)
@click.argument("facts", metavar="K=V...", nargs=-1, required=True, callback=pairs)
def annotate(context: Context, ref: str, facts: dict[str, str]) -> None:
    """Add a later result, approval, pause or next step to a checkpoint.

    test=passed makes it @verified, and test=failed takes that back. `cowfs status` shows the
    latest pause and next; an empty value ends either. Other keys are yours.
    """
    noted = context.open().annotate(ref, facts)
    context.result(noted, lambda: say("Noted on ", views.short(noted), " ", *views.title(noted)))
