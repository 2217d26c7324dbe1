import os

import click

import cowfs
from cowfs_cli import output
from cowfs_cli.context import Context, command, dry_run_option


@click.group()
def workspace() -> None:
    """List or delete the store's workspaces."""


@command("cowfs workspace list", group=workspace)
def list_(context: Context) -> None:
    """List the workspaces, with their sizes."""
    found = cowfs.workspaces(context.store)
    rows = [
        [
            info.id,
            ("mounted", "green") if info.mounted else "plain",
            *(f"{count:,}" for count in (info.branches, info.checkpoints, info.files)),
            output.size(info.bytes),
            str(info.path),
        ]
        for info in found
    ]
    headings = ["id", "state", "branches", "checkpoints", "files", "size", "folder"]
    context.result({"workspaces": found}, lambda: output.table(headings, rows))


@command("cowfs workspace delete ~/old-project", group=workspace)
@click.argument("which", metavar="DIR|ID", type=click.Path())
@dry_run_option
def delete(context: Context, which: str, dry_run: bool) -> None:
    """Forget a workspace and all its history. Its plain files stay."""
    path = context.path(which)
    named = path if os.path.lexists(path) or "/" in which else which
    info = cowfs.delete_workspace(named, store=context.store, dry_run=dry_run)
    history = f"{output.counted(info.checkpoints, 'checkpoint')} of {info.path}"
    text = (
        f"Would delete {history}." if dry_run else f"Deleted {history}. `cowfs gc` frees the space."
    )
    context.result(info, lambda: output.say(text))
