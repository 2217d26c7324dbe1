"""The command group: global options, finding commands, and turning errors into exit codes."""

import gc
import importlib
import os
import pkgutil
import sys
from functools import cache
from pathlib import Path

import click

import cowfs
from cowfs import quick
from cowfs_cli import commands, menu, output
from cowfs_cli.context import Context, Untouched

_EPILOG = """\b
Examples:
  cowfs run -- npm install      checkpoint around a command
  cowfs log                     see what happened
  cowfs rollback @~1            take the last step back

A REF is a checkpoint's id (or its start) or name, a branch, @ (the current checkpoint), @saved,
@verified or @{10m}. REF~N is its Nth ancestor. HEAD and REF^ work as in git.

Exit codes: 0 done, 1 failed, 2 usage, 3 refused as unsafe, 4 conflict.
"""


@cache
def _modules() -> dict[str, str]:
    return {one.name.rstrip("_"): one.name for one in pkgutil.iter_modules(commands.__path__)}


class Commands(click.Group):
    """Each module of `commands` is the command of that name, and is loaded when called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (name := _modules().get(cmd_name)):
            return None
        module = importlib.import_module(f"{commands.__name__}.{name}")
        command: click.Command = getattr(module, name)
        command.name = cmd_name
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = menu.ALIASES.get(args[0], args[0])
        if name == "help":
            return self.resolve_command(ctx, [*args[1:], "--help"])
        if not (ctx.resilient_parsing or name.startswith("-") or self.get_command(ctx, name)):
            advice = menu.advice(name, self.list_commands(ctx))
            ctx.fail(f"No such command {name!r}. {advice}".rstrip())
        return super().resolve_command(ctx, [name, *args[1:]])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            for option in self.params:
                if error.option_name in option.opts and option.metavar:
                    name = error.option_name
                    example = f"cowfs {name} {option.metavar} {ctx.invoked_subcommand} ..."
                    ctx.fail(f"{name} goes before the command, as in `{example}`.")
            raise

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        width = max(map(len, names))
        for heading, members in menu.grouped(names):
            rows = [
                (name.ljust(width), command.get_short_help_str(formatter.width - width - 4))
                for name in members
                if (command := self.get_command(ctx, name)) and not command.hidden
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group(
    "cowfs",
    cls=Commands,
    epilog=_EPILOG,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("-C", "folder", metavar="DIR", type=Untouched(), help="Act as if started in DIR.")
@click.option(
    "--store", metavar="PATH", type=click.Path(), help="The store [default: $COWFS_HOME]."
)
@click.version_option(cowfs.__version__, prog_name="cowfs")
@click.pass_context
def cli(ctx: click.Context, folder: str | None, store: str | None) -> None:
    """Checkpoint, roll back, fork and merge a whole workspace, ignored files included."""
    context = ctx.ensure_object(Context)
    context.folder = Path(folder) if folder else context.folder
    context.store = quick.resolved(os.path.expanduser(store)) if store else None


def run() -> None:
    gc.set_threshold(50_000)  # Importing makes many objects and no garbage.
    context = Context()
    output.show_warnings()
    try:
        cli(obj=context, prog_name="cowfs")
    except cowfs.Error as error:
        context.fail(error)
    except OSError as error:
        place = f": {cowfs.printable(error.filename)}" if isinstance(error.filename, str) else ""
        context.fail(cowfs.Error(f"{error.strerror}{place}.", "Check that, or run `cowfs doctor`."))
    finally:
        output.end_progress()
        sys.stderr.flush()
        gc.freeze()  # Spares the exit its searches for cycles.
