"""Branching."""

from cowfs.api.session import Session

__all__: list[str] = []


class Branching(Session):
    pass
