"""The fixed point as the paper states it: list every run, then prune in rounds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cowfs.effects.exact import limits
from cowfs.effects.exact.contract import Outcome
from cowfs.effects.exact.proof import Pair, Pruned, Run
from cowfs.effects.exact.record import Problem


class FixedPoint(NamedTuple):
    initial: list[Pair]
    rounds: list[list[Pruned]]
    survivors: list[Pair]


def fixed_point(problem: Problem) -> FixedPoint:
    pairs = _all_pairs(problem)
    live = _outcomes_by_prefix(pairs)  # From all pairs: liveness ignores the policy.
    actions = {call.id: call.action for outcome in problem.contract for call in outcome}
    initial = [pair for pair in pairs if _lawful(problem, (actions[id] for id in pair.run))]
    survivors, rounds = initial, []
    while removed := list(_doomed(survivors, live)):
        rounds.append(removed)
        gone = {entry.pair for entry in removed}
        survivors = [pair for pair in survivors if pair not in gone]
    return FixedPoint(initial, rounds, survivors)


def _all_pairs(problem: Problem) -> list[Pair]:
    pairs, calls = [], 0
    for index, outcome in enumerate(problem.contract):
        for run in _runs(outcome, ()):
            pairs.append(Pair(index, run))
            calls += len(run)
            if len(pairs) > limits.PAIRS or calls > limits.PAIR_CALLS:
                raise limits.TooLarge("The plan has too many runs to list.")
    return pairs


def _runs(rest: Outcome, prefix: Run) -> Iterator[Run]:
    if not rest:
        yield prefix
    for index, call in enumerate(rest):
        if all(id in prefix for id in call.after):
            yield from _runs(rest[:index] + rest[index + 1 :], (*prefix, call.id))


def _lawful(problem: Problem, actions: Iterable[str]) -> bool:
    log = dict.fromkeys((*problem.log, *actions))  # A reuse adds nothing.
    return not problem.policy.violation(tuple(problem.labels[action] for action in log))


def _outcomes_by_prefix(pairs: list[Pair]) -> dict[Run, set[int]]:
    outcomes = defaultdict(set)
    for pair in pairs:
        for length in range(len(pair.run) + 1):
            outcomes[pair.run[:length]].add(pair.outcome)
    return outcomes


def _doomed(pairs: list[Pair], live: dict[Run, set[int]]) -> Iterator[Pruned]:
    supported = _outcomes_by_prefix(pairs)
    for pair in pairs:
        for length in range(len(pair.run) + 1):
            prefix = pair.run[:length]
            if stranded := live[prefix] - supported[prefix]:
                yield Pruned(pair, prefix, min(stranded))
                break
