"""Retention."""

from cowfs.api.session import Session

__all__: list[str] = []


class Retention(Session):
    pass
