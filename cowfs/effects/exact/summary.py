"""What `plan show` tells."""

from cowfs.effects.exact import workflow as tree
from cowfs.effects.exact.answers import BranchSummary, PlanSummary
from cowfs.effects.exact.calls import permitted
from cowfs.effects.exact.contract import finished
from cowfs.effects.exact.record import Record


def covers(record: Record, branch: str) -> bool:
    """Whether `branch` takes part in the plan."""
    return branch in tree.branches(record)


def summarize(record: Record) -> PlanSummary:
    return PlanSummary(
        record.owner,
        record.version,
        record.epoch,
        record.actions,
        record.policy,
        {name: rule.form for name, rule in record.rules.items()},
        record.waive,
        [entry.action for entry in record.log],
        [_branch(record, name, leaf) for name, leaf in tree.branches(record).items()],
    )


def _branch(record: Record, name: str, leaf: int) -> BranchSummary:
    if tree.lost_group(record, leaf):
        return BranchSummary(name, "lost", [], [])
    work = record.remaining(leaf)
    return BranchSummary(
        name,
        "finished" if finished(work) else "open",
        [[call.action for call in outcome] for outcome in work if outcome],
        permitted(record, name),
    )
