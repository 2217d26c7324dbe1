"""Merging."""

from cowfs.api.session import Session

__all__: list[str] = []


class Merging(Session):
    pass
