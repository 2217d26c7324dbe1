"""One file of 10 GiB that neither compresses nor repeats: its write, and a cold read of 1 GiB."""

import itertools
import os
import struct
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.checkpoints import MEMORY_LIMIT, total_memory
from benchmarks.harness import Bench, in_turn, memory, sh, timed
from benchmarks.peers import Cowfs, Plain

_MIB, _PAGE = 1 << 20, 4096
_pages = itertools.count()


def write(path: Path, mebibytes: int) -> None:
    """Random bytes come more slowly than a disk takes them, so each page only gets a new number."""
    noise = memoryview(bytearray(os.urandom(16 * _MIB)))
    with path.open("wb", buffering=0) as file:
        for index in range(mebibytes):
            block = noise[index % 16 * _MIB :][:_MIB]
            numbers = struct.pack("256Q", *itertools.islice(_pages, _MIB // _PAGE))
            block.cast("Q")[:: _PAGE // 8] = memoryview(numbers).cast("Q")
            file.write(block)
        os.fsync(file.fileno())


def sent_to_disk(folder: Path) -> int:
    """Bytes that anybody has written to the folder's device."""
    os.sync()
    device = folder.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
    return int(counts.split()[6]) * 512


def run(bench: Bench) -> None:
    ours, plain = Cowfs(bench), Plain(bench)
    short, long = 1024, bench.scaled(10 * 1024)

    def both(name: str, mebibytes: int) -> tuple[int, int]:
        """Returns the peak memory so far, and that without mapped files."""
        label, before = f"Write of {mebibytes / 1024:.3g} GiB", sent_to_disk(bench.scratch)
        with ThreadPoolExecutor(1) as pool:
            writing, own = pool.submit(timed, partial(write, ours.path / name, mebibytes)), 0
            while not wait([writing], 0.2).done:
                own = max(own, sum(memory(pid, "RssAnon") for pid in pids))
        taken, left = writing.result(), timed(ours.settle)
        sent = sent_to_disk(bench.scratch) - before
        theirs = timed(partial(write, plain.path / name, mebibytes))
        bench.record(label, taken, theirs, plain.name, 1.5)
        bench.record(f"{label}, until it is sealed", taken + left, theirs, plain.name)
        most = 1.2 if name == "long" else None
        bench.record(f"{label}, sent to the disk", sent, mebibytes * _MIB, "the file", most, "B")
        return total_memory(ours.workspace), own

    write(ours.path / "first", 8)
    ours.settle()  # This starts a sealer.
    pids = peers.processes_of(ours.workspace)
    (first, first_own), (peak, own) = both("short", short), both("long", long)
    bench.record("Peak memory by then", peak, first, "after 1 GiB", 1.15, "B")
    bench.record("The same without mapped files", own, first_own, "after 1 GiB", 1.15, "B")
    bench.record("Peak memory by then", peak, MEMORY_LIMIT, "limit", 1, "B")

    def cold(filesystem: Plain) -> None:
        filesystem.remount()
        peers.evict(filesystem.backing)

    for name, mebibytes, rounds in ("short", short, 5), ("long", long, 1):
        read = partial(sh, f"dd if={name} of=/dev/null bs=1M")
        turns = ((partial(cold, one), partial(read, one.path)) for one in (ours, plain))
        label = f"Cold read of {mebibytes / 1024:.3g} GiB"
        bench.record(label, *in_turn(rounds, *turns), plain.name, 1.3)
