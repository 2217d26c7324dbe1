from typing import Any

import click

from cowfs_cli.context import Context, command
from cowfs_cli.merge_options import complete_branch, merge_arguments, merge_options, report


@command("cowfs merge experiment", "cowfs merge experiment --markers")
@click.argument("name", shell_complete=complete_branch)
@merge_options
def merge(context: Context, name: str, **options: Any) -> None:
    """Merge a branch's current files into this one.

    A conflict lists its paths, exits with 4 and changes nothing, unless --ours, --theirs or
    --markers says how to settle it. The present state is saved first, as @saved.
    """
    outcome = context.open().merge(name, **merge_arguments(options))
    report(context, outcome, options, f"Merged {name}")
