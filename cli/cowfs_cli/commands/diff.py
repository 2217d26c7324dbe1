import click

import cowfs
from cowfs_cli import views
from cowfs_cli.context import Context, command, complete_ref, split_at_dashes
from cowfs_cli.output import say


@command("cowfs diff", "cowfs diff good --stat", "cowfs diff @~2 @ -- src")
@click.argument("words", metavar="[REF [REF]] [-- PATH...]", nargs=-1, shell_complete=complete_ref)
@click.option("--stat", is_flag=True, help="List the paths only.")
@click.option("--caches", is_flag=True, help="With --stat, also list the paths in caches.")
@views.secrets_option
def diff(context: Context, words: tuple[str, ...], stat: bool, caches: bool, secrets: bool) -> None:
    """Compare two checkpoints, or one with the files now.

    The default is @ against now. A change of times alone is not shown.
    """
    refs, paths = split_at_dashes(words)
    if len(refs) > 2:
        raise click.UsageError("Give at most two REFs, and put paths after `--`.")
    changes = context.open().diff(
        *refs, paths=[*map(context.path, paths)], patch=not stat, secrets=secrets
    )

    def show() -> None:
        if not stat:
            views.print_patch(changes)
        elif changes:
            views.list_changes(changes, fold=not (caches or paths))
            say(*views.tally(cowfs.Counts.of(changes)))

    context.result({"changes": changes}, show)
