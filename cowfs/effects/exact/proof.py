"""The certificate's format: all that the prover and the verifier have in common."""

from typing import Literal

from msgspec import Struct

from cowfs.effects.exact.record import Record
from cowfs.effects.exact.requests import Request

Run = tuple[int, ...]


class Pair(Struct, frozen=True, array_like=True):
    """An outcome's index, and the ids of its calls in one order."""

    outcome: int
    run: Run


class Pruned(Struct, frozen=True, forbid_unknown_fields=True):
    """After `prefix` of this pair's run, outcome `stranded` is live but cannot finish."""

    pair: Pair
    prefix: Run
    stranded: int


class Rounds(Struct, frozen=True, tag="rounds", forbid_unknown_fields=True):
    initial: list[Pair]
    rounds: list[list[Pruned]]
    survivors: list[Pair]


class BadStates(Struct, frozen=True, tag="bad-states", forbid_unknown_fields=True):
    """For plans with too many runs: a prefix that reaches each bad state, and who is stranded."""

    states: list[tuple[Run, int]]


class Certificate(Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    verdict: Literal["accept", "reject"]
    digest: str
    record: Record
    request: Request
    proof: Rounds | BadStates
