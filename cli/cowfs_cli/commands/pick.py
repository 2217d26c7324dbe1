from typing import Any

import click

from cowfs_cli.context import Context, command
from cowfs_cli.merge_options import complete_branch, merge_arguments, merge_options, report
from cowfs_cli.output import say


@command("cowfs fork try-1 --group fix && cowfs fork try-2 --group fix", "cowfs pick try-2")
@click.argument("name", shell_complete=complete_branch)
@merge_options
def pick(context: Context, name: str, **options: Any) -> None:
    """Merge one member of a group, and close the others.

    Each closed rival's files stay in history, as the checkpoint NAME.closed.
    """
    workspace = context.open()
    outcome = workspace.pick(name, **merge_arguments(options))
    dry_run = options["dry_run"]
    rivals = workspace.rivals(name) if dry_run else [last.branch for last in outcome.closed]
    report(context, outcome, options, f"Picked {name}", rivals=rivals)
    if context.json:
        return
    for rival in rivals if dry_run else ():
        say(f"Would close {rival}.")
    for last in outcome.closed:
        say(f"Closed {last.branch}; its files are kept as ", (last.name or last.id, "cyan"))
