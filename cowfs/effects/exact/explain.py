"""Turns a failed search into a sentence and a way out."""

from contextlib import suppress

from cowfs.effects.exact.contract import Contract, describe, ready, remainder
from cowfs.effects.exact.limits import TooLarge
from cowfs.effects.exact.record import Problem
from cowfs.effects.exact.requests import (
    Extend,
    ForkParallel,
    Request,
    RestoreLive,
    RestoreReplace,
)
from cowfs.effects.exact.search import Search

_LOOSEN = "loosen the policy with `cowfs plan extend`"


def why_unsafe(problem: Problem, search: Search) -> str:
    """Name the outcome that became impossible. `search` has just failed on `problem`."""
    if violation := problem.policy.violation(problem.history):
        return f"every outcome would be impossible, because {violation}"
    stranded = problem.contract[search.stranded[-1][1]]
    with suppress(TooLarge):  # The verdict stands even if the simplest reason is out of reach.
        for index, outcome in enumerate(problem.contract):
            if not search.possible_alone(index):
                reason = _dead_end(problem, (outcome,))
                return f"the outcome {describe(outcome)} would be impossible, because {reason}"
    return (
        f"the outcome {describe(stranded)} would be impossible, because each way to finish it "
        "breaks the policy or strands another outcome that is still open"
    )


def way_out(request: Request) -> str:
    match request:
        case ForkParallel():
            return (
                "Plain forks must all finish, whichever way each one chooses. For rival "
                f"attempts use `cowfs fork --group`; otherwise fork after the choice, or {_LOOSEN}."
            )
        case RestoreReplace() | RestoreLive():
            return (
                "Use a checkpoint taken after the choice was made, bring back only files "
                f"with `cowfs restore`, or {_LOOSEN}."
            )
        case Extend():
            return "Remove that outcome from the plan file, or loosen the file's policy."
        case _:
            return f"Use another --rule or none, or {_LOOSEN}."


def _dead_end(problem: Problem, contract: Contract) -> str:
    """Follow an impossible outcome for as long as the policy allows, and say what stops it."""
    log = dict.fromkeys(problem.log)
    while True:
        history = tuple(problem.labels[action] for action in log)
        calls = ready(contract)
        objections = [
            ""
            if call.action in log
            else problem.policy.objection(history, problem.labels[call.action])
            for call in calls
        ]
        if all(objections):
            return objections[0]
        call = calls[objections.index("")]
        log[call.action] = None
        contract = remainder(contract, {call.id})
