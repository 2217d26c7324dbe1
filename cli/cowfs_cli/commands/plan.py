import click

import cowfs
from cowfs_cli import output
from cowfs_cli.context import Context, command, dry_run_option
from cowfs_cli.output import counted, say

_SHOWN = 8
_COLOURS = {"open": "yellow", "finished": "green", "lost": "dim"}
_file = click.argument("file", type=click.Path())


@click.group()
def plan() -> None:
    """Declare the task, so that effects and edits are checked exactly."""


@command("cowfs plan set release.toml", group=plan)
@_file
def set_(context: Context, file: str) -> None:
    """Put this branch and its later forks under a TOML or JSON plan."""
    _report(context, context.open().plan.set(context.path(file)))


@command("cowfs plan extend more.toml", group=plan)
@_file
def extend(context: Context, file: str) -> None:
    """Add actions, rules, waivers and work, or loosen the policy."""
    _report(context, context.open().plan.extend(context.path(file)))


@command(group=plan)
def show(context: Context) -> None:
    """Show what each branch has left to do, and what may come next."""
    _report(context, context.open().plan.show())


@command(group=plan)
@click.option("--force", is_flag=True, help="Even if it is unfinished. This is recorded.")
@dry_run_option
def clear(context: Context, force: bool, dry_run: bool) -> None:
    """Drop the plan. The journal stays."""
    context.open().plan.clear(force=force, dry_run=dry_run)
    if dry_run:
        context.result({"mode": "journal"}, lambda: say("Would drop the plan."))
    else:
        _report(context, None)


@command(group=plan)
@_file
def check_proof(context: Context, file: str) -> None:
    """Verify a refusal's certificate, with code that shares nothing with the search."""
    verified = cowfs.Plans.check_proof(context.path(file))
    context.result(output.plain_data(verified) | {"ok": True}, lambda: say(verified.message))


def _report(context: Context, summary: "cowfs.PlanSummary | None") -> None:
    if summary is None:
        text = "There is no plan: only the journal checks effects and edits."
        context.result({"mode": "journal"}, lambda: say(text))
    else:
        context.result({"mode": "exact"} | output.plain_data(summary), lambda: _describe(summary))


def _describe(summary: "cowfs.PlanSummary") -> None:
    owner = f" of {summary.owner}" if summary.owner else ""
    say(f"Plan{owner}, checked exactly. Authorized so far: {', '.join(summary.log) or 'nothing'}.")
    for branch in summary.branches:
        left = f", {counted(len(branch.outcomes), 'outcome')}" if branch.outcomes else ""
        say((branch.name, "cyan"), " ", (branch.state, _COLOURS[branch.state]), left)
        for outcome in branch.outcomes[:_SHOWN]:
            say("  ", ", ".join(outcome))
        if len(branch.outcomes) > _SHOWN:
            say((f"  and {len(branch.outcomes) - _SHOWN} more", "dim"))
        if branch.next:
            options = (f"{name} (key {summary.actions[name].key})" for name in branch.next)
            say(("  next: ", "bold"), " or ".join(options))
