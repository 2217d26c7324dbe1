import click
from click.shell_completion import get_completion_class

from cowfs_cli.context import Context, command


@command(
    'eval "$(cowfs completion bash)"     in ~/.bashrc',
    "cowfs completion fish > ~/.config/fish/completions/cowfs.fish",
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(context: Context, shell: str) -> None:
    """Print the script that completes commands, options and REFs."""
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    script = completer(root, {}, "cowfs", "_COWFS_COMPLETE").source()
    context.result({"script": script}, lambda: click.echo(script))
