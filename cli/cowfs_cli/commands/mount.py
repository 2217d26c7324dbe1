import click

import cowfs
from cowfs_cli import output
from cowfs_cli.context import Context, command


@command("cowfs mount project && cd project", "cowfs mount && cd .")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path())
@click.option("--foreground", is_flag=True, help="Serve from this process until it is stopped.")
@click.option("--allow-other", is_flag=True, help="Let other users in, subject to permissions.")
def mount(context: Context, folder: str | None, foreground: bool, allow_other: bool) -> None:
    """Mount a folder over itself, importing it if it is new.

    It also brings back a mount that died, with every write that had returned.
    """
    workspace = cowfs.Workspace.mount(
        context.path(folder or "."),
        store=context.store,
        allow_other=allow_other,
        foreground=foreground,
        announce=context.json,
        progress=output.progress(),
    )
    context.result(
        {"path": workspace.path, "store": workspace.store, "pid": workspace.pid},
        lambda: output.say("Mounted ", (str(workspace.path), "bold")),
    )
