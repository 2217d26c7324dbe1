import click

import cowfs
from cowfs_cli import views
from cowfs_cli.context import Context, command, complete_ref
from cowfs_cli.output import plain_data, say


@command("cowfs show", "cowfs show @~2 --patch")
@click.argument("ref", default="@", shell_complete=complete_ref)
@click.option("-p", "--patch", is_flag=True, help="Also show the changes line by line.")
def show(context: Context, ref: str, patch: bool) -> None:
    """Describe a checkpoint and what it changed."""
    shown = context.open().show(ref, patch=patch)
    context.result(plain_data(shown.checkpoint) | {"changes": shown.changes}, lambda: _show(shown))
    if patch and not context.json:
        views.print_patch(shown.changes)


def _show(shown: "cowfs.Shown") -> None:
    checkpoint = shown.checkpoint
    say((checkpoint.id, "yellow"), " ", *views.title(checkpoint))
    for line in checkpoint.message.split("\n")[1:]:
        say("    ", line)
    facts = {
        "time": f"{checkpoint.time.astimezone():%Y-%m-%d %H:%M:%S %z}",
        "branch": checkpoint.branch,
        "parents": " ".join(checkpoint.parents),
        "root": checkpoint.root,
        "run": checkpoint.run,
        "owner": checkpoint.owner,
        "pinned": "yes" if checkpoint.pinned else "",
    }
    for group in facts, checkpoint.meta, checkpoint.external, checkpoint.annotations:
        for key, value in group.items():
            if value:
                say((f"{key:8} ", "dim"), value)
    say(("changes  ", "dim"), *views.tally(cowfs.Counts.of(shown.changes)))
    views.list_changes(shown.changes, 100)
