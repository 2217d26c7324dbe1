"""Contracts: the ways in which a task may finish, and how they combine.

Every combinator renumbers its right operand, so call ids never collide. A call that two
outcomes share therefore has the same order, relative to other shared calls, in both.
"""

from collections.abc import Iterable, Set

from msgspec import Struct

from cowfs.effects.exact import limits
from cowfs.errors import Invalid


class Call(Struct, frozen=True, array_like=True):
    """A position in the plan. It waits for the calls in `after`."""

    id: int
    action: str
    after: tuple[int, ...] = ()


Outcome = tuple[Call, ...]
Contract = tuple[Outcome, ...]

NOTHING: Contract = ((),)


def single(action: str) -> Contract:
    return ((Call(0, action),),)


def either(left: Contract, right: Contract) -> Contract:
    """`left + right`: any one outcome of the two. Lookalike outcomes stay apart."""
    _limit_outcomes(len(left) + len(right))
    return left + _renumbered(right, left)


def both(left: Contract, right: Contract) -> Contract:
    """`left & right`: an outcome of each, interleaved freely."""
    _limit_product(left, right)
    right = _renumbered(right, left)
    return tuple(first + second for first in left for second in right)


def then(left: Contract, right: Contract) -> Contract:
    """`left ; right`: an outcome of each, in that order."""
    _limit_product(left, right)
    right = _renumbered(right, left)
    outcomes = []
    for first in left:
        awaited = {earlier for call in first for earlier in call.after}
        last = tuple(call.id for call in first if call.id not in awaited)
        for second in right:
            rest = (call if call.after else Call(call.id, call.action, last) for call in second)
            outcomes.append((*first, *rest))
    return tuple(outcomes)


def remainder(contract: Contract, done: Set[int]) -> Contract:
    """The outcomes that can start with the calls in `done`, without those calls."""
    if not done:
        return contract
    return tuple(
        tuple(
            Call(call.id, call.action, tuple(id for id in call.after if id not in done))
            for call in outcome
            if call.id not in done
        )
        for outcome in contract
        if _can_start_with(outcome, done)
    )


def ready(contract: Contract) -> list[Call]:
    """The calls that some outcome can start with, in the plan's order."""
    calls = {call.id: call for outcome in contract for call in outcome if not call.after}
    return list(calls.values())


def finished(contract: Contract) -> bool:
    return not any(contract)


def require_clear_ends(contract: Contract) -> None:
    """Refuse a contract in which a complete run is also the start of a longer one."""
    id_sets = [frozenset(call.id for call in outcome) for outcome in contract]
    for short in id_sets:
        for long, outcome in zip(id_sets, contract, strict=True):
            if short < long and _can_start_with(outcome, short):
                extra = listed(call.action for call in outcome if call.id not in short)
                raise Invalid(
                    f"The plan could either stop or go on to {extra}, "
                    "so nobody could tell when it is finished.",
                    hint="Give the shorter way a last action of its own, such as `stop`.",
                )


def listed(names: Iterable[str]) -> str:
    """Names for a message: quoted, so that they stay text, and each only once."""
    return ", ".join(map(repr, dict.fromkeys(names)))


def describe(outcome: Outcome) -> str:
    return f"[{listed(call.action for call in outcome)}]"


def _can_start_with(outcome: Outcome, done: Set[int]) -> bool:
    calls = [call for call in outcome if call.id in done]
    return len(calls) == len(done) and all(id in done for call in calls for id in call.after)


def _renumbered(contract: Contract, other: Contract) -> Contract:
    base = 1 + max((call.id for outcome in other for call in outcome), default=-1)
    return tuple(
        tuple(
            Call(base + call.id, call.action, tuple(base + id for id in call.after))
            for call in outcome
        )
        for outcome in contract
    )


def _limit_outcomes(count: int) -> None:
    if count > limits.OUTCOMES:
        raise limits.TooLarge(f"The plan would have more than {limits.OUTCOMES} outcomes.")


def _limit_product(left: Contract, right: Contract) -> None:
    _limit_outcomes(len(left) * len(right))
    if max(map(len, left)) + max(map(len, right)) > limits.CALLS:
        raise limits.TooLarge(f"One outcome would have more than {limits.CALLS} calls.")
