"""Policies: which sequences of labels the log may hold."""

from collections.abc import Iterator, Set
from itertools import combinations
from typing import Annotated

from msgspec import Meta, Struct

from cowfs.effects.exact.contract import listed

Labels = tuple[str, ...]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    """Every clause applies. A violation is permanent."""

    max: dict[str, Count] = {}
    needs: dict[str, Labels] = {}
    exclusive: tuple[Labels, ...] = ()
    allow: tuple[Labels, ...] | None = None

    def objection(self, history: Labels, label: str) -> str:
        """Why `label` may not follow `history`; empty if it may."""
        if label in self.max and history.count(label) >= self.max[label]:
            return f"the policy allows at most {self.max[label]} of {label!r}"
        for needed in self.needs.get(label, ()):
            if needed not in history:
                return f"the policy needs {needed!r} before {label!r}"
        for rivals in self.exclusive:
            if label in rivals and any(rival != label and rival in history for rival in rivals):
                return f"the policy allows only one of {listed(rivals)}"
        if self.allow is not None:
            wanted = (*history, label)
            if not any(allowed[: len(wanted)] == wanted for allowed in self.allow):
                return f"the policy does not allow the sequence {list(wanted)}"
        return ""

    def violation(self, history: Labels) -> str:
        """The first objection to `history`; empty if there is none."""
        objections = (self.objection(history[:n], label) for n, label in enumerate(history))
        return next(filter(None, objections), "")

    def tightenings(self, old: "Policy", labels: Set[str]) -> Iterator[str]:
        """The clauses that restrict `labels` more than the same clause of `old` did."""
        for label, most in self.max.items():
            if label in labels and (label not in old.max or most < old.max[label]):
                yield f"policy.max for {label!r}"
        for label, needed in self.needs.items():
            if label in labels and not set(needed) <= set(old.needs.get(label, ())):
                yield f"policy.needs for {label!r}"
        before = [set(rivals) for rivals in old.exclusive]
        for rivals in self.exclusive:
            for pair in combinations(sorted(labels & set(rivals)), 2):
                if not any(known.issuperset(pair) for known in before):
                    yield f"policy.exclusive for {listed(pair)}"
        if self.allow is not None and (
            old.allow is None
            or not all(any(new[: len(was)] == was for new in self.allow) for was in old.allow)
        ):
            yield "policy.allow"
