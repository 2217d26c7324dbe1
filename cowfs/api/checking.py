"""Checking."""

from cowfs.api.session import Session

__all__: list[str] = []


class Checking(Session):
    pass
