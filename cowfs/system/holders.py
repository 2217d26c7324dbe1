"""Who has a device's files open, and who watches files, in a form that can be sent."""

import os
from time import monotonic

from msgspec import Struct

from cowfs.system import processes
from cowfs.system.processes import WATCHERS, Descriptor, OpenFile

_FRESH_SECONDS = 0.01


class Holders(Struct, array_like=True):
    held: list[tuple[int, int, bool, bytes]]
    watchers: list[Descriptor]
    found_at: float

    @classmethod
    def of(cls, device: int) -> "Holders":
        descriptors = list(processes.descriptors())
        files = processes.open_files(device, descriptors)
        held = [(pid, node, writable, os.fsencode(path)) for pid, node, writable, path in files]
        return cls(held, [one for one in descriptors if one[2] in WATCHERS], monotonic())

    @property
    def files(self) -> list[OpenFile]:
        return [OpenFile(*facts[:3], os.fsdecode(facts[3])) for facts in self.held]

    @property
    def is_fresh(self) -> bool:
        """Programs go on opening cached files, even while requests are paused."""
        return monotonic() - self.found_at < _FRESH_SECONDS
