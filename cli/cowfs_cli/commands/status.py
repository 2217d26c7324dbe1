import sys

import click

import cowfs
from cowfs_cli import views
from cowfs_cli.context import Context, command
from cowfs_cli.output import ago, complain, plain_data, say


@command("cowfs status", "cowfs status --check || alert")
@click.option("--check", is_flag=True, help="Exit 1 if anything needs attention.")
def status(context: Context, check: bool) -> None:
    """Show the branch, its checkpoint and what has changed since."""
    found = context.open(even_beneath=True).status()
    context.result(plain_data(found) | {"head": found.head.id}, lambda: _show(found))
    try:
        context.open()
    except cowfs.Refused as beneath:
        complain("warning", f"{beneath} {beneath.hint}", "yellow")
    if check and found.problems:
        sys.exit(1)


def _show(found: "cowfs.Status") -> None:
    state = (f"mounted (pid {found.pid})", "green") if found.mounted else ("not mounted", "dim")
    say((str(found.path), "bold"), f" on branch {found.branch}, ", state)
    say(
        "@ is ",
        views.short(found.head),
        f" from {ago(found.head.time)}: ",
        *views.title(found.head),
    )
    if found.changes:
        say("Changes since: ", *views.tally(cowfs.Counts.of(found.changes)))
        views.list_changes(found.changes, 20)
    else:
        say("No changes since.")
    for problem in found.problems:
        say(("Needs attention: ", "red"), problem)
