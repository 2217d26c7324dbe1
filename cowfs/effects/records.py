"""What the journal tells about effects and about itself."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

State = Literal[
    "proposed", "prepared", "executed", "confirmed", "failed", "compensated", "unknown", "dropped"
]
IN_FLIGHT: tuple[State, ...] = ("prepared", "executed", "unknown")
NOT_MADE: tuple[State, ...] = ("proposed", "failed", "dropped")


class Effect(Struct, frozen=True, kw_only=True):
    """One action outside the workspace."""

    key: str
    state: State
    label: str = ""
    target: str = ""
    branch: str
    time: datetime
    """When it last changed."""
    digest: str = ""
    """The request's. Empty until a request binds the key."""
    required: bool = False
    reversible: bool = False
    waived: bool = False
    carried: bool = False
    """A proposal that stays through rollbacks."""
    attempts: int = 0
    """How often it was authorized. Only a failed effect is authorized again."""
    rolled_back: bool = False
    """An edit of history left it behind, so a fresh key for the same action is held."""
    run: str | None = None
    note: str = ""

    @property
    def in_flight(self) -> bool:
        return self.state in IN_FLIGHT

    @property
    def in_force(self) -> bool:
        """Whether the outside world has it, or may have it."""
        return self.state == "confirmed" or self.in_flight

    @property
    def owed(self) -> bool:
        """Whether it is required and has not happened."""
        return self.required and not self.waived and self.state in ("proposed", "failed")


class JournalEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One link of the journal."""

    number: int
    time: datetime
    kind: str
    """An effect's new state, an edit such as "rollback", or "waived", "lease" and so on."""
    branch: str = ""
    effect: Effect | None = None
    """The effect as this entry left it."""
    facts: dict[str, str] = {}
    """For an edit: `before` and `after` (checkpoint ids), `subject` and `mode`."""
    keys: tuple[str, ...] = ()
    """The effects that an edit left in force."""
    forced: bool = False
    hash: str = ""
