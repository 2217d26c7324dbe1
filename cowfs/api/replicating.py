"""Replicating."""

from cowfs.api.session import Session

__all__: list[str] = []


class Replicating(Session):
    pass
