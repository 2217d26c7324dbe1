"""The checker's public types, which load without the checker."""

from typing import Literal

from msgspec import Struct

from cowfs.effects.exact.policy import Policy
from cowfs.effects.exact.record import Action, Consent, Form
from cowfs.errors import Error


class BranchSummary(Struct, frozen=True):
    name: str
    state: Literal["open", "finished", "lost"]
    outcomes: list[list[str]]  # The actions that remain in each.
    next: list[str]


class PlanSummary(Struct, frozen=True):
    """A plan, and how far each branch has come in it."""

    owner: str
    version: int
    epoch: int
    actions: dict[str, Action]
    policy: Policy
    rules: dict[str, Form]
    waive: tuple[Consent, ...]
    log: list[str]
    branches: list[BranchSummary]


class BadProof(Error):
    """A certificate does not prove what it claims."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"The certificate does not hold: {reason}.",
            hint="Repeat the refused command for a fresh one.",
        )


class CheckedProof(Struct, frozen=True):
    """`record_digest` equals `digest_of(record)` for the record that the proof is about."""

    verdict: Literal["accept", "reject"]
    message: str
    record_digest: str
