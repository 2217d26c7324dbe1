"""Exporting."""

from cowfs.api.session import Session

__all__: list[str] = []


class Exporting(Session):
    pass
