"""Where the `cowfs` command starts."""


def main() -> None:
    from cowfs_cli.main import run

    run()
