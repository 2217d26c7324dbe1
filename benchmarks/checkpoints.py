"""Checkpoint, rollback, import, remount, warm reads and memory at 100,000 files."""

import itertools
import os
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import cowfs
from benchmarks import peers
from benchmarks.harness import Bench, file_name, in_turn, memory, sh, timed
from benchmarks.peers import ShadowGit

_edits = itertools.count()
MEMORY_LIMIT = 300e6


def edit(folder: Path, count: int = 1, *, among: int = 10, flat: bool = False) -> None:
    """Append a line to `count` files that lie far apart."""
    for index in range(count):
        with (folder / file_name(index * among // count, flat=flat)).open("a") as file:
            print(f"edit {next(_edits)}", file=file)


def total_memory(workspace: cowfs.Workspace, field: str = "VmHWM") -> int:
    return sum(memory(pid, field) for pid in peers.processes_of(workspace))


def remount_seconds(bench: Bench, *workspaces: cowfs.Workspace) -> list[float]:
    def crash(workspace: cowfs.Workspace) -> None:
        workspace._branch.seal(everything=True)
        peers.crash(workspace)

    mount = cowfs.Workspace.mount
    return in_turn(
        5, *((partial(crash, ws), partial(mount, ws.path, store=ws.store)) for ws in workspaces)
    )


def rolling_back(workspace: cowfs.Workspace, files: int):
    return partial(edit, workspace.path, 10, among=files), workspace.rollback


def checkpointing(workspace: cowfs.Workspace, *, flat: bool = False):
    return partial(edit, workspace.path, flat=flat), workspace.checkpoint


def first_import(bench: Bench, files: int) -> tuple[cowfs.Workspace, ShadowGit]:
    ours, theirs = bench.tree(files), bench.tree(files)
    git, store = ShadowGit(bench, theirs), bench.folder("store")
    imported = timed(lambda: bench.mount(ours, store))
    bench.record("First import and mount", imported, timed(git.commit), "shadow git", 0.4)
    return bench.mount(ours, store), git


def mount_again(bench: Bench, workspace: cowfs.Workspace, git: ShadowGit) -> float:
    """Returns the time of the peer, which is one commit."""
    (commit,) = in_turn(7, (partial(edit, git.folder), git.commit))
    mount = partial(bench.mount, workspace.path, workspace.store)
    (again,) = in_turn(5, (workspace.unmount, mount))
    bench.record("Mount after a clean unmount", again, commit, "shadow git", 1.5)
    return commit


def roll_back(bench: Bench, name: str, ours: cowfs.Workspace, git: ShadowGit, files: int) -> None:
    times = in_turn(
        11,
        (partial(_edit_and_sync, ours.path, files), ours.rollback),
        (partial(_edit_and_sync, git.folder, files), git.rollback),
    )
    bench.record(name, *times, "git reset and clean", 0.01)


def run(bench: Bench) -> None:
    files = bench.scaled(100_000)
    large, git = first_import(bench, files)
    ours, theirs, store = large.path, git.folder, large.store
    small = bench.mount(bench.tree(bench.scaled(1000)))
    os.sync()
    bench.record(
        "Remount after a crash", *remount_seconds(bench, large, small), "1,000 files", 1.25
    )

    sh("find . -type f -exec cat {} + > /dev/null", ours)
    bench.record("Memory after reading all", total_memory(large), MEMORY_LIMIT, "limit", 1, "B")
    commit = mount_again(bench, large, git)
    sh("find . -type f -exec cat {} + > /dev/null", ours)
    roll_back(bench, "Rollback of 10 files", large, git, files)
    _checkpoints(bench, large, small, commit)
    roll_back(bench, "Rollback after 10,000 checkpoints", large, git, files)
    _other_snapshots(bench, large, theirs)
    _warm_reads(bench, ours, theirs)
    _after_heavy_writes(bench, small, commit)
    large.unmount()
    again = timed(lambda: bench.mount(ours, store))
    bench.record("The same, once git has added 100,000 objects", again, commit, "shadow git")


def _edit_and_sync(folder: Path, files: int) -> None:
    os.sync()  # Or our syncs would pay for the index that git has just written and not synced.
    edit(folder, 10, among=files)


def _checkpoints(bench: Bench, large: cowfs.Workspace, small: cowfs.Workspace, git: float) -> None:
    def compare(name: str, workspace: cowfs.Workspace, flat: bool = False) -> None:
        os.sync()
        big, little = in_turn(201, checkpointing(workspace, flat=flat), checkpointing(small))
        bench.record(name, big, little, "1,000 files", 1.25)
        bench.record(name, big, git, "shadow git", 1 / 80)

    compare("Checkpoint", large)
    with bench.folder("bare").open("ab", buffering=0) as bare:
        append = (None, lambda: (bare.write(bytes(200)), os.fdatasync(bare.fileno())))
        bench.record(
            "Checkpoint", *in_turn(201, checkpointing(large), append), "append and sync", 2.5
        )
    for _ in range(bench.scaled(10_000)):
        edit(large.path)
        large.checkpoint()
    large.resolve()
    compare("Checkpoint after 10,000", large)
    flat = bench.mount(bench.tree(bench.scaled(100_000), flat=True))
    compare("Checkpoint, all files in one folder", flat, flat=True)


def _other_snapshots(bench: Bench, large: cowfs.Workspace, theirs: Path) -> None:
    if volume := peers.btrfs_volume(bench):
        sh(f"cp -a {theirs}/. .; sync", volume)

        def snapshot() -> None:
            command = ["btrfs", "-q", "subvolume", "snapshot", "-r", "files", str(next(_edits))]
            subprocess.run(command, cwd=volume.parent, check=True)

        times = in_turn(21, checkpointing(large), (partial(edit, volume), snapshot))
        bench.record("Checkpoint", *times, "btrfs snapshot", 1)
    restic = partial(sh, cwd=theirs, RESTIC_REPOSITORY=str(bench.folder()), RESTIC_PASSWORD="dummy")
    backup = partial(restic, "restic -q --no-cache backup .")
    restic("restic -q init")
    backup()
    times = in_turn(1, checkpointing(large), (partial(edit, theirs), backup))
    bench.record("Checkpoint", *times, "restic")


def _warm_reads(bench: Bench, ours: Path, theirs: Path) -> None:
    for folder in ours, theirs:
        sh(f"git init -q; git add -A; {peers.GIT} commit -qm all", folder)
    cowfs.Workspace.open(ours)._branch.seal(everything=True)
    os.sync()
    for name, script in {
        "git status": "git status --short",
        "find": "find d* -size +1M",
        "grep -r": "grep -r absent d* || true",
    }.items():
        contenders = [(None, partial(sh, script, folder)) for folder in (ours, theirs)]
        in_turn(2, *contenders)
        bench.record(f"Warm `{name}`", *in_turn(7, *contenders), "plain disk", 1.2)


def _after_heavy_writes(bench: Bench, workspace: cowfs.Workspace, git: float) -> None:
    def create() -> None:
        count = bench.scaled(30_000)
        sh(f"cd $(mktemp -dp .); seq {count} | split -l 1 -a 5", workspace.path)

    with (workspace.path / "large").open("wb") as file:
        for _ in range(bench.scaled(1024)):
            file.write(os.urandom(1 << 20))
    bench.record("Checkpoint right after 1 GiB", timed(workspace.checkpoint), git, "shadow git", 1)
    workspace.resolve()
    create()
    taken = timed(workspace.checkpoint)
    bench.record("Checkpoint right after 30,000 files", taken, git, "shadow git", 1)
    workspace.resolve()

    archive = bench.folder("install.tar")
    sh(f"tar cf {archive} --exclude site-packages .; sync", Path(os.__file__).parent)
    script = f"for n in 1 2 3; do mkdir $n; tar xf {archive} -C $n; done"
    times = []
    with subprocess.Popen(["sh", "-c", script], cwd=workspace.path) as install:
        while install.poll() is None:
            times.append(timed(workspace.checkpoint))
            time.sleep(0.01)
    slowest = statistics.quantiles(times, n=100)[-1]
    bench.record(
        "Checkpoint during an install, p99", slowest, statistics.median(times), "median", 10
    )
