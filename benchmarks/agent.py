"""A whole agent task, eight forks at once, and what a mount costs when idle or crowded."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import Action, Bench, in_turn, sh, timed
from benchmarks.peers import GIT, Cowfs, Overlay, Plain, ShadowGit
from benchmarks.watched import watch
from benchmarks.workloads import fetch_wheels

_LIBRARY = Path(os.__file__).parent
_TEST = "import json\n\ndef test_round_trip():\n    assert json.loads(json.dumps([1])) == [1]\n"


def steps(inputs: Path, rounds: int) -> list[str]:
    """Install, then search, edit and test. A checkpoint follows each step."""
    install = f"""git clone -q {inputs}/project .; {sys.executable} -m venv .venv
        .venv/bin/pip install -q --no-index {inputs}/wheels/*.whl"""
    turn = """grep -rn 'def decode' --include '*.py' src; git status --short
        sed -i '$ a # edit {}' test_all.py; .venv/bin/pytest -q test_all.py"""
    return [install, *map(turn.format, range(rounds))]


def task_seconds(script: list[str], contenders: list[tuple[Plain, Action]]) -> list[float]:
    """They take each step in turn, since the machine's speed drifts within one task."""
    totals = [0.0] * len(contenders)
    for step in script:
        for index, (filesystem, checkpoint) in enumerate(contenders):
            totals[index] += timed(partial(sh, step, filesystem.path)) + timed(checkpoint)
    return totals


def run(bench: Bench) -> None:
    inputs = bench.folder("inputs")
    for package in "asyncio", "email", "encodings", "json", "xml":
        shutil.copytree(_LIBRARY / package, inputs / "project/src" / package)
    (inputs / "project/test_all.py").write_text(_TEST)
    (inputs / "project/.gitignore").write_text(".venv\n__pycache__\n")
    sh(f"git init -q; git add -A; {GIT} commit -qm start", inputs / "project")
    sh(f"tar cf tree.tar -C {_LIBRARY} --exclude site-packages --exclude test .", inputs)
    fetch_wheels(inputs)

    ours, rounds = Cowfs(bench), bench.scaled(50)

    def clear(filesystem: Plain) -> None:
        ours.settle()
        sh("find . -mindepth 1 -delete; sync", filesystem.path)

    tasks = []
    for _ in range(3):
        clear(ours)
        shadowed, watched = Plain(bench), Plain(bench)
        watcher = watch(bench, watched.path)
        contenders = [
            (ours, ours.workspace.checkpoint),
            (watched, watcher.checkpoint),
            (Plain(bench), lambda: None),
            (shadowed, ShadowGit(bench, shadowed.path).commit),
        ]
        tasks.append(task_seconds(steps(inputs, rounds), contenders))
        watcher.unwatch()
    mine, watching, plain, git = map(statistics.median, zip(*tasks, strict=True))
    for name, seconds in ("on a mount", mine), ("in a watched folder", watching):
        bench.record(f"Whole agent task {name}", seconds, plain, "plain disk, no checkpoints", 1.05)
        bench.record(f"Whole agent task {name}", seconds, git, "plain disk and shadow git", 1)

    clear(ours)
    ours.settle()
    time.sleep(3)
    pids = peers.processes_of(ours.workspace)
    before = sum(map(peers.cpu_seconds, pids))
    time.sleep(5)
    bench.record(
        "CPU of an idle mount", sum(map(peers.cpu_seconds, pids)) - before, 5, "wall time", 0.001
    )

    untar = partial(sh, f"tar xf {inputs}/tree.tar -C $(mktemp -dp .)")
    _crowded(bench, ours, untar)
    clear(ours)
    forks = [ours.workspace.fork(f"try-{n}", bench.folder("fork")).path for n in range(8)]
    overlays = [Overlay(bench).path for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        times = [timed(lambda at=at: list(pool.map(untar, at))) for at in (forks, overlays)]
    bench.record("Untar in 8 forks at once", *times, "8 fuse-overlayfs mounts")


def _crowded(bench: Bench, ours: Cowfs, untar: partial[str]) -> None:
    sleeper, overlay = _never_spinning(bench), Overlay(bench)

    def settle() -> None:
        ours.settle()
        sleeper.settle()

    contenders = [(settle, partial(untar, fs.path)) for fs in (ours, sleeper, overlay)]
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
    try:
        mine, asleep, theirs = in_turn(7, *contenders)
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    bench.record("Untar with every core busy", mine, asleep, "cowfs that never spins", 1.1)
    bench.record("Untar with every core busy", mine, theirs, "fuse-overlayfs")


def _never_spinning(bench: Bench) -> Cowfs:
    """A mount that starts on one CPU does not spin, even once it is given the others."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        filesystem = Cowfs(bench)
    finally:
        os.sched_setaffinity(0, cpus)
    for pid in peers.processes_of(filesystem.workspace):
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cpus)
    return filesystem
