"""Journaling."""

from cowfs.api.session import Session

__all__: list[str] = []


class Journaling(Session):
    pass
