"""Scratch folders, sample trees, and timing in turn with a peer."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import cowfs

BIN = Path(sys.executable).parent
Action = Callable[[], object]


@dataclass
class Figure:
    name: str
    ours: float
    peer: float
    peer_name: str
    at_most: float | None
    """The target for ours / peer."""
    unit: str

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def met(self) -> bool:
        return self.at_most is None or self.ratio <= self.at_most


class Bench:
    def __init__(self, scratch: Path, scale: float, record: Callable[[Figure], None]) -> None:
        self.scratch, self.scale, self._record = scratch, scale, record
        self.cleanup = ExitStack()
        self._count = 0

    def scaled(self, count: int) -> int:
        """Sizes shrink with --scale, for a quick trial."""
        return max(int(count * self.scale), 10)

    def folder(self, name: str = "folder") -> Path:
        """A new path in the scratch folder. It does not exist yet."""
        self._count += 1
        return self.scratch / f"{self._count}-{name}"

    def tree(self, files: int, *, flat: bool = False) -> Path:
        """A new folder of source-like files of about 1 KiB, a hundred to a folder."""
        top, dice = self.folder("tree"), random.Random(files)
        words = [dice.randbytes(dice.randint(1, 5)).hex() for _ in range(4000)]
        lines = [" ".join(dice.choices(words, k=8)) + "\n" for _ in range(20_000)]
        for index in range(files):
            path = top / file_name(index, flat=flat)
            if index % 100 == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(dice.choices(lines, k=dice.randint(2, 34))))
        os.sync()
        return top

    def mount(self, folder: Path, store: Path | None = None) -> cowfs.Workspace:
        """Mounted in a store of its own unless one is given, with the timer off."""
        store = store or self.folder("store")
        cowfs.Config(store).set("timer.interval", "0")
        return cowfs.Workspace.mount(folder, store=store)

    def record(
        self,
        name: str,
        ours: float,
        peer: float,
        peer_name: str,
        at_most: float | None = None,
        unit: str = "s",
    ) -> None:
        """`unit` is "s", "B" or any word. For "20x faster", `at_most` is 1 / 20."""
        self._record(Figure(name, ours, peer, peer_name, at_most, unit))


def file_name(index: int, *, flat: bool = False) -> str:
    return f"f{index}.txt" if flat else f"d{index // 10_000}/d{index // 100}/f{index}.txt"


def timed(action: Action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def in_turn(rounds: int, *contenders: tuple[Action | None, Action]) -> list[float]:
    """Median seconds of each (untimed preparation, action), taken in turn so noise hits all."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for taken, (prepare, action) in zip(times, contenders, strict=True):
            if prepare:
                prepare()
            taken.append(timed(action))
    return [statistics.median(taken) for taken in times]


def sh(script: str, cwd: Path, **environment: str) -> str:
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    done = subprocess.run(["bash", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{script}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def disk_usage(folder: Path) -> int:
    return int(sh("du -s --block-size=1 .", folder).split()[0])


def memory(pid: int, field: str = "VmHWM") -> int:
    """A figure from /proc/PID/status in bytes; by default the peak resident size."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024
