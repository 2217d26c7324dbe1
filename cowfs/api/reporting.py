"""Reporting."""

from cowfs.api.session import Session

__all__: list[str] = []


class Reporting(Session):
    pass
