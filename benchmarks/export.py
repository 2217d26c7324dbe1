"""Tar export against GNU tar on the plain folder, and its memory."""

import random
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.harness import BIN, Bench, in_turn, sh


def run(bench: Bench) -> None:
    small = _against_tar(bench, bench.tree(bench.scaled(10_000)), "10,000 small files")
    large = _against_tar(bench, bench.tree(bench.scaled(100_000)), "100,000 small files")
    bench.record("export memory, 100,000 files", large, small, "10,000 files", unit="B")
    folder, dice = bench.folder("large"), random.Random(0)
    folder.mkdir()
    for index in range(4):
        with (folder / str(index)).open("wb") as file:
            for _ in range(bench.scaled(128)):
                data = dice.randbytes(1 << 20)
                file.write(data if index % 2 else data[: 1 << 19].hex().encode())
    large = _against_tar(bench, folder, "512 MiB in four files")
    bench.record("export memory, 512 MiB", large, small, "10,000 files", 1.5, "B")


def _against_tar(bench: Bench, folder: Path, name: str) -> int:
    """Returns the command's peak memory."""
    store, out = bench.folder("store"), bench.folder("out")
    workspace = bench.mount(folder, store)
    copy = bench.folder("plain")
    workspace.export("@", copy)
    out.mkdir()

    def clear() -> None:
        sh("rm -f *.tar; sync", out)

    exact = "tar --format=posix --xattrs --sort=name -cf"
    ours, like, bare = in_turn(
        3,
        (clear, partial(workspace.export, "@", out / "ours.tar")),
        (clear, partial(sh, f"{exact} {out}/gnu.tar . && sync {out}/gnu.tar", copy)),
        (clear, partial(sh, f"tar -cf {out}/gnu.tar .", copy)),
    )
    bench.record(f"tar export, {name}", ours, like, "GNU tar: posix, xattrs, synced", 2)
    bench.record(f"tar export, {name}", ours, bare, "tar -cf, not synced")
    peak = _peak_memory([BIN / "cowfs", "-C", folder, "export", "@", out / "ours.tar"])
    workspace.unmount()
    sh(f"rm -r {out} {copy} {store} {folder}", bench.scratch)
    return peak


def _peak_memory(words: list[Path | str]) -> int:
    """Through a small parent, since a child's peak starts at the size of the one that forked it."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([BIN / "python", "-c", script, *words]).split()[-1]) * 1024
