import click

from cowfs_cli import output, views
from cowfs_cli.context import Context, command

_SCREENFUL = 30


@command("cowfs log", "cowfs log -n 200")
@click.option("-n", "--limit", type=click.IntRange(0), help="How many to show; 0 is all.")
def log(context: Context, limit: int | None) -> None:
    """List checkpoints, newest first, with what each changed."""
    workspace = context.open()
    if limit is None and not context.json:
        limit = _SCREENFUL
    found = workspace.log(limit=limit or None)
    head = workspace.head
    counted = [(checkpoint, workspace.counts(checkpoint)) for checkpoint in found]

    def show() -> None:
        rows = [
            [
                ("@" * (c.id == head), "green"),
                views.short(c),
                output.ago(c.time),
                views.tally(n),
                views.title(c),
            ]
            for c, n in counted
        ]
        output.table(["", "id", "when", "changes", "what"], rows)

    context.result(
        {"head": head, "checkpoints": [output.plain_data(c) | {"counts": n} for c, n in counted]},
        show,
    )
