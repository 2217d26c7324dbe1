"""The checker's answer."""

from typing import Literal

from msgspec import Struct

from cowfs.effects.exact.limits import TooLarge
from cowfs.effects.exact.record import Record
from cowfs.effects.exact.requests import Extend, Request
from cowfs.errors import Invalid, Refused

Kind = Literal[
    "accept", "reject", "invalid", "stale", "too-large", "new", "reuse", "retry", "denied"
]


class Verdict(Struct, frozen=True):
    """`record` is the one to store. After a refusal or a retry it is the one that was given."""

    kind: Kind
    record: Record
    digest: str
    message: str = ""
    hint: str = ""
    question: tuple[Record, Request] | None = None  # What an edit's certificate is about.

    @property
    def ok(self) -> bool:
        return self.kind in ("accept", "new", "reuse", "retry")

    def require(self) -> Record:
        """Return the record to store, or raise the refusal as a cowfs error."""
        if self.ok:
            return self.record
        if self.kind == "too-large":
            raise TooLarge(self.message, self.hint)
        if self.kind == "invalid" and self.question and isinstance(self.question[1], Extend):
            raise Invalid(self.message, self.hint)  # The fault lies in the user's file.
        raise Refused(self.message, self.hint)
