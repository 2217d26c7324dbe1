import sys

import click

import cowfs
from cowfs_cli import output, views
from cowfs_cli.context import Context, command


@command(
    "cowfs run -- npm install",
    "cowfs run --atomic -- ./migrate.sh",
    "cowfs run --test 'pytest -q' -- ruff check --fix",
    allow_interspersed_args=False,
)
@click.option("--test", metavar="CMD", help="A shell command; roll back unless both succeed.")
@click.option("--atomic", is_flag=True, help="Roll back if the command fails.")
@click.option("--run", "run_id", metavar="ID", help="The run that the checkpoints belong to.")
@click.argument("words", metavar="-- CMD...", nargs=-1, required=True)
def run(
    context: Context, test: str | None, atomic: bool, run_id: str | None, words: tuple[str, ...]
) -> None:
    """Run a command between two checkpoints.

    A new folder is imported, and a plain one is mounted only while the command runs. The exit
    code is the command's, or the failed test's; 125 means that cowfs itself failed.
    """
    context.passes_status_on = True
    try:
        workspace = context.open()
    except cowfs.NotAWorkspace:
        workspace = cowfs.Workspace.init(
            context.path("."), store=context.store, progress=output.progress()
        )
        output.say(("cowfs: ", "dim"), f"imported {workspace.path}", err=True)
    workspace.progress = None  # The terminal is the command's now.
    result = workspace.run(
        words, test=test, atomic=atomic, run=run_id, cwd=context.path("."), capture=context.json
    )
    data = output.plain_data(result) | {"before": result.before.id, "after": result.after.id}
    context.result(data, lambda: _summarise(workspace, result))
    sys.exit(result.returncode)


def _summarise(workspace: "cowfs.Workspace", result: "cowfs.RunResult") -> None:
    counts = workspace.counts(result.after)
    ending: list[output.Piece] = []
    if result.rolled_back:
        cause = "test" if result.test_returncode else "command"
        ending = [(f"; the {cause} failed, so this was rolled back", "red")]
    elif counts != cowfs.Counts():
        ending = ["; `cowfs rollback ", views.short(result.before), "` undoes it"]
    changes = ["changes ", *views.tally(counts)] if counts != cowfs.Counts() else ["no changes"]
    output.say(("cowfs: ", "dim"), views.short(result.after), " ", *changes, *ending, err=True)
