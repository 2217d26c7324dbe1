import importlib.util
import sys

import click

import cowfs
from cowfs.errors import how_to_add
from cowfs_cli.context import Context, command
from cowfs_cli.merge_options import complete_branch


@command("cowfs ui", "cowfs ui --branch try-1")
@click.option("--branch", metavar="NAME", shell_complete=complete_branch, help="Review this fork.")
def ui(context: Context, branch: str | None) -> None:
    """Review turns and steps as they come, and take any back.

    The timeline is on the left, and the selected changes are on the right. Press ? for the keys.
    Every edit first shows what it would change, and the command that does the same.
    """
    if not importlib.util.find_spec("textual"):
        raise cowfs.Error("`cowfs ui` needs the textual package.", hint=how_to_add("ui"))
    if context.json or not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise cowfs.Invalid(
            "`cowfs ui` needs a terminal, and prints no JSON.",
            hint="`cowfs log` and `cowfs show --patch` print the same, also with --json.",
        )
    workspace = context.open()
    from cowfs_cli.ui.app import review

    sys.exit(review(workspace.on(branch) if branch else workspace))
