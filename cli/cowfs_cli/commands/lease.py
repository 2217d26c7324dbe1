import click

import cowfs
from cowfs_cli import output
from cowfs_cli.context import Context, command

_COLOURS = {"held": "green", "expired": "red", "released": "dim"}
_target = click.argument("target")
_ttl = click.option("--ttl", default="10m", metavar="SPAN", help="How long it lasts [10m].")
_token = click.option("--token", type=int, required=True, metavar="N", help="From `lease acquire`.")


@click.group()
def lease() -> None:
    """Lock outside targets, with expiry and fencing tokens."""


@command(
    "cowfs lease acquire staging-db --owner migrator --ttl 30m",
    "cowfs lease acquire staging-db --examined 'migration 12 is complete'",
    group=lease,
)
@_target
@click.option("--owner", metavar="NAME", help="The default, this branch, needs no token to act.")
@_ttl
@click.option("--examined", default="", metavar="TEXT", help="What you found, to take one over.")
def acquire(context: Context, target: str, owner: str | None, ttl: str, examined: str) -> None:
    """Take a lease. Exits with 3 if it is held, or has expired and was not examined."""
    leases = context.open().leases
    _report(context, leases.acquire(target, owner=owner, ttl=ttl, examined=examined))


@command("cowfs lease renew staging-db --token 17", group=lease)
@_target
@_token
@_ttl
def renew(context: Context, target: str, token: int, ttl: str) -> None:
    """Extend a lease that has not expired."""
    _report(context, context.open().leases.renew(target, token, ttl=ttl))


@command("cowfs lease release staging-db --token 17", group=lease)
@_target
@_token
def release(context: Context, target: str, token: int) -> None:
    """Give a lease up."""
    _report(context, context.open().leases.release(target, token))


@command(group=lease)
@_target
def show(context: Context, target: str) -> None:
    """Show a target's latest lease."""
    _report(context, context.open().leases.show(target))


@command(group=lease)
def list_(context: Context) -> None:
    """List the leases that are held or have expired."""
    found = context.open().leases.list()
    context.result({"leases": found}, lambda: _table(found) if found else output.say("No leases."))


def _report(context: Context, found: "cowfs.Lease") -> None:
    context.result(found, lambda: _table([found]))


def _table(leases: "list[cowfs.Lease]") -> None:
    rows: list[list[output.Piece]] = [
        [
            str(found.token),
            (found.state, _COLOURS[found.state]),
            f"{found.expires.astimezone():%Y-%m-%d %H:%M:%S}",
            found.owner,
            found.target,
        ]
        for found in leases
    ]
    output.table(["token", "state", "expires", "owner", "target"], rows)
