"""The tree of branches: finding one, replacing one, and flattening them all."""

from collections.abc import Iterator
from functools import reduce

from msgspec.structs import replace

from cowfs.effects.exact.contract import Contract, both, either
from cowfs.effects.exact.record import Group, Node, Problem, Record, Stint
from cowfs.errors import Invalid


def leaves(node: Node) -> Iterator[int]:
    if isinstance(node, int):
        yield node
    else:
        for arm in node.arms:
            yield from leaves(arm)


def branches(record: Record) -> dict[str, int]:
    """The current stint of each branch that takes part in the plan."""
    return {record.stints[leaf].branch: leaf for leaf in leaves(record.workflow)}


def leaf_of(record: Record, branch: str) -> int:
    leaf = branches(record).get(branch)
    if leaf is None:
        raise Invalid(
            f"Branch {branch!r} takes no part in the plan.",
            hint="Use one that `cowfs plan show` lists, or a fork of one.",
        )
    return leaf


def ancestry(node: Node, leaf: int) -> list[tuple[Group, int]]:
    """The groups around a leaf, outermost first, each with the arm that leads to it."""
    path = []
    while isinstance(node, Group):
        index = next(n for n, arm in enumerate(node.arms) if leaf in leaves(arm))
        path.append((node, index))
        node = node.arms[index]
    return path


def lost_group(record: Record, leaf: int) -> Group | None:
    """The choice that was decided against this leaf, if one was."""
    path = ancestry(record.workflow, leaf)
    return next((group for group, arm in path if group.chosen not in (None, arm)), None)


def swapped(node: Node, old: Node, new: Node) -> Node:
    if node == old:
        return new
    if isinstance(node, int):
        return node
    return replace(node, arms=tuple(swapped(arm, old, new) for arm in node.arms))


def without(root: Node, leaf: int) -> Node:
    """Remove a leaf that is neither the root nor a chosen arm."""
    group, index = ancestry(root, leaf)[-1]
    arms = group.arms[:index] + group.arms[index + 1 :]
    if len(arms) == 1:
        return swapped(root, group, arms[0])
    chosen = group.chosen
    if chosen is not None and chosen > index:
        chosen -= 1
    return swapped(root, group, replace(group, arms=arms, chosen=chosen))


def decided_for(node: Node, leaf: int) -> Node:
    """Settle every open choice around a leaf in its favour."""
    if isinstance(node, int) or leaf not in leaves(node):
        return node
    chosen = ancestry(node, leaf)[0][1] if node.kind == "choice" else None
    return replace(node, arms=tuple(decided_for(arm, leaf) for arm in node.arms), chosen=chosen)


def with_stint(record: Record, branch: str, contract: Contract) -> tuple[Record, int]:
    """Add a clone of `contract`, with no progress, for the caller to place in the tree."""
    contracts = record.contracts if contract in record.contracts else (*record.contracts, contract)
    stint = Stint(branch, record.version + 1, contracts.index(contract))
    return replace(record, contracts=contracts, stints=(*record.stints, stint)), len(record.stints)


def restarted(record: Record, leaf: int, branch: str, contract: Contract) -> Record:
    """Put a new stint in the place of `leaf`."""
    record, new = with_stint(record, branch, contract)
    return replace(record, workflow=swapped(record.workflow, leaf, new))


def flatten(record: Record, node: Node) -> Contract:
    if isinstance(node, int):
        return record.remaining(node)
    if node.chosen is not None:
        return flatten(record, node.arms[node.chosen])
    combine = either if node.kind == "choice" else both
    return reduce(combine, (flatten(record, arm) for arm in node.arms))


def problem_of(record: Record) -> Problem:
    return Problem(
        flatten(record, record.workflow),
        record.policy,
        {name: action.label for name, action in record.actions.items()},
        tuple(entry.action for entry in record.log),
    )
